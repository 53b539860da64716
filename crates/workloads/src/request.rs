//! What a runtime can ask of the agent.

use std::net::IpAddr;

use ipnet::IpNet;
use selvedge_model::{HostPort, ServiceName, Weight, WorkloadId};
use serde::{Deserialize, Serialize};

/// One interface of one container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub container: String,
    pub name: String,
}

impl Interface {
    /// Neither part can contain a colon.
    pub fn id(&self) -> WorkloadId {
        WorkloadId::new(format!("{}:{}", self.container, self.name))
    }
}

/// `Attach` and `Check` come with the container's network namespace.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Attach(Attach),
    Detach(Interface),
    Check(Interface),
    /// Detaches whatever was attached through `network` and is not among `keep`.
    Collect {
        network: String,
        keep: Vec<Interface>,
    },
    /// Asks whether an `Attach` would be served.
    Ready,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attach {
    pub interface: Interface,
    /// What the runtime calls the network.
    pub network: String,
    pub name: String,
    pub services: Vec<ServiceName>,
    pub weight: Weight,
    pub host_ports: Vec<HostPort>,
}

/// `Attach` and `Check` are answered with a description.
pub type Reply = Result<Option<Attached>, Failure>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Attached {
    pub host_link: String,
    pub host_mac: String,
    pub mac: String,
    pub mtu: u32,
    /// Each with its gateway.
    pub addresses: Vec<(IpAddr, IpAddr)>,
    /// Each with its gateway.
    pub routes: Vec<(IpNet, IpAddr)>,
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

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Refused(format!("{error:#}"))
    }
}
