//! The requests that an agent takes on its local socket.

use std::{path::PathBuf, time::Duration};

use selvedge_model::ServiceName;
use selvedge_plan::{Explanation, Query};
use serde::{Deserialize, Serialize};

use crate::{WorkloadQuery, flows::FlowQuery};

/// The longest time for which repair can be paused.
pub const MAX_PAUSE: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Metrics,
    Members,
    Explain(Query),
    Pause(Duration),
    RotateKey,
    /// All of them, or the one with this name.
    Services(Option<ServiceName>),
    Nodes,
    Workloads(WorkloadQuery),
    Policies,
    Flows(FlowQuery),
    FlowToken,
    /// From the CNI or netavark plugin.
    #[serde(untagged)]
    Runtime(selvedge_workloads::Request),
}

/// The response to [`Request::Explain`].
#[derive(Serialize, Deserialize)]
pub struct TraceResponse {
    pub explanation: Explanation,
    /// The network namespace that serves the frontend, if that is not the node's own.
    pub namespace: Option<PathBuf>,
}
