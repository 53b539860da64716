//! Makes one network namespace match a [`Plan`](selvedge_plan::Plan): the nftables table, the tunnel and its routes, a few
//! sysctls, conntrack's entries, and the fast path's programs.
//!
//! A change is written as a difference. Whenever the kernel's state is uncertain (at a start, after an error, after another
//! program's change), the next generation of the table is built beside the old one and the routes are read back. Packets
//! flow throughout, and keep flowing when the process exits.

mod allocations;
mod conntrack_gc;
mod denial_log;
mod dns_hold;
mod drift;
mod entry;
mod event;
mod fast_path;
mod flow_reader;
mod forwarding;
mod frontend_addresses;
pub mod inspect;
mod interface;
mod kernel;
mod ladder;
mod lease;
mod options;
mod overlay;
mod preferred_sources;
mod revocation;
mod ruleset;
mod schema;
pub mod served;
#[cfg(feature = "simulation")]
pub mod simulated;
mod stale;
mod sysctls;
mod table;
mod tracker;
mod transaction;
pub mod tunnel;
mod uninstall;
mod version;

pub use crate::{
    allocations::ROUTE_PROTOCOL,
    dns_hold::hold_dns_queries,
    event::{Event, Ticket},
    flow_reader::{FlowKey, FlowReader, FlowReading, Sighting, open_flows},
    interface::{Dataplane, Desired, Dirty, Status},
    kernel::{KernelDataplane, is_installed, lease_left},
    options::Options,
    overlay::OwnRoutes,
    ruleset::flows::Fate,
    uninstall::{remove_tables, uninstall},
    version::old_kernel,
};
