//! The name server of a standalone cluster. Every node has all names in its [`Directory`], so an answer takes no other
//! process. The [`Server`] has a thread of its own, and does not wait while the agent writes the kernel.

mod answer;
mod cache;
mod directory;
mod forwarder;
mod lookup;
mod reserved;
mod resolv_conf;
mod server;
mod upstream;
mod wire;

pub use crate::{
    directory::{Directory, Member},
    server::{Listening, Server},
};
