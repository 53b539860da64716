//! What an agent tells the commands, and how they ask it: over its local socket, and over the overlay for [`mesh`].

pub mod client;
pub mod flows;
mod hostnames;
mod listing;
pub mod mesh;
mod request;
mod status;

pub use crate::{
    hostnames::Hostnames,
    listing::{
        BackendCounts, NodeSummary, PolicySummary, ServiceSummary, WorkloadList, WorkloadName, WorkloadQuery,
        WorkloadSummary,
    },
    request::{MAX_PAUSE, Request, TraceResponse},
    status::{
        EncryptionStatus, KubernetesStatus, PairEncryption, PolicyStatus, Setting, SettingSource, Status,
        SwarmStatus, SwarmSummary,
    },
};
