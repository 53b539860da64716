//! Attaches containers to the network.
//!
//! The agent does the work, in [`Workloads`]. The [`cni`] and [`netavark`] plugins only translate what a runtime asks
//! into a [`Request`], and hand it over the agent's [`socket`] with the container's network namespace.

mod advert;
pub mod cni;
mod former;
mod link;
pub mod netavark;
mod plugin;
mod pool;
mod registry;
mod request;
pub mod socket;

pub use link::{
    LINK_PREFIX, ROUTE_PROTOCOL, container_end_name, count_links, remove_all_links, route_by_source,
};
pub use registry::{NodeContext, QuarantineKey, Quarantined, Verdict, Workloads};
pub use request::{Attach, Attached, Endpoint, Failure, Interface, PortChoice, Reply, Request};
