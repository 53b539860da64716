//! The facts parsed from the tools' output, independent of the output format.

use std::{collections::HashSet, fmt, net::IpAddr};

use ipnet::IpNet;
use selvedge_model::Protocol;
use selvedge_netlink::route::Mac;

use crate::chains::Chains;

/// The first mark that Docker uses. A lower mark belongs to another program, and need not lead to IPVS.
pub const FIRST_MARK: u32 = 256;

#[derive(Default)]
pub struct Facts<'a> {
    pub listings: Vec<Listing<'a>>,
    pub claims: Vec<Claim<'a>>,
    pub chains: Chains<'a>,
    pub virtual_services: Vec<VirtualService<'a>>,
    pub services: Vec<Service<'a>>,
    pub tasks: Vec<Task<'a>>,
    pub endpoints: Vec<Endpoint<'a>>,
    pub neighbours: Vec<Neighbour<'a>>,
    pub remotes: Vec<FdbEntry<'a>>,
    pub routes: Vec<Route<'a>>,
    pub flows: Vec<Flow<'a>>,
    pub groups: Vec<Group<'a>>,
    /// The number of lines that were recognised but are irrelevant to every rule.
    pub others: usize,
}

/// The input line that a fact was parsed from.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    pub listing: usize,
    pub line: usize,
    pub text: &'a str,
}

/// The output of one command: a snapshot of one namespace on one node.
#[derive(Debug)]
pub struct Listing<'a> {
    pub file: usize,
    pub tool: Tool,
    pub scope: Scope<'a>,
    /// Whether the input names the node for this listing, rather than only for an earlier one.
    pub names_node: bool,
    pub has_header: bool,
    /// Whether the listing follows its command line, or is the only content of its file.
    pub has_clear_bounds: bool,
    /// Whether `grep` or a person has left lines out.
    pub is_partial: bool,
    pub end: End,
    /// The program that printed it, if its command is shown.
    pub program: Option<&'a str>,
    /// The one device that its command asks for.
    pub device: Option<&'a str>,
}

/// Whether a table of `iptables-save` or `nft` is shown to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The listing did not begin as such a table.
    Unmarked,
    Missing,
    Seen,
}

impl Listing<'_> {
    /// Whether the listing is known to be complete, so that a missing entry really does not exist.
    pub fn is_complete(&self) -> bool {
        !self.is_partial && (self.has_header || self.has_clear_bounds)
    }

    pub fn has_every_chain(&self) -> bool {
        !self.is_partial && self.end == End::Seen
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tool {
    Iptables,
    Nftables,
    Ipvs,
    NetworkInspect,
    ServiceLs,
    ServicePs,
    Interfaces,
    Routes,
    Neighbours,
    Fdb,
    Flows,
    Groups,
}

/// A network namespace on a node. Marks and groups are only comparable within one scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scope<'a> {
    pub node: Node<'a>,
    /// Docker's name for the namespace, or the Open vSwitch bridge. None if the input does not say.
    pub sandbox: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node<'a> {
    Named(&'a str),
    /// A node that is identified only by the directory of its files.
    Unnamed(&'a str),
}

/// A firewall rule that claims a port or an address for a service or a container, whoever the client is.
pub struct Claim<'a> {
    pub at: Location<'a>,
    /// None if the listing has no chain headers.
    pub chain: Option<&'a str>,
    pub destination: Option<Host<'a>>,
    pub port: Option<(Port<'a>, Protocol)>,
    pub owner: Owner<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner<'a> {
    /// A MARK target. The last matching rule wins.
    Mark(u32),
    /// A DNAT target. The first matching rule wins.
    Translation(&'a str),
    /// A jump to the chain of one service or container.
    Chain(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Port<'a> {
    Number(u16),
    /// A service name that the local `/etc/services` does not have.
    Name(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Host<'a> {
    Address(IpAddr),
    Name(&'a str),
}

/// The port or address that a [`Claim`] is for. At least one of the two is present.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub host: Option<Host<'a>>,
    pub port: Option<(Port<'a>, Protocol)>,
}

/// A virtual service of IPVS, or the chains of kube-proxy that do the same.
pub struct VirtualService<'a> {
    pub at: Location<'a>,
    /// The firewall mark. None for a service that is matched by address and port.
    pub mark: Option<u32>,
    pub frontend: Option<Subject<'a>>,
    pub backends: Vec<Backend<'a>>,
    /// Whether these are all of its backends even if the listing is partial.
    pub is_complete: bool,
}

pub struct Backend<'a> {
    pub at: Location<'a>,
    pub host: Host<'a>,
    pub weight: u32,
}

/// A Swarm service, from `docker service ls` or `docker network inspect -v`. Each command provides only some fields.
pub struct Service<'a> {
    pub at: Location<'a>,
    pub name: &'a str,
    /// The first and last port of each published range. `network inspect` does not give the protocol.
    pub ports: Vec<(u16, u16, Option<Protocol>)>,
    /// The numbers of running and desired replicas.
    pub replicas: Option<(usize, usize)>,
    /// The service's firewall mark on the node that produced the listing.
    pub mark: Option<u32>,
    pub address: Option<IpAddr>,
    /// The addresses of the service's tasks on this network, if all are known.
    pub tasks: Option<HashSet<IpAddr>>,
}

pub struct Task<'a> {
    pub at: Location<'a>,
    /// At least the first 12 characters of the task's ID.
    pub id: &'a str,
    pub name: &'a str,
    pub is_stopping: bool,
}

/// Something that has an address or a MAC.
pub struct Endpoint<'a> {
    pub at: Location<'a>,
    pub kind: EndpointKind,
    pub name: Option<&'a str>,
    pub id: Option<&'a str>,
    pub network: Network<'a>,
    /// Includes the prefix length, if the input has one.
    pub address: Option<IpNet>,
    pub mac: Option<Mac>,
    /// Whether the endpoint is on the node that listed it.
    pub is_local: bool,
    /// The address of the node that hosts the endpoint.
    pub host: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EndpointKind {
    /// A container or a load balancer that Docker lists.
    Docker,
    /// A node's VXLAN device.
    Tunnel,
    /// A node's link to the network between nodes.
    Uplink,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Network<'a> {
    pub name: Option<&'a str>,
    pub is_cluster_wide: Option<bool>,
}

/// A permanent neighbour entry on a VXLAN device.
pub struct Neighbour<'a> {
    pub at: Location<'a>,
    pub device: Option<&'a str>,
    pub address: IpAddr,
    pub mac: Mac,
}

/// The node that a VXLAN device sends a MAC's packets to.
pub struct FdbEntry<'a> {
    pub at: Location<'a>,
    pub device: Option<&'a str>,
    pub mac: Mac,
    pub node: Host<'a>,
}

