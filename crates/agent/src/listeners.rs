//! Keeps the planner told of the ports that the host's processes listen on. The kernel announces no such
//! thing, so it is asked: before a change is planned, and every second while a published port could be hit.

use std::time::{Duration, Instant};

use anyhow::Result;
use selvedge_model::{Frontend, Protocol};
use selvedge_netlink::listeners::SocketList;
use selvedge_plan::Planner;

const PERIOD: Duration = Duration::from_secs(1);

pub struct ListenerWatch {
    sockets: SocketList,
    last: Instant,
    /// Why the list of each protocol could not be read the last time.
    pub failures: Vec<String>,
}

impl ListenerWatch {
    pub fn open() -> Result<Self> {
        Ok(Self { sockets: SocketList::open()?, last: Instant::now(), failures: Vec::new() })
    }

    pub fn due(&self, planner: &Planner) -> Option<Instant> {
        planner.heeds_listeners().then(|| self.last + PERIOD)
    }

    pub fn refresh(&mut self, planner: &mut Planner) {
        self.last = Instant::now();
        self.failures.clear();
        let mut found = Vec::new();
        for protocol in Protocol::ALL {
            match self.sockets.listening(protocol.number()) {
                Ok(sockets) => found.extend(sockets.iter().map(|at| Frontend { address: at.ip(), protocol, port: at.port() })),
                Err(error) => self.failures.push(format!(
                    "cannot tell which {protocol} ports the host listens on, so services take them over: {error}"
                )),
            }
        }
        planner.set_listeners(found.into_iter().collect());
    }
}
