//! The facts about a container that matter to the network.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    path::PathBuf,
};

use selvedge_model::{Health, ServiceName, ServiceSpec};

use crate::{Access, Role};

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub name: String,
    /// The creation time in the runtime's own format, which sorts chronologically.
    pub created: String,
    pub health: Health,
    /// The Selvedge networks that the container is on, or will be on when it starts.
    pub attachments: Vec<Attachment>,
    /// Whether it is also on a network of another driver.
    pub has_foreign_network: bool,
    pub project: Option<String>,
    /// The parsed `selvedge.*` labels, or the error in them.
    pub role: Result<Option<Role>, String>,
    /// The service that the labels declare. If the labels are invalid, only the restrictions that could be recovered
    /// from them.
    pub declarations: Vec<(ServiceName, ServiceSpec)>,
    pub access: Access,
    /// The path of the container's network namespace, while it runs.
    pub namespace: Option<PathBuf>,
    pub dns: DnsSettings,
    /// The container's init process, while it runs.
    pub(crate) pid: Option<i32>,
    pub(crate) stop_signal: String,
    /// Whether the restart policy says that the container should run, but its start failed because no agent was ready.
    pub(crate) needs_restart: bool,
}

impl Container {
    pub fn is_ours(&self) -> bool {
        !self.attachments.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    /// The runtime's name for the network.
    pub network: String,
    /// Docker's id for the endpoint. Empty if the container is not running.
    pub endpoint: String,
    /// The container's aliases on this network, each followed by `.PROJECT` if it belongs to a Compose project.
    pub aliases: Vec<String>,
}

/// What Docker's own resolver takes into account for a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DnsSettings {
    /// From `--dns`. Those in dockerd's own configuration are not visible.
    pub servers: Vec<IpAddr>,
    /// The container's networks that belong to other drivers, each with its aliases there.
    pub foreign_networks: BTreeMap<String, Vec<String>>,
    /// Whether any of those networks is not internal.
    pub has_foreign_way_out: bool,
    /// The name of the container that each `--link` alias on a Selvedge network stands for, in lower case.
    pub links: HashMap<String, String>,
}

/// What is known of a container while its runtime starts it, and it cannot be inspected.
#[derive(Clone, Debug, PartialEq)]
pub struct Starting {
    pub name: String,
    pub project: Option<String>,
    pub access: Access,
}
