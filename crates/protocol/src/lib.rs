//! The protocol between servers and their clients: records, calls, the watch and credentials. Swarm's managers use
//! the same transport and watch, with calls and records of their own. [`wire`] defines the framing.

pub mod call;
pub mod chunk;
mod client;
mod credentials;
pub mod feed;
pub mod listener;
mod quota;
pub mod record;
mod service;
pub mod tls;
mod token;
mod watch;
pub mod wire;

pub use client::{Client, Error, ServerAddress, Watch, channel};
pub use credentials::{Credentials, Role};
pub use quota::Quota;
pub use service::{ChunkResponse, ControlService};
pub use token::{Fingerprint, Token, random};
pub use watch::{Continuity, OutOfOrder, check_order};
pub use wire::{Position, Record, Update};

/// Either side sends a ping after this much silence, and closes the connection if no reply arrives within twice as
/// long.
pub const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(5);
