//! Keeps one node's kernel in sync with its cluster, whichever system describes that cluster.
//!
//! A [`Source`] turns a control plane's state into [`Update`]s. The [`Agent`] runs the event loop on one thread, and gives
//! each network namespace a [`Reconciler`] that plans and programs it. The loop also attaches workloads, probes peers and
//! answers the local socket. All slow I/O happens on other threads, which send it events. When the agent exits, the
//! kernel keeps forwarding.

mod agent;
mod api_server;
mod backoff;
mod catalog;
mod delayed_replies;
mod encryption;
mod event;
mod flows;
mod host;
mod host_firewall;
mod inquiries;
pub mod instance_lock;
mod listeners;
mod local_workloads;
mod mesh;
mod metrics;
mod namespaces;
mod options;
mod peers;
pub mod probe;
mod problems;
mod reconciler;
mod repair;
mod runtime_requests;
mod source;
mod stale_dnat;
pub mod systemd;
pub mod underlay;
pub mod uninstall;

pub use crate::{
    agent::{Agent, RunningAgent},
    backoff::Backoff,
    catalog::{Catalog, planned_service},
    event::{EventQueue, EventSender},
    host_firewall::OWN_LINKS,
    local_workloads::LocalWorkloads,
    options::{Options, host_name},
    problems::truncate_problems,
    reconciler::Reconciler,
    source::{
        Changes, Inquiry, NamespaceUpdate, Observation, Outcome, Source, SyncState, Update, send_if_changed,
    },
};
