//! Finds out which of very many backends get traffic.
//!
//! To meet each of 20,000 at random takes some 200,000 flows, more than conntrack should be made to hold. So
//! a flow here is one datagram, and the node forgets each batch before the next.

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
    bed::{PATIENCE, Place},
    packet,
};

/// Few enough for a socket's buffer.
const BURST: u16 = 50;
const BATCH: u16 = 10_000;

/// Sends from `node` to a UDP `service` until `farm` has been reached at every address of `unused`, or until
/// a backend that has its share would be missed less than once in 10⁹ runs.
pub fn strike_off(node: &Host, farm: &Host, service: SocketAddr, unused: &mut HashSet<IpAddr>) -> Result<()> {
    let size = unused.len() as f64;
    let (most, start) = ((size * (size.ln() + 21.0)) as usize, Instant::now());
    let mut tap =
        farm.namespace.enter(|| Socket::new(Domain::IPV4, Type::RAW, Some(socket2::Protocol::UDP)))?;
    tap.set_read_timeout(Some(PATIENCE))?;
    // Never read, so that the farm neither answers nor refuses.
    let _sink = farm.namespace.enter(|| UdpSocket::bind(("0.0.0.0", service.port())))?;
    let sender = node.namespace.enter(packet::raw_socket)?;

    for burst in (0..BATCH / BURST).cycle().take(most / usize::from(BURST)) {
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
