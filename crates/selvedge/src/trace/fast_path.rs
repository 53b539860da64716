//! Says whether a connection's packets would take the fast path once it is established.

use std::net::IpAddr;

use anyhow::Result;
use selvedge_dataplane::tunnel::{Lane, NextHops};
use selvedge_model::{FastPathStatus, Protocol};
use selvedge_netlink::route::{NextHop, Routing};
use selvedge_workloads::LINK_PREFIX;
use serde::Serialize;

use super::follow::Trace;

#[derive(Serialize)]
pub struct FastPath {
    /// Whether it is used whichever backend is chosen.
    pub used: bool,
    pub reason: Option<String>,
}

pub fn of(trace: &Trace, status: &FastPathStatus) -> Result<FastPath> {
    let reason = if !status.on {
        Some(status.off_because.clone().unwrap_or("this agent has none".into()))
    } else if trace.protocol == Protocol::Sctp {
        Some("it carries only TCP and UDP".into())
    } else if trace.client.is_own {
        Some("the node's own connections are not forwarded".into())
    } else {
        let mut routing = Routing::open()?;
        let next_hops = NextHops::read(&mut routing)?;
        let backends =
            trace.backends.iter().filter(|path| path.backend.shares > 0).map(|path| path.backend.address);
        let servers = backends.chain(trace.owner.is_none().then_some(trace.to)).map(|server| server.ip());
        let mut ends = [trace.client.address].into_iter().chain(servers);
        ends.find_map(|end| why_slow(&mut routing, &next_hops, status, end))
    };
    Ok(FastPath { used: reason.is_none(), reason })
}

/// Why packets to `address` take the slow path, if they do.
fn why_slow(
    routing: &mut Routing,
    next_hops: &NextHops,
    status: &FastPathStatus,
    address: IpAddr,
) -> Option<String> {
    let next_hop = routing.route_to(address).ok()?.next_hop;
    let name = routing.link_at(next_hop.link()?).ok()?.name;
    let has_backends = name.starts_with(LINK_PREFIX) || status.bridge.as_ref() == Some(&name);
    match (status.slow_links.get(&name), next_hop) {
        (Some(reason), _) => Some(format!("it is not on {name}: {reason}")),
        _ if name == Lane::Encrypted.name() => Some(format!("the packets to {address} are encrypted")),
        (None, NextHop::Gateway(link, gateway)) if next_hops.is_tunnel(link) => {
            // The underlay is never routed through the tunnel.
            why_slow(routing, &NextHops::default(), status, next_hops.remote(link, gateway)?)
        }
        _ if name == "lo" => Some(format!("{address} is this node's own address")),
        _ if has_backends || status.links.contains(&name) => None,
        _ => Some(format!("{address} is reached by {name}, which is not an uplink")),
    }
}
