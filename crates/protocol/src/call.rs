//! Every call that a server answers. On the wire a request is `{"name": {…}}`, and a reply is
//! `{"Ok": …}` or `{"Err": …}`.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use selvedge_model::{
    Network, Node, NodeName, Part, Problem, ServiceName, ServiceSpec, Subnet, Timestamp, Workload,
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
    DeleteServices -> Position,
    DeleteNodes -> Position,
    ShowToken -> JoinToken,
    RotateAdmin -> (),
    Backup -> Dump,
    // For a server, to another of the same store.
    #[serde(rename = "attendees")]
    ConnectedNodes -> (u64, HashMap<NodeName, Progress>),
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// The caller's node was deleted, and its key is barred for good.
    #[error("this node was removed from the cluster")]
    Removed,
    /// The store has no record of the caller's node, as after a restore.
    #[error("the cluster does not know this node; start the agent with --token to join")]
    NotAMember,
    #[error("service {}: {message}", quoted(service.as_str()))]
    Service { service: ServiceName, part: Part, message: String },
    /// Asking again will not help.
    #[error("{0}")]
    Denied(String),
    /// The fault is the server's, and may pass.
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

/// Is refused by a server that cannot write, because it has lost its store.
#[derive(Serialize, Deserialize)]
pub struct Ready {}

/// Shows a machine that has the token what it would be joining.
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
    /// A member needs none: its key is enough, however long ago its certificate expired.
    pub secret: Option<String>,
    pub underlay: Underlay,

    /// The subnets that its workloads already use. It gets them if they are free.
    pub subnets: Vec<Subnet>,
}

/// How a node is attached, as in [`Node`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Underlay {
    pub address: IpAddr,
    pub mtu: u32,
    pub direct: Option<IpNet>,
}

#[derive(Serialize, Deserialize)]
pub struct Announce {
    pub underlay: Underlay,
    /// As in [`Node`].
    #[serde(default)]
    pub aliases: Vec<IpAddr>,
}

/// All of a node's workloads. Any other that the store has for it is gone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub workloads: BTreeMap<WorkloadId, Workload>,
    /// By runtime, the oldest container's first. What a runtime that is left out has declared stays.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub declarations: BTreeMap<String, Vec<Declaration>>,
}

/// A service as a container's labels have it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declaration {
    pub container: String,
    pub service: ServiceName,
    pub spec: ServiceSpec,
}

/// What a node's kernel holds. The server keeps this in memory only, outside the watched state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub applied: Option<Position>,
    pub problems: Vec<Problem>,
    #[serde(rename = "tally", default, skip_serializing_if = "Option::is_none")]
    pub drain_report: Option<DrainReport>,
}

pub const COUNTING_TIME: std::time::Duration = std::time::Duration::from_secs(10);

/// What still leads to a node's drained workloads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainReport {
    /// Of the newest [`CountConnections`] that the node had heard when it looked.
    pub number: u64,
    /// How many connections each has. One that has none is left out.
    pub open: BTreeMap<WorkloadId, usize>,
    /// The services that go on sending to each, for want of a ready backend.
    pub last_of: BTreeMap<WorkloadId, Vec<ServiceName>>,
    /// Those of the absent nodes whose kernels can still reach this one.
    pub alive: Vec<NodeName>,
}

/// Reads all nodes and workloads, and these services.
#[derive(Serialize, Deserialize)]
pub struct Read {
    /// None for all.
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
    /// None if it is not connected.
    pub progress: Option<Progress>,
}

/// Returns when every connected node has applied `position`, or else after a second or so.
#[derive(Serialize, Deserialize)]
pub struct Await {
    pub position: Position,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Barrier {
    pub applied: usize,
    pub pending: Vec<NodeName>,
    pub absent: Vec<NodeName>,
    /// Of the connected nodes. Those of one that is pending may be out of date.
    pub problems: Vec<(NodeName, Problem)>,
    /// The store's own position when the call arrived.
    #[serde(default)]
    pub position: Option<Position>,
    /// For each pending or absent node, the least time since it connected, disconnected or applied a change.
    #[serde(default)]
    pub unchanged_for: BTreeMap<NodeName, std::time::Duration>,
}

/// Creates or replaces these services, all or none, and leaves the others alone.
#[derive(Serialize, Deserialize)]
pub struct Apply {
    /// Where two want the same port, the later one is refused.
    pub services: Vec<(ServiceName, ServiceSpec)>,
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Applied {
    pub position: Position,
    /// In the order of the request.
    pub services: Vec<AppliedService>,
}

#[derive(Serialize, Deserialize)]
pub struct AppliedService {
    pub outcome: Outcome,
    pub addresses: Vec<IpAddr>,
    /// What a dry run would have replaced.
    pub before: Option<ServiceSpec>,
    /// What the service takes from containers' labels, as sentences for the administrator.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overridden: Vec<String>,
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

/// Drains every workload that a node has or gets. Undoing it leaves those that were drained by themselves.
#[derive(Serialize, Deserialize)]
pub struct DrainNode {
    pub node: NodeName,
    pub draining: bool,
}

/// Has a node keep a [`DrainReport`] for the next [`COUNTING_TIME`]. The reply is the number that this will have at least.
#[derive(Serialize, Deserialize)]
pub struct CountConnections {
    pub node: NodeName,
    /// The nodes that are not connected, and so have not heard of the drain.
    pub absent: Vec<NodeName>,
}

/// The reply is None if the node is not connected.
#[derive(Serialize, Deserialize)]
pub struct GetDrainReport {
    pub node: NodeName,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ShowToken {
    /// Whether to replace it first.
    pub rotate: bool,
    /// Of the new one. None for no end.
    pub lifetime: Option<std::time::Duration>,
    /// Replaces it only if it has expired. Of several who ask at once, all then get the same new one.
    #[serde(default)]
    pub only_if_expired: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JoinToken {
    pub token: String,
    pub expires: Option<Timestamp>,
    /// By the server's clock.
    #[serde(default)]
    pub has_expired: bool,
}

/// Revokes all administrators' credentials and the token. The new ones are not in the reply, since the caller may be
/// the thief: each server writes them to its state directory.
#[derive(Serialize, Deserialize)]
pub struct RotateAdmin {}

#[derive(Serialize, Deserialize)]
pub struct Backup {}

/// All records of a store, with the cluster's keys. It is also what a backup's file holds.
#[derive(Serialize, Deserialize)]
pub struct Dump {
    pub records: BTreeMap<String, serde_json::Value>,
    /// The [digest](Self::digest) of the records when the file was written. Older files have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Fingerprint>,
}

impl Dump {
    /// Of the records as compact JSON, so reformatting the file does not change it.
    pub fn digest(&self) -> serde_json::Result<Fingerprint> {
        serde_json::to_vec(&self.records).map(|json| Fingerprint::of(&json))
    }
}

impl selvedge_files::Stored for Dump {
    const FORMAT: u32 = 1;
    const MAX_BYTES: u64 = 1 << 30;
}

/// The reply has the nodes that are connected to that server, and a version to give as `after` to wait for a change.
#[derive(Serialize, Deserialize)]
pub struct ConnectedNodes {
    pub after: Option<u64>,
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_release_wrote_opens_whole() {
        selvedge_files::samples::assert_opens_whole::<super::Dump>("1/backup.json");
    }
}
