//! Finds out which backends of a very large service get traffic.
//!
//! Hitting each of 20,000 backends at random takes about 200,000 flows, more than conntrack should have to hold. So
//! each flow is one datagram, and the node's conntrack table is flushed between batches.

use std::{
    collections::HashSet,
    io::Read,
    net::{IpAddr, SocketAddr, UdpSocket},
    time::Instant,
};

use anyhow::Result;
use selvedge_lab::{DEADLINE, Host};
use socket2::{Domain, Socket, Type};

use crate::{
    bed::{Caller, IO_TIMEOUT},
    packet,
};

/// Small enough to fit in a socket's receive buffer.
const BURST: u16 = 50;
const BATCH: u16 = 10_000;

/// Sends datagrams from `node` to a UDP `service`, and removes each address of `farm` that is reached from `unused`.
/// Stops when `unused` is empty, or when a backend with a fair share would be missed less than once in 10⁹ runs.
pub fn remove_reached(
    node: &Host,
    farm: &Host,
    service: SocketAddr,
    unused: &mut HashSet<IpAddr>,
) -> Result<()> {
    let size = unused.len() as f64;
    let max_flows = (size * (size.ln() + 21.0)) as usize;
    let start = Instant::now();
    let mut tap =
        farm.namespace.enter(|| Socket::new(Domain::IPV4, Type::RAW, Some(socket2::Protocol::UDP)))?;
    tap.set_read_timeout(Some(IO_TIMEOUT))?;
    // This socket is never read. It only keeps the farm from replying with ICMP errors.
    let _sink = farm.namespace.enter(|| UdpSocket::bind(("0.0.0.0", service.port())))?;
    let sender = node.namespace.enter(packet::raw_socket)?;

    for burst in (0..BATCH / BURST).cycle().take(max_flows / usize::from(BURST)) {
        if unused.is_empty() || start.elapsed() > 20 * DEADLINE {
            break;
        }
        if burst == 0 {
            node.shell("conntrack -D -p udp >/dev/null 2>&1 || true")?;
        }
        for port in (10_000 + burst * BURST..).take(BURST.into()) {
            sender.send_to(&packet::udp((node.addresses[0], port).into(), service, ""), &service.into())?;
        }
        for _ in 0..BURST {
            let mut header = [0; 20];
            tap.read_exact(&mut header)?;
            unused.remove(&IpAddr::from([header[16], header[17], header[18], header[19]]));
        }
    }
    Ok(())
}
