//! `selvedge agent`.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use selvedge_agent::{Directories, Membership, Mode, Options, Runtimes};
use selvedge_listener::{bind::Sharing, descriptors};
use selvedge_model::NodeName;
use selvedge_protocol::ServerAddress;
use selvedge_workloads::socket;

use crate::{
    kubernetes::KubernetesArgs,
    process::{self, LogArgs, MetricsArgs},
    swarm::SwarmArgs,
};

#[derive(clap::Args)]
pub struct Args {
    /// The servers, of which it uses the first that serves it [default: as at the last start]
    #[arg(long, value_delimiter = ',', num_args = 1.., value_name = "HOST[:PORT]")]
    server: Vec<ServerAddress>,
    /// The token that the server printed; needed only to join
    #[arg(long)]
    token: Option<String>,
    /// This node's name [default: the one that it joined with, or the host's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Where other nodes reach this one [default: the address from which it reaches the server, or its InternalIP]
    #[arg(long)]
    address: Option<IpAddr>,
    /// How packets get to other nodes
    #[arg(long, value_enum, default_value = "vxlan", ignore_case = true)]
    routing: Routing,
    /// Let conntrack see the overlay's outer packets, for a firewall that accepts only tracked ones
    #[arg(long)]
    track_overlay: bool,
    /// How often to read everything back from the kernel and mend it, or "off"
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = period)]
    check_period: Duration,
    /// How many probes a second find out whether other nodes are alive; 0 for none
    #[arg(long, default_value_t = 20, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(..=1000))]
    probe_rate: u16,
    #[command(flatten)]
    metrics: MetricsArgs,
    #[command(flatten)]
    directories: DirectoryArgs,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    runtimes: RuntimeArgs,
    #[command(flatten)]
    kubernetes: KubernetesArgs,
    #[command(flatten)]
    swarm: SwarmArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum Routing {
    /// Always through the overlay
    Vxlan,
    /// Unencapsulated to nodes on the same link that have this setting too
    Direct,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Docker and Podman")]
struct RuntimeArgs {
    /// Where dockerd listens
    #[arg(long, default_value = "/var/run/docker.sock", value_name = "FILE")]
    docker_socket: PathBuf,
    /// Where Podman's API service listens
    #[arg(long, default_value = "/run/podman/podman.sock", value_name = "FILE")]
    podman_socket: PathBuf,
    /// Which resolvers get the questions that are not about the cluster
    #[arg(long, default_value = "/etc/resolv.conf", value_name = "FILE")]
    resolv_conf: PathBuf,
}

#[derive(clap::Args)]
pub struct DirectoryArgs {
    /// Where the node's credentials, its workloads and its last view of the cluster are kept
    #[arg(long, default_value = selvedge_files::STATE_DIR, value_name = "DIR")]
    state_dir: PathBuf,
    /// Where the agent's socket is
    #[arg(long, default_value = selvedge_files::RUN_DIR, value_name = "DIR")]
    run_dir: PathBuf,
    /// Where container runtimes look for CNI configurations
    #[arg(long, default_value = "/etc/cni/net.d", value_name = "DIR")]
    cni_conf_dir: PathBuf,
    /// Where container runtimes look for CNI plugins
    #[arg(long, default_value = "/opt/cni/bin", value_name = "DIR")]
    cni_bin_dir: PathBuf,
    /// Where dockerd looks for plugins
    #[arg(long, default_value = "/run/docker/plugins", value_name = "DIR")]
    docker_plugin_dir: PathBuf,
    /// Where Podman looks for netavark's plugins
    #[arg(long, default_value = "/usr/local/libexec/netavark", value_name = "DIR")]
    netavark_plugin_dir: PathBuf,
}

impl From<DirectoryArgs> for Directories {
    fn from(args: DirectoryArgs) -> Self {
        Self {
            state: args.state_dir,
            run: args.run_dir,
            cni_conf: args.cni_conf_dir,
            cni_bin: args.cni_bin_dir,
            docker_plugins: args.docker_plugin_dir,
            netavark_plugins: args.netavark_plugin_dir,
        }
    }
}

/// Zero stands for never.
fn period(text: &str) -> Result<Duration, humantime::DurationError> {
    if text.eq_ignore_ascii_case("off") { Ok(Duration::ZERO) } else { humantime::parse_duration(text) }
}

pub fn run(args: Args) -> Result<()> {
    process::share_one_heap();
    descriptors::raise_limit();
    args.log.start();
    // Parsed here, because clap would repeat a bad one in its message.
    let token = args.token.filter(|token| !token.is_empty()).map(|token| token.parse()).transpose()?;
    let RuntimeArgs { docker_socket, podman_socket, resolv_conf } = args.runtimes;
    let mode = match (args.kubernetes.parse()?, args.swarm.parse(docker_socket.clone())?) {
        (Some(_), Some(_)) => bail!("give --kubernetes or --swarm, not both"),
        (None, Some(swarm)) => {
            ensure!(args.server.is_empty() && token.is_none(), "--swarm takes no --server or --token");
            ensure!(args.routing == Routing::Vxlan, "--swarm always uses the overlay");
            Mode::Swarm(swarm)
        }
        (Some(kubernetes), None) => {
            ensure!(
                args.server.is_empty() && token.is_none(),
                "--kubernetes takes no --server or --token; see --api-server"
            );
            Mode::Kubernetes(kubernetes)
        }
        (None, None) => {
            let runtimes = Runtimes { docker_socket, podman_socket, resolv_conf };
            Mode::Standalone(Membership { servers: args.server, token, runtimes })
        }
    };
    let options = Options {
        mode,
        node_name: args.node_name.map(NodeName::new),
        address: args.address,
        direct_routing: args.routing == Routing::Direct,
        track_overlay: args.track_overlay,
        check_period: Some(args.check_period).filter(|period| !period.is_zero()),
        probe_rate: args.probe_rate,
        directories: args.directories.into(),
    };
    let run_dir = options.directories.run.clone();
    // On Kubernetes, the agent that is to replace another starts beside it, with the same flags.
    let sharing = match options.mode {
        Mode::Kubernetes(_) if socket::listener_at(&socket::path(&run_dir)).is_ok() => {
            Sharing::WithPredecessor
        }
        Mode::Kubernetes(_) => Sharing::WithSuccessor,
        Mode::Standalone(_) | Mode::Swarm(_) => Sharing::Exclusive,
    };
    process::block_on(async {
        args.metrics.start_with(sharing, move || Ok(selvedge_agent::metrics(&run_dir)?))?;
        selvedge_agent::run(options, process::stop_signal()?).await
    })
}
