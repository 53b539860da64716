//! Every call that the server of a standalone cluster serves. On the wire a request is `{"name": {…}}`, and a reply
//! is `{"Ok": …}` or `{"Err": …}`.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use selvedge_model::{
    Network, Node, NodeName, Part, Problem, ServiceName, ServiceSpec, Subnet, Timestamp, Underlay, Workload,
    WorkloadId, words::quoted,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Fingerprint, Position, record::WorkloadRecord};

pub trait Call: Into<Request> {
    type Reply: Serialize + DeserializeOwned;
}

macro_rules! calls {
    ($($(#[$attribute:meta])* $call:ident -> $reply:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Request {
            $($(#[$attribute])* $call($call),)*
        }

        $(
            impl Call for $call {
                type Reply = $reply;
            }

            impl From<$call> for Request {
                fn from(call: $call) -> Self {
                    Self::$call(call)
                }
            }
        )*
    };
}

calls! {
    // For anyone.
    Preview -> Network,
    Join -> String,
    // For a node, about itself.
    Announce -> (),
    AnnounceKey -> (),
    Report -> (),
    Progress -> (),
    // For nodes and administrators.
    Ready -> (),
    Read -> View,
    Await -> Barrier,
    // For administrators, and for a node about itself.
    Drain -> Position,
    DrainNode -> Position,
    #[serde(rename = "count")]
    CountConnections -> u64,
    #[serde(rename = "counted")]
    GetDrainReport -> Option<DrainReport>,
    // For administrators.
    Apply -> Applied,
    ApplyWithAllowLists -> Applied,
    ApplyAndPrune -> Applied,
    DeleteServices -> Position,
    DeleteNodes -> Position,
    ShowToken -> JoinToken,
    RotateAdmin -> (),
    Backup -> Dump,
    // For a server, calling a peer server that shares its store.
    #[serde(rename = "attendees")]
    ConnectedNodes -> (u64, HashMap<NodeName, Progress>),
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// The caller's node was deleted, and its key is permanently revoked.
    #[error("this node was removed from the cluster")]
    Removed,
    /// The store has no record of the caller's node, as after a restore.
    #[error("the cluster does not know this node; start the agent with --token to join")]
    NotAMember,
    #[error("service {}: {message}", quoted(service.as_str()))]
    Service { service: ServiceName, part: Part, message: String },
    /// The request is invalid or not allowed. Retrying will not help.
    #[error("{0}")]
    Denied(String),
    /// The server failed, possibly only temporarily.
    #[error("the server failed: {0}")]
    Failed(String),
}

impl Refusal {
    pub fn service(service: &ServiceName, part: Part, message: String) -> Self {
        Self::Service { service: service.clone(), part, message }
    }

    pub fn ambiguous<'a>(name: &str, several: impl Iterator<Item = &'a WorkloadRecord>) -> Self {
        let addresses = several.filter_map(|record| record.workload.addresses.first());
        let addresses = addresses.map(ToString::to_string).collect::<Vec<_>>().join(", ");
        Self::Denied(format!("several workloads are named {name:?}; give an address: {addresses}"))
    }
}

/// A watch has no reply to put a refusal in, so it goes in the details of the status that ends it.
impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        let details = serde_json::to_vec(&refusal).unwrap_or_default();
        Self::with_details(tonic::Code::PermissionDenied, refusal.to_string(), details.into())
    }
}

/// A health check. A server refuses it while it has lost its store and cannot write.
#[derive(Serialize, Deserialize)]
pub struct Ready {}

/// Returns the cluster's network to a machine that has the token, before the machine joins.
#[derive(Serialize, Deserialize)]
pub struct Preview {
    pub secret: String,
}

/// Makes a node a member, or renews the certificate of one that is. The reply is a certificate, as PEM.
#[derive(Serialize, Deserialize)]
pub struct Join {
    pub name: NodeName,
    /// PEM.
    pub signing_request: String,
    /// The token's secret. A member does not need it: its key is enough, even if its certificate has expired.
    pub secret: Option<String>,
    pub underlay: Underlay,

    /// The subnets that the node's workloads already use. The node gets them if they are free.
    pub subnets: Vec<Subnet>,
}

