//! The settings that every node of a cluster shares.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use serde::{Deserialize, Serialize};

use crate::{Capabilities, Family, Invalid, Protocol, Subnet, WIREGUARD_PORT, overlap};

/// The server's default port.
pub const SERVER_PORT: u16 = 7470;
/// Reserved on every node for the agent.
pub const AGENT_PORT: u16 = 7471;
/// The port at the node's gateway address where the agent answers queries sent to the cluster's [name
/// servers](Network::name_servers). It is not 53, because a host process may have bound that on every address.
pub const DNS_PORT: u16 = 7472;

/// The UDP port at each node's gateway address where agents tell each other which node to probe.
pub const HINT_PORT: u16 = 7473;
/// A hint is this prefix and a node's name.
pub const HINT_PREFIX: &[u8] = b"selvedge look at ";
/// The TCP port at each node's gateway address where the agent reports which nodes it can reach.
pub const MESH_PORT: u16 = 7475;
/// The DNS suffix of the cluster's own names.
pub const DOMAIN: &str = "selvedge.internal";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vxlan {
    pub port: u16,
    pub vni: u32,
}

impl Vxlan {
    /// The bytes that the outer IP, UDP and VXLAN headers and the inner Ethernet header add to a packet.
    pub fn overhead(self, underlay: Family) -> u32 {
        let outer_ip = if underlay == Family::V4 { 20 } else { 40 };
        outer_ip + 8 + 8 + 14
    }

    pub fn check(self) -> Result<(), Invalid> {
        let is_valid = self.port != 0 && (1..1 << 24).contains(&self.vni);
        let reason = "the VXLAN port must not be 0, and the VNI must be from 1 to 16777215";
        is_valid.then_some(()).ok_or_else(|| Invalid(reason.into()))
    }
}

impl Default for Vxlan {
    /// The standard port can be shared with Swarm, whose VNIs start at 4096.
    fn default() -> Self {
        Self { port: 4789, vni: 747 }
    }
}

/// No two ranges of one kind overlap. Unless Selvedge [allocates the addresses](Capabilities::allocates_addresses),
/// there may be any number of ranges, and none if they are not known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// The ranges from which the nodes' subnets are allocated.
    pub workloads: Vec<Subnet>,
    /// The ranges from which the services' virtual addresses are allocated.
    pub services: Vec<Subnet>,
    pub vxlan: Vxlan,
    /// Neither stored nor sent. A source that needs other capabilities than the default sets them itself.
    #[serde(skip)]
    pub capabilities: Capabilities,
}

impl Network {
    pub fn families(&self) -> impl Iterator<Item = Family> + '_ {
        self.workloads.iter().map(|range| range.family())
    }

    pub fn ranges(&self) -> impl Iterator<Item = (&'static str, Subnet)> + '_ {
        let workloads = self.workloads.iter().map(|&range| ("workload", range));
        workloads.chain(self.services.iter().map(|&range| ("service", range)))
    }

    /// One address for each family: the first of the service range, which is never allocated to a service.
    pub fn name_servers(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.services.iter().filter(|_| self.capabilities.name_servers).map(|range| range.gateway())
    }

    /// The address before each name server's, which is never allocated either. Its backends get the queries of a node
    /// whose agent is dead.
    pub fn standby_name_servers(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.services.iter().filter(|_| self.capabilities.name_servers).map(|range| range.net().addr())
    }

    /// The prefix length of a node's subnet.
    pub fn node_prefix(family: Family) -> u8 {
        match family {
            Family::V4 => 24,
            Family::V6 => 64,
        }
    }

    /// The part of Selvedge that reserves this port on every node, if any does.
    pub fn reserved_for(&self, protocol: Protocol, port: u16) -> Option<&'static str> {
        let capabilities = self.capabilities;
        match (protocol, port) {
            // A standalone cluster has a server, and each manager of a Swarm is one.
            (Protocol::Tcp | Protocol::Sctp, SERVER_PORT)
                if capabilities.allocates_addresses || capabilities.lease =>
            {
                Some("server")
            }
            (Protocol::Tcp | Protocol::Udp, AGENT_PORT) if capabilities.overlay => Some("agent"),
            (Protocol::Udp, port) if capabilities.overlay && port == self.vxlan.port => Some("overlay"),
            (Protocol::Udp, WIREGUARD_PORT) if capabilities.encrypts => Some("encryption"),
            _ => None,
        }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let families: Vec<_> = self.families().collect();
        if !matches!(families[..], [_] | [Family::V4, Family::V6]) {
            return Err(Invalid("give one workload range, or one of each family".into()));
        }
        if !self.services.iter().map(|range| range.family()).eq(families) {
            return Err(Invalid("give one service range for each family of the workload ranges".into()));
        }
        for (workloads, services) in self.workloads.iter().zip(&self.services) {
            let prefix = Self::node_prefix(workloads.family());
            if workloads.part_count(prefix) == 0 {
                return Err(Invalid(format!(
                    "workload range {workloads} is smaller than one node's /{prefix}"
                )));
            }
            if services.host_count() == 0 {
                return Err(Invalid(format!("service range {services} has no address to give out")));
            }
            if overlap(&workloads.net(), &services.net()) {
                return Err(Invalid(format!("workload range {workloads} overlaps service range {services}")));
            }
        }
        self.vxlan.check()
    }

    /// Refuses an address at which no port can be published.
    pub fn check_published_at(&self, address: IpAddr) -> Result<(), Invalid> {
        let reason = if address == Ipv6Addr::LOCALHOST {
            "the kernel cannot forward from ::1; publish on 127.0.0.1".into()
        } else if self.capabilities.allocates_addresses
            && !self.families().any(|family| family == Family::of(address))
        {
            format!("the cluster has no {}", Family::of(address))
        } else if let Some((kind, range)) = self.ranges().find(|(_, range)| range.contains(address)) {
            format!("{address} is in the {kind} range {range}; use an address of a node")
        } else if address.is_multicast() || address == Ipv4Addr::BROADCAST {
            format!("{address} is not the address of one machine")
        } else {
            return Ok(());
        };
        Err(Invalid(reason))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |ranges: &[Subnet]| ranges.iter().map(Subnet::to_string).collect::<Vec<_>>().join(" and ");
        let (workloads, services, Vxlan { port, vni }) =
            (list(&self.workloads), list(&self.services), self.vxlan);
        write!(f, "workloads in {workloads}, services in {services}, VNI {vni} on UDP port {port}")
    }
}
