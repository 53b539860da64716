//! The facts about a container that matter to the network.

use std::path::PathBuf;

use selvedge_model::{Health, ServiceName, ServiceSpec};

use crate::{Access, Role};

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub name: String,
    /// The creation time in the runtime's own format, which sorts chronologically.
    pub created: String,
    pub health: Health,
    /// Whether the container is on the Selvedge network, or will be when it starts.
    pub is_ours: bool,
    /// Docker's endpoint id for the container on the Selvedge network.
    pub endpoint: Option<String>,
    pub project: Option<String>,
    /// Network aliases, each followed by `.PROJECT` if the container belongs to a Compose project.
    pub aliases: Vec<String>,
    /// The parsed `selvedge.*` labels, or the error in them.
    pub role: Result<Option<Role>, String>,
    /// The service that the labels declare. If the labels are invalid, only the restrictions that could be recovered
    /// from them.
    pub declarations: Vec<(ServiceName, ServiceSpec)>,
    pub access: Access,
    /// The path of the container's network namespace, if the container is also on other networks.
    pub shared_namespace: Option<PathBuf>,
    /// Whether the container's resolver queries `NAME` without the cluster's search domain. Docker's embedded DNS
    /// server answers such a query itself, with any container on the host that has that alias.
    pub queries_bare_names: bool,
    /// The container's init process, while it runs.
    pub(crate) pid: Option<i32>,
    pub(crate) stop_signal: String,
    /// Whether the restart policy says that the container should run, but its start failed because no agent was ready.
    pub(crate) needs_restart: bool,
}

/// What is known of a container while its runtime starts it, and it cannot be inspected.
#[derive(Clone, Debug, PartialEq)]
pub struct Starting {
    pub name: String,
    pub project: Option<String>,
    pub access: Access,
}
