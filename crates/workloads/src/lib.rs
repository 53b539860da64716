//! Attaches containers to the network.
//!
//! The agent does the work, in [`Workloads`]. The [`cni`] and [`netavark`] plugins only translate a runtime's call into
//! a [`Request`], and send it over the agent's [`socket`] together with the container's network namespace.

mod announce;
pub mod cni;
mod container_routes;
mod host_port_limits;
mod link;
mod mtu;
mod namespaces;
pub mod netavark;
mod plugin;
mod pool;
mod previous_network;
mod registry;
mod request;
pub mod socket;

pub use container_routes::route_endpoint;
pub use link::{LINK_PREFIX, ROUTE_PROTOCOL, container_end_name, count_links, remove_all_links};
pub use namespaces::{namespaces_of, workload_links};
pub use registry::{NodeContext, QuarantineKey, Quarantined, Verdict, Workloads};
pub use request::{
    Attach, Attached, Endpoint, Failure, Interface, Join, Placement, PortChoice, Reply, Request,
};
