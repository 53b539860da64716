//! Translates a Docker Swarm into the model.
//!
//! Only managers can read a Swarm's state, so the agent on each [`manager`] converts that state into [`records`] and
//! serves them. Every agent keeps a [`session`] with the managers, and watches its own [`containers`] and Docker's
//! [`firewall`]. It combines these inputs in a [`View`], which does no I/O.

mod autolock;
pub mod containers;
pub mod firewall;
mod heartbeat;
mod ingress;
mod labels;
pub mod manager;
mod membership;
mod objects;
pub mod reach;
mod records;
mod restriction;
mod sandboxes;
pub mod session;
mod trust;
mod view;

pub use selvedge_docker::Engine;
use selvedge_docker::engine;

pub use crate::{
    heartbeat::{FirewallConflict, NodeHeartbeat, TaskReport},
    membership::Membership,
    restriction::Restrictions,
    trust::Trust,
    view::{Changes, Summary, View},
};
