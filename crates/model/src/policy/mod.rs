//! Network policy: which connections a workload may accept and open.
//!
//! Every source describes its workloads as labelled [`Endpoint`]s, and its restrictions as [`Policy`] records. A
//! connection must be allowed twice: as egress of its client, and as ingress of its destination. Each side is decided by
//! the first [`Tier`] that has an answer, and is allowed if none has.

mod describe;
mod endpoint;
mod labels;
mod rules;
mod state;

pub use self::{
    endpoint::{Endpoint, Identity, NamedPort, Pod},
    labels::{Labels, Operator, Requirement, Selector},
    rules::{Action, Direction, EndpointSelector, Namespaces, Peer, Policy, Ports, Rule, Tier},
    state::{DirtyPolicy, PolicyState},
};
