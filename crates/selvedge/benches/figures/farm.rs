//! A server farm on one host: it has the addresses of all backends, and reports which one a connection reached.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use selvedge_beds::shell;
use selvedge_lab::{DEADLINE, Host, Lab, Namespace};

use crate::report::milliseconds;

pub const PORT: u16 = 80;
const RANGE: &str = "198.19.0.0/16";
const SIZE: usize = 65_000;
/// kube-proxy's nftables mode takes minutes to start.
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Farm {
    host: Host,
    listener: Arc<TcpListener>,
}

/// The address of a backend. Addresses repeat beyond the farm's size.
pub fn backend(index: usize) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 0, 1).to_bits() + (index % SIZE) as u32).into()
}

/// A backend address that no service has at the start of a run.
pub fn spare(index: usize) -> IpAddr {
    Ipv4Addr::new(198, 19, 255, 1 + (index % 250) as u8).into()
}

impl Farm {
    pub fn new(lab: &mut Lab) -> Result<Self> {
        let host = lab.add_host("farm")?;
        shell(&host.namespace, &format!("ip route add local {RANGE} dev lo"))?;
        let listener = host.namespace.enter(|| TcpListener::bind(("0.0.0.0", PORT)))?;
        Ok(Self { host, listener: listener.into() })
    }

    pub fn route_from(&self, node: &Host) -> Result<()> {
        shell(&node.namespace, &format!("ip route add {RANGE} via {}", self.host.addresses[0])).map(drop)
    }

    /// The microseconds that it takes to open a connection and reset it.
    pub fn time_connection(&self, from: &Namespace, to: IpAddr) -> Result<f64> {
        from.enter(|| time_connection(&self.listener, (to, PORT).into()))
    }

    /// Connects repeatedly until it reaches a backend that `is_wanted`. Between attempts it sleeps for a hundredth of
    /// the time waited so far, so that it takes little CPU from the process under test.
    pub fn await_backend(
        &self,
        from: &Namespace,
        to: SocketAddr,
        is_wanted: impl Fn(IpAddr) -> bool + Sync,
    ) -> Result<()> {
        let start = Instant::now();
        let reach = || connect(&self.listener, to, Duration::from_millis(2)).ok();
        from.enter(|| {
            // A new backend among ten is found in a few tries.
            while !(0..16).map_while(|_| reach()).any(&is_wanted) {
                ensure!(start.elapsed() < TIMEOUT, "{to} never reached the expected backend");
                thread::sleep(Duration::from_micros(100).max(start.elapsed() / 100));
            }
            Ok(())
        })
    }
}

/// The mean time of a connection, in microseconds. The calling thread must be in the client's namespace.
pub fn time_connection(listener: &TcpListener, to: SocketAddr) -> Result<f64> {
    const COUNT: u32 = 200;
    let start = Instant::now();
    for _ in 0..COUNT {
        connect(listener, to, DEADLINE)?;
    }
    Ok(milliseconds(start) * 1e3 / f64::from(COUNT))
}

/// Returns the address that was reached.
fn connect(listener: &TcpListener, to: SocketAddr, timeout: Duration) -> Result<IpAddr> {
    let stream = TcpStream::connect_timeout(&to, timeout)?;
    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    Ok(listener.accept()?.0.local_addr()?.ip())
}
