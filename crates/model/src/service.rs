//! A service: frontends, and how each chooses among the service's backends.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Frontend, Subnet, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub created: Timestamp,
    pub ports: Vec<Port>,
}

/// A service's claim to one frontend, and what happens there while it is the owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub frontend: Frontend,
    pub origin: Origin,
    pub scope: Scope,
    pub target: Target,
    /// The backends for workloads and for the node itself.
    pub inside: Locality,
    /// The backends for every other client.
    pub outside: Locality,
    /// The only clients that are let in, if that is limited.
    pub sources: Option<Arc<[Subnet]>>,
    /// How long after its last connection a client is still sent to the same backend.
    pub affinity: Option<Duration>,
    pub masquerade: Masquerade,
    /// Whether a client that is not concealed keeps its address on the way to another node too.
    pub preserves_client_ip: bool,
}

impl Port {
    /// A port that balances over the whole cluster and lets everyone in.
    pub fn new(frontend: Frontend, origin: Origin, scope: Scope, target: Target) -> Self {
        let (inside, outside, masquerade, preserves_client_ip) = Default::default();
        Self {
            frontend,
            origin,
            scope,
            target,
            inside,
            outside,
            sources: None,
            affinity: None,
            masquerade,
            preserves_client_ip,
        }
    }
}

/// Who chose a frontend. In a contest, the earlier variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Allocated,
    UserSpecified,
    /// By a container's labels. It never takes a part of a port that another owner has at all addresses.
    Labelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The address belongs to no machine. Every node translates what is sent to it.
    Virtual,
    /// The port is opened on addresses that the node has.
    Published {
        /// Whether to serve it even where a process of the host listens on it.
        take_over: bool,
    },
    /// The address is in a service range, but another program serves it.
    Foreign,
    /// Another program serves the port on addresses that the node has. Only the port's `sources` are enforced.
    Delegated,
    /// The port refuses connections on addresses that the node has, whichever program would serve it.
    Closed,
}

/// The clients that backends see by an address of the node, even where the way back does not call for that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Masquerade {
    #[default]
    Nobody,
    /// The node itself, which may be calling from the very address of the service.
    Host,
    /// All but workloads.
    NonWorkloads,
    Everybody,
}

/// The port that backends listen on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Number(u16),
    /// Each group of backends has its own number for it. A group that has none does not serve it.
    Named(Arc<str>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Locality {
    #[default]
    #[serde(alias = "Cluster", alias = "CLUSTER")]
    Cluster,
    /// Only backends on the node where the connection enters.
    #[serde(alias = "Local", alias = "LOCAL")]
    Local,
}
