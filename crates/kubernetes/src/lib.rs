//! Translates a Kubernetes cluster into the model, and does the other jobs that Kubernetes expects of a node's network.
//!
//! One [`watch`] for each kind of [`objects`] updates the [`mirror`], a local copy of the cluster that does no I/O.
//! Through a [`feed`], the [`agent`] takes changes from the mirror and stores the node's state in it. The [`health`] ports
//! and the [`report`] on the Node read only the mirror, so they work while a previous agent still owns the kernel
//! state.

mod agent;
mod announce;
mod cache;
mod client;
mod events;
mod feed;
mod health;
mod kubelet;
mod mirror;
mod objects;
mod report;
mod settings;
mod watch;

pub use crate::{
    agent::{Config, run, uninstall},
    cache::files as cache_files,
    client::{Access, connect},
    settings::{HEALTH_PORT, NodePortAddresses, PolicyMode},
};