#[derive(Serialize, Deserialize)]
pub struct Announce {
    pub underlay: Underlay,
    /// As in [`Node`].
    #[serde(default)]
    pub aliases: Vec<IpAddr>,
    /// The address that the same process announced before. A copy of the node's disk does not know to say it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_address: Option<IpAddr>,
    /// False for an agent of a release that ignores allow lists.
    #[serde(default)]
    pub enforces_policy: bool,
    /// False for an agent of a release that ignores workloads' networks.
    #[serde(default)]
    pub isolates_networks: bool,
}

/// Publishes or withdraws the calling node's WireGuard key.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AnnounceKey {
    pub encryption: Option<selvedge_model::Encryption>,
}

/// All of a node's workloads. The server deletes any other workload that it has stored for the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub workloads: BTreeMap<WorkloadId, Workload>,
    /// The services that labels declare, by container runtime, with the oldest container first. The server keeps the
    /// stored declarations of a runtime that is not listed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub declarations: BTreeMap<String, Vec<Declaration>>,
}

/// A service as one container's labels declare it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declaration {
    pub container: String,
    pub service: ServiceName,
    pub spec: ServiceSpec,
}

/// How far a node has programmed its kernel. The server keeps this in memory only, outside the watched state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub applied: Option<Position>,
    pub problems: Vec<Problem>,
    #[serde(rename = "tally", default, skip_serializing_if = "Option::is_none")]
    pub drain_report: Option<DrainReport>,
}

pub const COUNTING_TIME: std::time::Duration = std::time::Duration::from_secs(10);

/// The traffic that still reaches a node's drained workloads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainReport {
    /// The number of the newest [`CountConnections`] request that the node had received when it counted.
    pub number: u64,
    /// The number of open connections of each workload. Workloads with none are left out.
    pub open: BTreeMap<WorkloadId, usize>,
    /// For each workload, the services that still send to it because they have no ready backend.
    pub last_of: BTreeMap<WorkloadId, Vec<ServiceName>>,
    /// The disconnected nodes whose kernels can still reach this node.
    pub alive: Vec<NodeName>,
}

/// Reads all nodes and workloads, and these services.
#[derive(Serialize, Deserialize)]
pub struct Read {
    /// None means all services.
    pub services: Option<Vec<ServiceName>>,
}

#[derive(Serialize, Deserialize)]
pub struct View {
    pub position: Position,
    pub network: Network,
    pub nodes: BTreeMap<NodeName, NodeView>,
    pub service_count: usize,
    pub services: BTreeMap<ServiceName, ServiceSpec>,
    pub workloads: Vec<(NodeName, WorkloadId, WorkloadRecord)>,
}

#[derive(Serialize, Deserialize)]
pub struct NodeView {
    pub node: Node,
    #[serde(default)]
    pub draining: bool,
    /// None if the node is not connected.
    pub progress: Option<Progress>,
}

