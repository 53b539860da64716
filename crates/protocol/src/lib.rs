//! What the server of a standalone cluster and its clients agree on: records, calls, the watch and
//! credentials. `proto/control.proto` has the framing.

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

/// Either side pings after this much silence, and hangs up after twice as much more.
pub const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(5);