/// A route of the main table.
pub struct Route<'a> {
    pub at: Location<'a>,
    pub destination: IpNet,
    pub device: &'a str,
    pub reach: Reach,
}

/// What a route leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The subnet of a bridge for containers.
    Bridge,
    /// The subnet of a link to the network between nodes.
    Uplink,
    /// A gateway, a tunnel, or a link of unknown kind.
    Other,
}

/// An Open vSwitch flow whose action is a group.
pub struct Flow<'a> {
    pub at: Location<'a>,
    pub table: &'a str,
    pub priority: u32,
    /// The match fields, without the priority.
    pub fields: &'a str,
    pub group: u32,
}

pub struct Group<'a> {
    pub at: Location<'a>,
    pub id: u32,
    /// The number of usable buckets. None if the line was truncated.
    pub buckets: Option<usize>,
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.host, self.port) {
            (Some(host), Some((port, protocol))) => write!(f, "{host}:{port}/{protocol}"),
            (None, Some((port, protocol))) => write!(f, "{port}/{protocol}"),
            (Some(host), None) => host.fmt(f),
            (None, None) => Ok(()),
        }
    }
}

impl fmt::Display for Owner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mark(mark) => write!(f, "mark {mark:#x}"),
            Self::Translation(name) | Self::Chain(name) => name.fmt(f),
        }
    }
}

impl fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl fmt::Display for Host<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl<'a> Host<'a> {
    /// Clouds name their machines after their addresses, as in `ip-10-0-0-4.ec2.internal`.
    pub fn parse(word: &'a str) -> Self {
        let word = word.trim_matches(['[', ']']).trim_end_matches("/32").trim_end_matches("/128");
        let in_name = || word.strip_prefix("ip-")?.split_once('.')?.0.replace('-', ".").parse().ok();
        word.parse().ok().or_else(in_name).map_or(Self::Name(word), Self::Address)
    }

    /// The host of `HOST:PORT`. The port may be missing.
    pub fn of_socket(word: &'a str) -> Self {
        match Self::parse(word) {
            Self::Name(_) => Self::parse(word.rsplit_once(':').map_or(word, |(host, _)| host)),
            address => address,
        }
    }

    pub fn address(self) -> Option<IpAddr> {
        if let Self::Address(address) = self { Some(address) } else { None }
    }
}

impl<'a> Claim<'a> {
    pub fn subject(&self) -> Subject<'a> {
        Subject { host: self.destination, port: self.port }
    }
}

impl<'a> Facts<'a> {
    pub fn listing(&self, at: Location<'_>) -> &Listing<'a> {
        &self.listings[at.listing]
    }
}

/// Whether the name is one that Docker, Podman or a CNI plugin gives its bridges.
pub fn is_container_bridge(name: &str) -> bool {
    name.strip_prefix("br-").is_some_and(|id| id.len() == 12)
        || ["docker", "cni", "cbr", "podman"].iter().any(|start| name.starts_with(start))
}