/// Returns when every connected node has applied `position`, or after about a second.
#[derive(Serialize, Deserialize)]
pub struct Await {
    pub position: Position,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Barrier {
    pub applied: usize,
    pub pending: Vec<NodeName>,
    pub absent: Vec<NodeName>,
    /// The problems of the connected nodes. Those of a pending node may be out of date.
    pub problems: Vec<(NodeName, Problem)>,
    /// The store's own position when the call arrived.
    #[serde(default)]
    pub position: Option<Position>,
    /// For each pending or absent node, a lower bound on the time since it last connected, disconnected or applied a
    /// change.
    #[serde(default)]
    pub unchanged_for: BTreeMap<NodeName, std::time::Duration>,
}

/// Creates or replaces these services, all or none, and leaves the others alone.
#[derive(Serialize, Deserialize)]
pub struct Apply {
    /// If two services want the same port, the later one is refused.
    pub services: Vec<(ServiceName, ServiceSpec)>,
    pub dry_run: bool,
}

/// An [`Apply`] under another name, so that a server that would silently drop the allow lists refuses the call.
#[derive(Serialize, Deserialize)]
pub struct ApplyWithAllowLists(pub Apply);

/// An [`Apply`] that also deletes every other service that came from a services file, in the same transaction.
#[derive(Serialize, Deserialize)]
pub struct ApplyAndPrune {
    pub apply: Apply,
    /// The call is refused if it would delete more services than this. None means as many as it keeps.
    pub limit: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Applied {
    pub position: Position,
    /// In the order of the request.
    pub services: Vec<AppliedService>,
    /// In the order of their names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pruned: Vec<PrunedService>,
}

#[derive(Serialize, Deserialize)]
pub struct PrunedService {
    pub name: ServiceName,
    /// In a dry run, the spec that would have been deleted.
    pub before: Option<ServiceSpec>,
    /// Whether containers' labels declare the service too, and define it from now on.
    pub is_left_to_labels: bool,
    /// As in [`AppliedService`].
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct AppliedService {
    pub outcome: Outcome,
    pub addresses: Vec<IpAddr>,
    /// In a dry run, the spec that would have been replaced.
    pub before: Option<ServiceSpec>,
    /// Sentences for the administrator, such as what this service overrides in containers' labels.
    #[serde(rename = "overridden", default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Created,
    Changed,
    Unchanged,
}

#[derive(Serialize, Deserialize)]
pub struct DeleteServices {
    pub names: Vec<ServiceName>,
}

#[derive(Serialize, Deserialize)]
pub struct DeleteNodes {
    pub names: Vec<NodeName>,
}

#[derive(Serialize, Deserialize)]
pub struct Drain {
    /// The name, the id or an address of one workload.
    pub workload: String,
    pub draining: bool,
}

/// Drains all current and future workloads of a node. Undoing it does not affect workloads that were drained
/// individually.
#[derive(Serialize, Deserialize)]
pub struct DrainNode {
    pub node: NodeName,
    pub draining: bool,
}

/// Asks a node to keep a [`DrainReport`] up to date for the next [`COUNTING_TIME`]. The reply is a number: a report
/// reflects this request once its [`number`](DrainReport::number) is at least as large.
#[derive(Serialize, Deserialize)]
pub struct CountConnections {
    pub node: NodeName,
    /// The nodes that are not connected, and therefore do not know of the drain.
    pub absent: Vec<NodeName>,
}

/// Returns a node's latest [`DrainReport`], or None if the node is not connected.
#[derive(Serialize, Deserialize)]
pub struct GetDrainReport {
    pub node: NodeName,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ShowToken {
    /// Whether to replace the token first.
    pub rotate: bool,
    /// The lifetime of the new token. None means that it never expires.
    pub lifetime: Option<std::time::Duration>,
    /// Replace the token only if it has expired. Concurrent callers then all get the same new token.
    #[serde(default)]
    pub only_if_expired: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JoinToken {
    pub token: String,
    pub expires: Option<Timestamp>,
    /// Whether the token has expired according to the server's clock.
    #[serde(default)]
    pub has_expired: bool,
}

/// Revokes all administrators' credentials and the token. The new ones are not in the reply, because the caller may
/// have stolen the old ones. Each server writes them to its state directory instead.
#[derive(Serialize, Deserialize)]
pub struct RotateAdmin {}

#[derive(Serialize, Deserialize)]
pub struct Backup {}

/// All records of a store, including the cluster's private keys. This is also the format of a backup file.
#[derive(Serialize, Deserialize)]
pub struct Dump {
    pub records: BTreeMap<String, serde_json::Value>,
    /// The [digest](Self::digest) of the records when the file was written. Older files have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Fingerprint>,
}

impl Dump {
    /// The SHA-256 of the records as compact JSON, so that reformatting the file does not change it.
    pub fn digest(&self) -> serde_json::Result<Fingerprint> {
        serde_json::to_vec(&self.records).map(|json| Fingerprint::of(&json))
    }
}

impl selvedge_files::Stored for Dump {
    const FORMAT: u32 = 1;
    const MAX_BYTES: u64 = 1 << 30;
}

/// Lists the nodes that are connected to the called server. The reply includes a version, which the caller passes as
/// `after` to wait for the next change.
#[derive(Serialize, Deserialize)]
pub struct ConnectedNodes {
    pub after: Option<u64>,
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Dump>("1/backup.json");
    }
}
