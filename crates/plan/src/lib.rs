//! Computes what one node should do, given the cluster.
//!
//! A [`Planner`] turns changes to the cluster into changes to a [`Plan`], with work in proportion to what changed. The
//! plan consists of plain records that name no kernel mechanism. It depends only on the present state, never on the
//! order in which that state arrived. Nothing here does I/O.

mod client_ip;
mod content_id;
mod encryption;
mod explanation;
mod frontend;
mod listeners;
mod overlay;
mod planner;
pub mod policy;
mod pool;
mod source_ranges;

use content_id::content_id;
pub use encryption::{EncryptionMode, Protection};
pub use explanation::{Candidate, Client, Explanation, Owner, Query, SourceAddress, explain};
pub use frontend::{FrontendPlan, View};
pub use listeners::Listeners;
pub use overlay::{IPV6_MIN_MTU, Local, OverlayConfig, Peer};
pub use planner::{Delta, Plan, Planner};
pub use pool::{BackendPool, MAX_SHARES, Member};
pub use source_ranges::SourceRanges;
