//! The flags of an agent on Kubernetes.

use std::path::PathBuf;

use selvedge_model::{Subnet, Vxlan};

use crate::{
    client::Access,
    settings::{NodePortAddresses, PolicyMode},
};

pub struct Config {
    pub access: Access,
    pub services_only: bool,
    pub policy: PolicyMode,
    pub vxlan: Vxlan,
    /// The pod ranges, if the operator gave them. No two overlap.
    pub workloads: Vec<Subnet>,
    pub node_ports: NodePortAddresses,
    pub health_port: u16,
    /// Created once the agent serves the node, or could if its predecessor exited.
    pub ready_file: Option<PathBuf>,
    pub cni_conf_dir: PathBuf,
    pub cni_bin_dir: PathBuf,
}
