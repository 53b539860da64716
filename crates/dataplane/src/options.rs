//! The settings of a data plane that do not come from the plan.

use std::path::PathBuf;

use selvedge_model::Subnet;

#[derive(Clone, Debug)]
pub struct Options {
    /// The prefix of the names of the workloads' links.
    pub workload_links: &'static str,
    /// Whether conntrack sees the overlay's outer packets.
    pub track_overlay: bool,
    pub fast_path: bool,
    pub records_flows: bool,
    /// The destinations outside the cluster that workloads reach with their own addresses.
    pub no_masquerade: Vec<Subnet>,
    /// Where the node's WireGuard key is kept.
    pub state_dir: PathBuf,
    /// Where the sysctls' original values are saved, for [`uninstall`](crate::uninstall).
    pub run_dir: PathBuf,
}
