//! Probes the overlay to other nodes before this one relays connections to them. That a manager reaches a node proves
//! nothing about the overlay.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use anyhow::Result;
use selvedge_agent::probe::{Via, probe_all};

const INTERVAL: Duration = Duration::from_millis(500);

pub struct OverlayProbes {
    gateways: BTreeSet<IpAddr>,
    /// The thread ends when this is dropped.
    changes: Sender<BTreeSet<IpAddr>>,
}

impl OverlayProbes {
    /// `on_result` is told whether the table at a gateway has reset a probe.
    pub fn start(on_result: impl Fn(IpAddr, bool) + Send + 'static) -> Result<Self> {
        let (changes, inbox) = mpsc::channel::<BTreeSet<IpAddr>>();
        thread::Builder::new().name("overlay-probes".into()).spawn(move || {
            let mut targets = Vec::new();
            loop {
                match inbox.recv_timeout(if targets.is_empty() { Duration::MAX } else { INTERVAL }) {
                    Ok(gateways) => {
                        let newest = inbox.try_iter().last().unwrap_or(gateways);
                        targets = newest.into_iter().map(|gateway| (Via::Tunnel, gateway)).collect();
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                probe_all(&targets, |index, reply| {
                    on_result(targets[index].1, reply.is_some_and(|reply| reply.is_reset))
                });
            }
        })?;
        Ok(Self { gateways: BTreeSet::new(), changes })
    }

    /// Each gateway is probed again and again for as long as it is in the set.
    pub fn set_gateways(&mut self, gateways: BTreeSet<IpAddr>) {
        if self.gateways != gateways {
            _ = self.changes.send(gateways.clone());
            self.gateways = gateways;
        }
    }
}
