//! Translates a Docker Swarm into the model.
//!
//! Only managers can read a Swarm, so the agent on each [`manager`] turns it into [`records`] and serves them. Every
//! agent keeps a [`session`] with them, follows its own [`containers`] and Docker's [`firewall`], and puts all that
//! together in a [`View`], which is free of I/O.

mod autolock;
pub mod containers;
pub mod firewall;
mod heartbeat;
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
