//! The things that policies select: workloads and nodes, each with its addresses and labels.

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Labels;
use crate::{NamespaceName, Networks, NodeName, Protocol, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub node: NodeName,
    pub addresses: Vec<IpAddr>,
    /// Whether this node has attached the workload itself. It then owns its addresses, whatever others report.
    pub is_attached: bool,
    /// When the endpoint got its addresses, or else was created. Of two that claim an address, the newer owns it.
    pub since: Timestamp,
    pub identity: Identity,
    /// Two workloads reach each other only if they share a network, or through a published port.
    pub networks: Networks,
    /// The addresses of its container's other interfaces.
    pub siblings: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    Workload {
        namespace: NamespaceName,
        labels: Labels,
        ports: Vec<NamedPort>,
    },
    /// A workload whose labels are not known yet. No rule names it as a peer, and it is closed in each direction in which
    /// a policy might select it.
    Pending {
        namespace: NamespaceName,
    },
    /// A workload that no policy can select or name, such as a container that is no pod on a Kubernetes node.
    Unmanaged,
    Node {
        labels: Labels,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedPort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub number: u16,
}

impl Identity {
    pub fn named_ports(&self) -> &[NamedPort] {
        if let Self::Workload { ports, .. } = self { ports } else { &[] }
    }

    pub fn namespace(&self) -> Option<&NamespaceName> {
        match self {
            Self::Workload { namespace, .. } | Self::Pending { namespace } => Some(namespace),
            Self::Unmanaged | Self::Node { .. } => None,
        }
    }

    pub fn is_node(&self) -> bool {
        matches!(self, Self::Node { .. })
    }
}

/// The Kubernetes pod that a workload belongs to, as the container runtime names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: NamespaceName,
    pub name: String,
    /// Some runtimes do not pass it.
    pub uid: Option<String>,
}
