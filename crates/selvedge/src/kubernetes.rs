//! The flags of `selvedge agent --kubernetes`, and `selvedge ready`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use selvedge_kubernetes::{Access, Config, HEALTH_PORT, NodePortAddresses, PolicyMode};
use selvedge_model::{Subnet, Vxlan};

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubernetesArgs {
    /// Watch a Kubernetes API server instead of a Selvedge server
    #[arg(long)]
    kubernetes: bool,
    #[command(flatten)]
    access: AccessArgs,
    /// Replace only kube-proxy, and keep the existing pod network
    #[arg(long)]
    services_only: bool,
    /// "enforce", or "log-only" to log and count what network policies deny, and let it through [default: enforce]
    #[arg(long, value_name = "MODE")]
    network_policy: Option<PolicyMode>,
    /// Addresses that accept node ports: "all", "primary" for the Node's own addresses, or CIDR ranges [default: all]
    #[arg(long, value_name = "WHERE")]
    nodeport_addresses: Option<NodePortAddresses>,
    /// CIDR ranges of pod addresses [default: the Nodes' podCIDRs]
    #[arg(long, value_delimiter = ',', value_name = "RANGE", value_parser = |text: &str| text.trim().parse::<Subnet>())]
    workload_range: Vec<Subnet>,
    /// UDP port of the overlay; must be the same on all nodes [default: 4789]
    #[arg(long, value_name = "PORT")]
    vxlan_port: Option<u16>,
    /// VXLAN network identifier of the overlay; must be the same on all nodes [default: 747]
    #[arg(long)]
    vni: Option<u32>,
    /// Port for /healthz and /livez; 0 disables them [default: 10256]
    #[arg(long, value_name = "PORT")]
    health_port: Option<u16>,
    /// Serve /metrics at port 7476 of this address, unless --metrics-address is given
    #[arg(long, value_name = "ADDRESS")]
    pub metrics_host: Option<std::net::IpAddr>,
    /// Create this file when the agent is serving the node, or is ready to take over from the previous agent
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct AccessArgs {
    /// Path of a kubeconfig file [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// URL of the API server [default: from --kubeconfig, or from the kubelet's kubeconfig]
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,
}

impl From<AccessArgs> for Access {
    fn from(args: AccessArgs) -> Self {
        Self { kubeconfig: args.kubeconfig, server: args.api_server.filter(|url| !url.is_empty()) }
    }
}

impl KubernetesArgs {
    /// Returns None without `--kubernetes`.
    pub fn parse(self, cni_conf_dir: &Path, cni_bin_dir: &Path) -> Result<Option<Config>> {
        if !self.kubernetes {
            // `selvedge server` also has the last three flags, and may share its environment with the agent. They are
            // therefore rejected only on the command line.
            let given = [
                ("kubeconfig", self.access.kubeconfig.is_some()),
                ("api-server", self.access.api_server.is_some()),
                ("services-only", self.services_only),
                ("network-policy", self.network_policy.is_some()),
                ("nodeport-addresses", self.nodeport_addresses.is_some()),
                ("health-port", self.health_port.is_some()),
                ("metrics-host", self.metrics_host.is_some()),
                ("ready-file", self.ready_file.is_some()),
                ("workload-range", !self.workload_range.is_empty() && is_on_command_line("--workload-range")),
                ("vxlan-port", self.vxlan_port.is_some() && is_on_command_line("--vxlan-port")),
                ("vni", self.vni.is_some() && is_on_command_line("--vni")),
            ];
            match given.into_iter().find(|&(_, is_given)| is_given) {
                Some((flag, _)) => bail!("--{flag} requires --kubernetes"),
                None => return Ok(None),
            }
        }
        let default = Vxlan::default();
        let vxlan =
            Vxlan { port: self.vxlan_port.unwrap_or(default.port), vni: self.vni.unwrap_or(default.vni) };
        vxlan.check()?;
        let workloads = IpNet::aggregate(&self.workload_range.iter().map(|range| range.net()).collect());
        Ok(Some(Config {
            access: self.access.into(),
            services_only: self.services_only,
            policy: self.network_policy.unwrap_or_default(),
            vxlan,
            workloads: workloads.into_iter().map(Subnet::from).collect(),
            node_ports: self.nodeport_addresses.unwrap_or(NodePortAddresses::All),
            health_port: self.health_port.unwrap_or(HEALTH_PORT),
            ready_file: self.ready_file,
            cni_conf_dir: cni_conf_dir.into(),
            cni_bin_dir: cni_bin_dir.into(),
        }))
    }
}

fn is_on_command_line(flag: &str) -> bool {
    std::env::args_os().any(|word| word.to_string_lossy().split('=').next() == Some(flag))
}

#[derive(clap::Args)]
pub struct ReadyArgs {
    /// The file that was given to the agent as --ready-file
    #[arg(long, value_name = "FILE")]
    ready_file: PathBuf,
}

/// Two pods share the node's ports during a rollout, so only a file can tell which of them is ready.
pub fn ready(args: &ReadyArgs) -> Result<()> {
    ensure!(args.ready_file.exists(), "not ready; see the pod's log");
    Ok(())
}
