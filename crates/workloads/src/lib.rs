//! Attaches containers to the network.
//!
//! The agent does the work, in [`Workloads`]. The [`cni`] plugin only translates what a runtime asks into a
//! [`Request`], and hands it over the agent's [`socket`] with the container's network namespace.

mod advert;
pub mod cni;
mod former;
mod link;
mod pool;
mod registry;
mod request;
pub mod socket;

pub use link::{LINK_PREFIX, ROUTE_PROTOCOL, count_links, remove_all_links};
pub use registry::{Site, Workloads};
pub use request::{Attach, Attached, Failure, Interface, Reply, Request};
