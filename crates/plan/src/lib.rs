//! What one node should do, given the cluster.
//!
//! A [`Planner`] turns changes to the cluster into changes to a [`Plan`], with work in proportion to what
//! changed. The plan is plain records that name no kernel mechanism, and it depends only on the present
//! state: never on the order in which that arrived. Nothing here does I/O.

mod dispatch;
mod explanation;
mod listeners;
mod overlay;
mod planner;
mod rotation;
mod source_ranges;
mod unpreserved;

pub use dispatch::Dispatch;
pub use explanation::{Candidate, Client, Explanation, Owner, Query, Seen};
pub use listeners::Listeners;
pub use overlay::{Local, Peer, Place};
pub use planner::{Delta, Plan, Planner};
pub use rotation::{MAX_SHARES, Member, Rotation};
pub use source_ranges::SourceRanges;
