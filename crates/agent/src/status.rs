//! What an agent says of itself.

use std::net::IpAddr;

use selvedge_model::{NodeName, Problem, Subnet};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub node: NodeName,
    pub version: String,
    /// Why it does not hear from a server, if it does not. It then serves what it last heard.
    pub stale: Option<String>,
    /// The last that it heard of.
    pub revision: Option<u64>,
    /// The last that its kernel holds.
    pub applied_revision: Option<u64>,
    pub address: Option<IpAddr>,
    pub subnets: Vec<Subnet>,
    pub mtu: Option<u32>,
    pub peers: usize,
    /// How many of `peers` it reaches without encapsulation.
    pub direct_peers: usize,
    pub frontends: usize,
    pub workloads: usize,
    /// How often it has read everything back from the kernel since it started.
    pub full_checks: u64,
    pub problems: Vec<Problem>,
}
