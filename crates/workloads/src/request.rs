//! The requests that a container runtime can make of the agent, and their responses.

use std::{net::IpAddr, path::PathBuf};

use ipnet::IpNet;
use selvedge_model::{HostPort, Membership, ServiceName, Weight, WorkloadId, policy::Pod, short_id};
use serde::{Deserialize, Serialize};

/// One interface of one container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub container: String,
    pub name: String,
}

impl Interface {
    /// Returns the aliases that a user chose, leaving out the short container id that the runtime adds.
    pub(crate) fn aliases<'a>(&self, all: impl Iterator<Item = &'a str>) -> Vec<String> {
        all.filter(|alias| *alias != short_id(&self.container)).map(str::to_lowercase).collect()
    }

    /// The id is `CONTAINER:INTERFACE`, which is unambiguous because neither part can contain a colon.
    pub fn id(&self) -> WorkloadId {
        WorkloadId::new(format!("{}:{}", self.container, self.name))
    }
}

/// `Attach`, `AttachAt` and `Check` come with the container's network namespace.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Attach(Attach),
    /// A request of its own, so that an agent that is too old to honour the placement rejects it.
    AttachAt(Attach, Box<Placement>),
    Detach(Interface),
    Check(Interface),
    /// Detaches every interface that was attached through `network` and is not in `keep`.
    Collect {
        network: String,
        keep: Vec<Interface>,
    },
    /// Asks whether an `Attach` would be served.
    Ready,
    /// Reserves addresses for an [`Endpoint`]. Only `addresses` is set in the response.
    Reserve,
    /// Like `Reserve`, for an address that the user has chosen.
    ReserveAddress(IpAddr),
    /// Cancels the reservation that has this address.
    Release(IpAddr),
    Prepare(Endpoint),
    /// Only `addresses` and `routes` are set in the response.
    Join(Join),
    /// Replaces a workload's host ports.
    Publish(Interface, Vec<PortChoice>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach {
    pub interface: Interface,
    /// The runtime's name for the network.
    pub network: String,
    pub name: String,
    pub services: Vec<ServiceName>,
    pub weight: Weight,
    pub host_ports: Vec<HostPort>,
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default)]
    pub ports_are_held: bool,
    #[serde(default)]
    pub pod: Option<Pod>,
}

/// The network and the addresses that the user has chosen for an interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub network: Membership,
    /// Empty for any. One address determines that of the other family.
    pub addresses: Vec<IpAddr>,
}

/// A Docker endpoint: an interface that the agent creates, and that Docker itself moves into the container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub id: String,
    pub mac: String,
    pub addresses: Vec<IpAddr>,
    pub network: Membership,
}

impl Endpoint {
    /// The network name under which endpoints are registered. No CNI network can have this name, so CNI GC never
    /// removes them.
    pub const NETWORK: &str = "docker:";

    pub fn interface(id: &str) -> Interface {
        Interface { container: id.into(), name: "docker".into() }
    }

    pub fn is_endpoint(workload: &WorkloadId) -> bool {
        Self::interface(workload.container_id()).id() == *workload
    }
}

/// Docker is about to move an [`Endpoint`] into a container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    pub interface: Interface,
    /// The path of the container's network namespace, which may not exist yet.
    pub sandbox: PathBuf,
    /// False if the container has another Selvedge network, or may have.
    pub is_only_network: bool,
}

/// A request for the first free host port in the range from `first.port` to `last`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PortChoice {
    pub first: HostPort,
    pub last: u16,
}

impl Request {
    pub fn needs_address(&self) -> bool {
        matches!(
            self,
            Self::Attach(_) | Self::AttachAt(..) | Self::Reserve | Self::ReserveAddress(_) | Self::Prepare(_)
        )
    }

    /// The network to which this request adds a workload, unless that is the default network.
    pub fn named_network(&self) -> Option<&Membership> {
        let network = match self {
            Self::AttachAt(_, placement) => &placement.network,
            Self::Prepare(endpoint) => &endpoint.network,
            _ => return None,
        };
        Some(network).filter(|network| !network.name.is_default())
    }

    /// The workload to which this request assigns addresses or ports.
    pub fn target_workload(&self) -> Option<WorkloadId> {
        match self {
            Self::Attach(Attach { interface, .. })
            | Self::AttachAt(Attach { interface, .. }, _)
            | Self::Join(Join { interface, .. })
            | Self::Publish(interface, _) => Some(interface.id()),
            Self::Prepare(endpoint) => Some(Endpoint::interface(&endpoint.id).id()),
            _ => None,
        }
    }
}

/// A successful `Attach` or `Check` returns a description of the attachment.
pub type Reply = Result<Option<Attached>, Failure>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Attached {
    pub host_link: String,
    pub host_mac: String,
    pub mac: String,
    pub mtu: u32,
    /// Pairs of an address and its gateway.
    pub addresses: Vec<(IpAddr, IpAddr)>,
    /// Pairs of a destination and its gateway.
    pub routes: Vec<(IpNet, IpAddr)>,
    #[serde(default)]
    pub name_servers: Vec<IpAddr>,
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// The same request may succeed later.
    #[error("{0}")]
    NotReady(String),
    #[error("{0}")]
    Unknown(String),
    #[error("{0}")]
    Refused(String),
}

impl Failure {
    pub fn not_ready(reason: &str) -> Self {
        Self::NotReady(format!("the node is not ready: {reason}"))
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Refused(format!("{error:#}")))
    }
}
