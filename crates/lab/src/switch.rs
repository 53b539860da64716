//! The lab's underlay: one bridge, in ranges that are set aside for benchmarks and documentation.

use std::{net::IpAddr, os::fd::AsFd};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use selvedge_model::Family;
use selvedge_netlink::{
    route::{Address, Mac, Routing, VethEnd},
    sysctl,
};

use crate::{Namespace, eventually};

const INTERFACE: &str = "eth0";
const MTU: u32 = 1500;

/// A bridge in the sandbox's own network namespace. Each host's port is named after the host.
pub struct Switch {
    routing: Routing,
    bridge: u32,
    families: Vec<Family>,
    ports: u16,
}

impl Switch {
    pub fn new(families: Vec<Family>) -> Result<Self> {
        let mut routing = Routing::open()?;
        let bridge =
            routing.add_bridge("switch").context("cannot create a bridge; try `sudo modprobe bridge`")?.index;
        routing.set_up(bridge)?;
        // The bridge models a physical switch, so netfilter must not see its frames. These sysctls exist only if
        // `br_netfilter` is loaded.
        for tables in ["iptables", "ip6tables"] {
            _ = sysctl::set(&format!("bridge/bridge-nf-call-{tables}"), 0);
        }
        Ok(Self { routing, bridge, families, ports: 0 })
    }

    /// Connects a host to the bridge, and returns the addresses that it was given.
    pub fn plug(&mut self, name: &str, host: &Namespace) -> Result<Vec<IpAddr>> {
        let [high, low] = (self.ports + 1).to_be_bytes();
        self.ports += 1;
        let net = |family: &Family| match family {
            Family::V4 => IpNet::new_assert([198, 18, high, low].into(), 16),
            Family::V6 => IpNet::new_assert([0x2001, 0xdb8, 0, 0, 0, 0, 0, self.ports].into(), 64),
        };
        let nets: Vec<_> = self.families.iter().map(net).collect();
        let mut inside = host.enter(|| -> Result<_> {
            if self.families.contains(&Family::V6) {
                sysctl::enable_ipv6("default").context("IPv6 is disabled on this machine")?;
                // With duplicate address detection, the host could not send neighbour solicitations for forwarded
                // packets during its first two seconds.
                sysctl::set("ipv6/conf/default/accept_dad", 0)?;
            }
            Ok(Routing::open()?)
        })?;

        let end =
            VethEnd { name: INTERFACE, mac: Mac([2, 0, 0, 0, high, low]), namespace: Some(host.as_fd()) };
        let port = self.routing.add_veth(name, Mac([2, 0, 0, 1, high, low]), end, MTU);
        let port = port.context("cannot create a veth pair; try `sudo modprobe veth`")?.index;
        let link = inside.link(INTERFACE)?.context("the new interface disappeared")?.index;
        self.routing.set_bridge(port, self.bridge)?;
        self.routing.set_up(port)?;
        inside.set_up(link)?;
        for &net in &nets {
            inside.add_address(Address { link, net })?;
        }
        eventually(|| {
            ensure!(
                self.routing.link_at(port)?.running && inside.link_at(link)?.running,
                "{name} has no carrier"
            );
            Ok(())
        })?;
        Ok(nets.iter().map(IpNet::addr).collect())
    }

    /// A disconnected host keeps its carrier, and its packets are silently dropped.
    pub fn set_connected(&mut self, name: &str, connected: bool) -> Result<()> {
        let port = self.routing.link(name)?.with_context(|| format!("there is no host {name}"))?;
        Ok(self.routing.set_bridge(port.index, if connected { self.bridge } else { 0 })?)
    }
}
