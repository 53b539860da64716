//! Calls the agent whose socket is in a run directory.

use std::{io, path::Path, time::Duration};

use selvedge_model::{PublicKey, ServiceName};
use selvedge_plan::Query;
use selvedge_workloads::socket;
use serde::de::DeserializeOwned;

use crate::{
    NodeSummary, PolicySummary, ServiceSummary, WorkloadList, WorkloadQuery,
    flows::{FlowQuery, FlowReport},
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

pub fn services(run_dir: &Path, name: Option<ServiceName>) -> io::Result<Vec<ServiceSummary>> {
    call(run_dir, &Request::Services(name))
}

pub fn nodes(run_dir: &Path) -> io::Result<Vec<NodeSummary>> {
    call(run_dir, &Request::Nodes)
}

/// On Kubernetes, the agent may have to ask the API server.
pub fn workloads(run_dir: &Path, query: WorkloadQuery) -> io::Result<WorkloadList> {
    call(run_dir, &Request::Workloads(query))
}

pub fn policies(run_dir: &Path) -> io::Result<Vec<PolicySummary>> {
    call(run_dir, &Request::Policies)
}

/// The inner error says why the node records no flows.
pub fn flows(run_dir: &Path, query: FlowQuery) -> io::Result<Result<FlowReport, String>> {
    call(run_dir, &Request::Flows(query))
}

/// Returns a token with which this node can [fetch](crate::mesh::fetch_flows) the other nodes' flows for a while.
pub fn flow_token(run_dir: &Path) -> io::Result<String> {
    call(run_dir, &Request::FlowToken)
}

fn call<R: DeserializeOwned>(run_dir: &Path, request: &Request) -> io::Result<R> {
    socket::call(&socket::path(run_dir), request, None)
}
