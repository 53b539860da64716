//! Clusters in network namespaces, for users, tests and benchmarks.
//!
//! A [`Lab`] is a switch with [`Host`]s on it, which run the real server and real agents. It can only be created inside
//! a [`Sandbox`], which has no route out and is destroyed when its first process exits. [`background`] implements
//! `selvedge lab`, whose lab keeps running between commands.

pub mod background;
mod cluster;
mod daemon;
mod host;
mod responder;
mod sandbox;
mod switch;
mod traffic;
mod workload;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

pub use crate::{
    cluster::{Lab, SERVER},
    daemon::Daemon,
    host::{Host, Layout, Namespace, RUNTIME_PATHS},
    responder::Responder,
    sandbox::Sandbox,
    traffic::{Connection, Response, call, has_sctp},
    workload::{Plugin, Workload},
};

/// The timeout for anything that is expected to happen. It is long enough for an emulated machine under load.
pub const DEADLINE: Duration = Duration::from_secs(90);

const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Retries `attempt` until it succeeds, and fails with its last error after [`DEADLINE`].
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < DEADLINE => thread::sleep(POLL_INTERVAL),
            result => return result,
        }
    }
}
