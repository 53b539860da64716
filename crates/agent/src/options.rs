//! The settings that an agent has with every source.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use selvedge_api::Setting;
use selvedge_model::{NodeName, Subnet, check_name};

use crate::underlay::Preferences;

#[derive(Clone)]
pub struct Options {
    /// None leaves the choice to the source, which by default takes the host's name.
    pub node_name: Option<NodeName>,
    /// The node's underlay address. None leaves the choice to the source.
    pub address: Option<IpAddr>,
    /// The most that the underlay carries, if that is less than the node's link does.
    pub mtu: Option<u32>,
    /// The destinations outside the cluster that workloads reach with their own addresses.
    pub no_masquerade: Vec<Subnet>,
    /// Whether to skip encapsulation to peers on the same link that have this option too.
    pub direct_routing: bool,
    /// Whether conntrack sees the overlay's outer packets.
    pub track_overlay: bool,
    pub fast_path: bool,
    pub records_flows: bool,
    /// Whether all traffic with other nodes is encrypted.
    pub encrypts: bool,
    /// How often everything is read back from the kernel. None for never.
    pub check_interval: Option<Duration>,
    /// Probes per second to other nodes. 0 turns failure detection off.
    pub probe_rate: u16,
    pub state_dir: PathBuf,
    pub run_dir: PathBuf,
    /// All flags as the operator gave them, for `status`.
    pub settings: BTreeMap<String, Setting>,
}

impl Options {
    pub fn for_underlay(&self) -> Preferences {
        Preferences { address: self.address, mtu: self.mtu, direct_routing: self.direct_routing }
    }

    pub fn for_dataplane(&self) -> selvedge_dataplane::Options {
        selvedge_dataplane::Options {
            workload_links: selvedge_workloads::LINK_PREFIX,
            track_overlay: self.track_overlay,
            fast_path: self.fast_path,
            records_flows: self.records_flows,
            no_masquerade: self.no_masquerade.clone(),
            state_dir: self.state_dir.clone(),
            run_dir: self.run_dir.clone(),
        }
    }
}

/// The default name of a node.
pub fn host_name() -> Result<NodeName> {
    let name = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    check_name("node", &name).context("the host's name cannot name a node; give --node-name")?;
    Ok(NodeName::new(name))
}
