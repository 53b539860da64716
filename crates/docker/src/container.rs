//! What the network needs to know of a container.

use std::path::PathBuf;

use selvedge_model::{Health, ServiceName, ServiceSpec};

use crate::Role;

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub name: String,
    /// As its runtime writes it, which sorts by time.
    pub created: String,
    pub health: Health,
    /// Whether it is on our network, or will be when it starts.
    pub is_ours: bool,
    /// Docker's id for its place on our network.
    pub endpoint: Option<String>,
    pub project: Option<String>,
    /// Each with its project.
    pub aliases: Vec<String>,
    /// What its labels ask for, or what is wrong with them.
    pub role: Result<Option<Role>, String>,
    /// The service that its labels declare or, if they have a fault, the restrictions that are left of them.
    pub declarations: Vec<(ServiceName, ServiceSpec)>,
    /// Its network namespace, if it is on other networks too.
    pub shared_namespace: Option<PathBuf>,
    /// Whether it asks for `NAME` as it is, which Docker answers itself for any container of the host with that alias.
    pub queries_bare_names: bool,
    /// Its first process, while it runs.
    pub(crate) pid: Option<i32>,
    pub(crate) stop_signal: String,
    /// Whether it should run by its restart policy, and could not start for want of an agent.
    pub(crate) missed_us: bool,
}
