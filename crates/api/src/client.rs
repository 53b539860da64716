//! Calls the agent whose socket is in a run directory.

use std::{io, path::Path, time::Duration};

use selvedge_model::PublicKey;
use selvedge_plan::Query;
use selvedge_workloads::socket;
use serde::de::DeserializeOwned;

use crate::{
    mesh::Members,
    request::{Request, TraceResponse},
    status::Status,
};

pub fn status(run_dir: &Path) -> io::Result<Status> {
    call(run_dir, &Request::Status)
}

/// Returns the agent's metrics in Prometheus' text format.
pub fn metrics(run_dir: &Path) -> io::Result<String> {
    call(run_dir, &Request::Metrics)
}

/// Returns None if the node is not in an overlay.
pub fn members(run_dir: &Path) -> io::Result<Option<Members>> {
    call(run_dir, &Request::Members)
}

pub fn explain(run_dir: &Path, query: Query) -> io::Result<TraceResponse> {
    call(run_dir, &Request::Explain(query))
}

/// Stops the agent from repairing other programs' changes, for this long from now.
pub fn pause(run_dir: &Path, time: Duration) -> io::Result<()> {
    call(run_dir, &Request::Pause(time))
}

/// Returns the node's new public key, or why it has none.
pub fn rotate_key(run_dir: &Path) -> io::Result<Result<PublicKey, String>> {
    call(run_dir, &Request::RotateKey)
}

fn call<R: DeserializeOwned>(run_dir: &Path, request: &Request) -> io::Result<R> {
    socket::call(&socket::path(run_dir), request, None)
}
