//! The flags of `selvedge agent --kubernetes`, and `selvedge ready`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use selvedge_agent::Kubernetes;
use selvedge_kubernetes::{Access, HEALTH_PORT, NodePortAddresses};
use selvedge_model::{Subnet, Vxlan, words::quoted};

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubernetesArgs {
    /// Follow a Kubernetes cluster, in place of a Selvedge server
    #[arg(long)]
    kubernetes: bool,
    #[command(flatten)]
    access: AccessArgs,
    /// Replace only kube-proxy, and leave pods to the network that they have
    #[arg(long)]
    services_only: bool,
    /// Where node ports are open: "all", "primary" for the Node's own addresses, or ranges [default: all]
    #[arg(long, value_name = "WHERE")]
    nodeport_addresses: Option<NodePortAddresses>,
    /// Where pods have their addresses [default: in the Nodes' podCIDRs]
    #[arg(long, value_delimiter = ',', value_name = "RANGE", value_parser = |text: &str| text.trim().parse::<Subnet>())]
    workload_range: Vec<Subnet>,
    /// The overlay's UDP port, the same on all nodes [default: 4789]
    #[arg(long, value_name = "PORT")]
    vxlan_port: Option<u16>,
    /// The overlay's VXLAN network identifier, the same on all nodes [default: 747]
    #[arg(long)]
    vni: Option<u32>,
    /// Where /healthz and /livez are served, or 0 for nowhere [default: 10256]
    #[arg(long, value_name = "PORT")]
    health_port: Option<u16>,
    /// Create this file once the agent serves the node, or could if the agent before it ended
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct AccessArgs {
    /// The credentials for the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The API server [default: as in --kubeconfig, or as in the kubelet's]
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,
}

impl From<AccessArgs> for Access {
    fn from(args: AccessArgs) -> Self {
        Self { kubeconfig: args.kubeconfig, server: args.api_server.filter(|url| !url.is_empty()) }
    }
}

impl KubernetesArgs {
    /// None without `--kubernetes`.
    pub fn parse(self) -> Result<Option<Kubernetes>> {
        if !self.kubernetes {
            // The flags that a server has too may be in an environment that the two share.
            let given = [
                ("kubeconfig", self.access.kubeconfig.is_some()),
                ("api-server", self.access.api_server.is_some()),
                ("services-only", self.services_only),
                ("nodeport-addresses", self.nodeport_addresses.is_some()),
                ("health-port", self.health_port.is_some()),
                ("ready-file", self.ready_file.is_some()),
                ("workload-range", !self.workload_range.is_empty() && is_typed("--workload-range")),
                ("vxlan-port", self.vxlan_port.is_some() && is_typed("--vxlan-port")),
                ("vni", self.vni.is_some() && is_typed("--vni")),
            ];
            match given.into_iter().find(|&(_, is_given)| is_given) {
                Some((flag, _)) => bail!("an agent takes --{flag} only with --kubernetes"),
                None => return Ok(None),
            }
        }
        if self.nodeport_addresses.is_none() {
            refuse_misspelt_variable()?;
        }
        let usual = Vxlan::default();
        let vxlan = Vxlan { port: self.vxlan_port.unwrap_or(usual.port), vni: self.vni.unwrap_or(usual.vni) };
        vxlan.check()?;
        let workloads = IpNet::aggregate(&self.workload_range.iter().map(|range| range.net()).collect());
        Ok(Some(Kubernetes {
            access: self.access.into(),
            services_only: self.services_only,
            vxlan,
            workloads: workloads.into_iter().map(Subnet::from).collect(),
            node_ports: self.nodeport_addresses.unwrap_or(NodePortAddresses::All),
            health_port: self.health_port.unwrap_or(HEALTH_PORT),
            ready_file: self.ready_file,
        }))
    }
}

/// Unknown variables are ignored, and without this one node ports are open at every address.
fn refuse_misspelt_variable() -> Result<()> {
    const VARIABLE: &str = "SELVEDGE_NODEPORT_ADDRESSES";
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if strsim::damerau_levenshtein(&name.to_uppercase(), VARIABLE) <= 3 {
            bail!("there is no variable {}; did you mean {VARIABLE}?", quoted(&name));
        }
    }
    Ok(())
}

fn is_typed(flag: &str) -> bool {
    std::env::args_os().any(|word| word.to_string_lossy().split('=').next() == Some(flag))
}

#[derive(clap::Args)]
pub struct ReadyArgs {
    /// The file that the agent was told to create
    #[arg(long, value_name = "FILE")]
    ready_file: PathBuf,
}

/// Two pods share the node's ports during a rollout, so only a file can tell which of them is ready.
pub fn ready(args: &ReadyArgs) -> Result<()> {
    ensure!(args.ready_file.exists(), "not ready yet; the pod's log says why");
    Ok(())
}
