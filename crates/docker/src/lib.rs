//! Integrates with Docker on one host, and with Podman through its Docker-compatible API.
//!
//! The [`driver`] gives containers their network interfaces. It does not depend on the [`Engine`] API for that, because
//! dockerd calls its drivers during startup, before it serves the API. The [`watcher`] tracks the labels and health of
//! each [`Container`]. The [`firewall`] module lets the cluster's traffic through Docker's iptables rules.

mod container;
pub mod driver;
pub mod engine;
pub mod firewall;
mod images;
mod inspector;
mod labels;
pub mod sandbox;
pub mod sandbox_hook;
mod signal;
pub mod watcher;

pub use crate::{
    container::{Attachment, Container, DnsSettings, Starting},
    engine::Engine,
    inspector::Inspector,
    labels::{Access, Role},
    signal::is_stop_signal,
};

/// The name of both the network driver and the IPAM driver.
pub const DRIVER: &str = "selvedge";
