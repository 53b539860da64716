//! Listening sockets and queues that give each client a deadline and a fair share.
//!
//! [`accept_loop`] accepts the connections of every listener, and [`Slots`] divides a capacity fairly between clients.
//! [`Handlers`] combines the two, and runs each connection or request as a task with a deadline. [`DatagramQueue`]
//! divides the time of a UDP socket's reader. [`bind`] opens ports exclusively.

mod accept;
pub mod bind;
mod datagrams;
pub mod descriptors;
mod handlers;
pub mod http;
mod slots;

use std::{io, thread};

use tokio::runtime::{Builder, Handle};

pub use crate::{
    accept::{Listener, accept_loop},
    datagrams::DatagramQueue,
    handlers::Handlers,
    slots::{Busy, Lifetime, Limits, Slot, Slots},
};

/// Starts a runtime on a thread of its own, for a listener that must not wait for the rest of the process.
pub fn spawn_runtime(thread_name: &str) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name(thread_name.into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
