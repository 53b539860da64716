//! A service: frontends, and how each chooses among the service's backends.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Frontend, Subnet, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub created: Timestamp,
    pub ports: Vec<Port>,
}

/// A service's claim to one frontend, with the settings that apply while the service owns that frontend.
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
    /// The only clients that are allowed. None allows all.
    pub sources: Option<Arc<[Subnet]>>,
    /// How long after its last connection a client is still sent to the same backend.
    pub affinity: Option<Duration>,
    pub masquerade: Masquerade,
    /// Whether a client that is not masqueraded keeps its address even when the backend is on another node.
    pub preserves_client_ip: bool,
}

impl Port {
    /// A port that balances over the whole cluster and allows every client.
    pub fn new(frontend: Frontend, origin: Origin, scope: Scope, target: Target) -> Self {
        Self {
            frontend,
            origin,
            scope,
            target,
            inside: Locality::default(),
            outside: Locality::default(),
            sources: None,
            affinity: None,
            masquerade: Masquerade::Nobody,
            preserves_client_ip: false,
        }
    }
}

/// Who chose a frontend. In a conflict, the earlier variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Allocated,
    UserSpecified,
    /// A container's labels chose it. Such a frontend never overrides a port that another service has at all addresses.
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

/// The clients whose source address is replaced by one of the node's, even where the return path does not require that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Masquerade {
    #[default]
    Nobody,
    /// The node itself, whose source address may be the service's own address.
    Host,
    /// Every client except workloads.
    NonWorkloads,
    Everybody,
}

/// The port that backends listen on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Number(u16),
    /// A name that each backend group resolves to its own number. A group without that name does not serve the port.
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
