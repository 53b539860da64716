//! The model of a cluster: nodes, services, frontends, backends and workloads, and which of them owns each port and
//! subnet.
//!
//! Every source of state translates into [`Change`]s to one [`Cluster`]. Nothing here reads a clock, a file or a
//! socket.

mod address;
mod allow_list;
mod backend;
mod capabilities;
mod check;
mod cluster;
mod encryption;
mod fast_path;
mod fixed_backend;
mod frontend;
mod host_policy;
pub mod limits;
mod membership;
mod name;
mod network;
mod node;
mod owners;
mod path_budget;
pub mod policy;
mod ports;
mod problem;
mod repairs;
mod restriction;
mod service;
mod spec;
mod subnet_owners;
mod usage;
mod user_input;
pub mod words;
mod workload;

pub use address::{Family, Subnet, overlap, unspecified};
pub use allow_list::{AllowLists, AllowedPeer, PeerName};
pub use backend::{Backend, BackendGroup, BackendState, Hints, Weight};
pub use capabilities::Capabilities;
pub use check::Check;
pub use cluster::{Change, Cluster, Dirty, EncryptionUse};
pub use encryption::{Encryption, PublicKey, WIREGUARD_PORT};
pub use fast_path::{FastPathCounters, FastPathStatus};
pub use fixed_backend::FixedBackend;
pub use frontend::{Frontend, Protocol};
pub use host_policy::{FlowMatch, HostPolicy, InputFilter, InterfaceName};
pub use membership::{Membership, NetworkName, Networks};
pub use name::{
    EndpointId, GroupId, NamespaceName, NodeName, PolicyName, RecordKey, ServiceKind, ServiceName,
    WorkloadId, check_name, short_id,
};
pub use network::{
    AGENT_PORT, DNS_PORT, DOMAIN, HINT_PORT, HINT_PREFIX, MESH_PORT, Network, SERVER_PORT, Vxlan,
};
pub use node::{Node, NodeNumber, Underlay};
pub use owners::Timestamp;
pub use ports::{PortMapping, PortRange, Published};
pub use problem::{Invalid, Problem, Severity, Subject};
pub use repairs::{Repaired, Repairs};
pub use restriction::common_ranges;
pub use service::{Locality, Masquerade, Origin, Port, Scope, Service, Target};
pub use spec::{Affinity, ClientIp, Part, ServiceSpec};
pub use usage::Usage;
pub use workload::{Health, HostPort, Workload};
