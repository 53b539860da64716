//! Docker on one host, and Podman as far as it speaks Docker's API.
//!
//! The [`driver`] gives containers their links, and needs nothing from the [`Engine`]: dockerd calls it before it
//! answers calls itself. The [`watcher`] finds out what each [`Container`] is and how it fares. The [`firewall`] keeps
//! a way open through Docker's rules.

mod container;
pub mod driver;
pub mod engine;
pub mod firewall;
mod images;
mod inspector;
mod labels;
pub mod sandbox;
pub mod watcher;

pub use crate::{container::Container, engine::Engine, labels::Role};

/// Of the network driver, and of the IPAM driver.
pub const DRIVER: &str = "selvedge";
