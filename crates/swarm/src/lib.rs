//! Translates a Docker Swarm into the model.
//!
//! Only managers can read a Swarm's state, so the agent on each [`manager`] converts that state into [`records`] and
//! serves them. Every agent keeps a [`session`] with the managers, and watches its own [`containers`] and Docker's
//! [`firewall`]. It combines these inputs in a [`view`], which does no I/O, and the [`agent`] module passes that
//! on to the reconcilers.

mod agent;
mod autolock;
mod containers;
mod firewall;
mod heartbeat;
mod ingress;
mod labels;
mod manager;
mod membership;
mod objects;
mod records;
mod restriction;
mod sandboxes;
mod session;
mod trust;
mod view;

pub use selvedge_docker::Engine;
use selvedge_docker::engine;

pub use crate::{
    agent::{Config, enforce_restrictions, restrictions_file, run, uninstall},
    trust::Trust,
};
