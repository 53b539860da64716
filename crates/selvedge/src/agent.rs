//! `selvedge agent`.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::{ArgAction, builder::BoolishValueParser};
use selvedge_agent::Options;
use selvedge_api::Setting;
use selvedge_listener::{bind::Sharing, descriptors};
use selvedge_model::{NodeName, Subnet};
use selvedge_protocol::ServerAddress;
use selvedge_standalone::PluginDirs;
use selvedge_workloads::socket;

use crate::{
    kubernetes::KubernetesArgs,
    process::{self, LogArgs, MetricsArgs},
    swarm::SwarmArgs,
};

#[derive(clap::Args)]
pub struct Args {
    /// Server addresses, tried in order [default: those of the previous start]
    #[arg(long, value_delimiter = ',', num_args = 1.., value_name = "HOST[:PORT]")]
    server: Vec<ServerAddress>,
    /// Join token, as printed by the server; needed only for the first start
    #[arg(long)]
    token: Option<String>,
    /// Node name [default: the name that the node joined with, or the hostname]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Address at which other nodes reach this node, which behind 1:1 NAT is the public one [default: the source address of its connection to the server, or
    /// its InternalIP]
    #[arg(long)]
    address: Option<IpAddr>,
    /// Largest packet that the network between the nodes carries; workloads get 50 bytes less, or 70 over IPv6 [default: the MTU of the node's link]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u32).range(650..=65_535))]
    mtu: Option<u32>,
    /// CIDR ranges outside the cluster that workloads reach with their own addresses
    #[arg(long, value_delimiter = ',', value_name = "RANGE", value_parser = |text: &str| text.trim().parse::<Subnet>())]
    no_masquerade: Vec<Subnet>,
    /// How packets are sent to other nodes
    #[arg(long, value_enum, default_value = "vxlan", ignore_case = true)]
    routing: Routing,
    /// Encryption of the overlay between this node and the others
    #[arg(long, value_enum, default_value = "off", ignore_case = true)]
    encryption: Encryption,
    /// Track the overlay's outer packets in conntrack, for firewalls that accept only tracked packets
    #[arg(long)]
    track_overlay: bool,
    /// Whether eBPF forwards the packets of established connections, where the kernel allows it
    #[arg(long, default_value = "on", value_name = "on|off", action = ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    fast_path: bool,
    /// Whether new connections are recorded for `selvedge flows`
    #[arg(long, default_value = "on", value_name = "on|off", action = ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    flows: bool,
    /// Interval between full checks and repairs of the kernel's state, or "off"
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = parse_interval)]
    check_period: Duration,
    /// Liveness probes per second to other nodes; 0 disables them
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
    /// Always use the VXLAN overlay
    Vxlan,
    /// Route without encapsulation to nodes on the same link that also have this setting
    Direct,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Encryption {
    /// Encrypt only towards the nodes that require it
    Off,
    /// Use the kernel's WireGuard, and send nothing in the clear
    Wireguard,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Docker and Podman")]
struct RuntimeArgs {
    /// Path of dockerd's socket
    #[arg(long, default_value = "/var/run/docker.sock", value_name = "FILE")]
    docker_socket: PathBuf,
    /// Path of Podman's API socket
    #[arg(long, default_value = "/run/podman/podman.sock", value_name = "FILE")]
    podman_socket: PathBuf,
    /// File that lists the upstream resolvers for names outside the cluster
    #[arg(long, default_value = "/etc/resolv.conf", value_name = "FILE")]
    resolv_conf: PathBuf,
}

#[derive(clap::Args)]
pub struct DirectoryArgs {
    /// Directory for the node's credentials, its workloads and its cache of the cluster
    #[arg(long, default_value = selvedge_files::STATE_DIR, value_name = "DIR")]
    pub state_dir: PathBuf,
    /// Directory of the agent's socket
    #[arg(long, default_value = selvedge_files::RUN_DIR, value_name = "DIR")]
    pub run_dir: PathBuf,
    /// Directory for the CNI configuration
    #[arg(long, default_value = "/etc/cni/net.d", value_name = "DIR")]
    cni_conf_dir: PathBuf,
    /// Directory for the CNI plugin
    #[arg(long, default_value = "/opt/cni/bin", value_name = "DIR")]
    cni_bin_dir: PathBuf,
    /// Directory for the Docker plugin's socket
    #[arg(long, default_value = "/run/docker/plugins", value_name = "DIR")]
    docker_plugin_dir: PathBuf,
    /// Directory for the netavark plugin, which Podman uses
    #[arg(long, default_value = "/usr/local/libexec/netavark", value_name = "DIR")]
    netavark_plugin_dir: PathBuf,
}

impl DirectoryArgs {
    pub fn plugin_dirs(&self) -> PluginDirs {
        PluginDirs {
            cni_conf: self.cni_conf_dir.clone(),
            cni_bin: self.cni_bin_dir.clone(),
            docker: self.docker_plugin_dir.clone(),
            netavark: self.netavark_plugin_dir.clone(),
        }
    }
}

enum Mode {
    Standalone(selvedge_standalone::Config),
    Kubernetes(selvedge_kubernetes::Config),
    Swarm(selvedge_swarm::Config),
}

/// Parses a duration. "off" gives zero, which disables the check.
fn parse_interval(text: &str) -> Result<Duration, humantime::DurationError> {
    if text.eq_ignore_ascii_case("off") { Ok(Duration::ZERO) } else { humantime::parse_duration(text) }
}

pub fn run(args: Args, settings: BTreeMap<String, Setting>) -> Result<()> {
    process::share_one_heap();
    descriptors::raise_limit();
    args.log.start();
    // The token is parsed here because clap would print an invalid token in its error message.
    let token = args.token.filter(|token| !token.is_empty()).map(|token| token.parse()).transpose()?;
    let RuntimeArgs { docker_socket, podman_socket, resolv_conf } = args.runtimes;
    let plugin_dirs = args.directories.plugin_dirs();
    let metrics_host = args.kubernetes.metrics_host;
    let mode = match (
        args.kubernetes.parse(&plugin_dirs.cni_conf, &plugin_dirs.cni_bin)?,
        args.swarm.parse(docker_socket.clone())?,
    ) {
        (Some(_), Some(_)) => bail!("--kubernetes and --swarm cannot be used together"),
        (None, Some(swarm)) => {
            ensure!(
                args.server.is_empty() && token.is_none(),
                "--server and --token cannot be used with --swarm"
            );
            ensure!(args.routing == Routing::Vxlan, "--routing direct cannot be used with --swarm");
            ensure!(
                args.no_masquerade.is_empty(),
                "--no-masquerade cannot be used with --swarm, where Docker masquerades"
            );
            Mode::Swarm(swarm)
        }
        (Some(kubernetes), None) => {
            ensure!(
                args.server.is_empty() && token.is_none(),
                "--server and --token cannot be used with --kubernetes; see --api-server"
            );
            ensure!(
                !kubernetes.services_only || args.encryption == Encryption::Off,
                "--encryption cannot be used with --services-only, where another network carries the traffic"
            );
            Mode::Kubernetes(kubernetes)
        }
        (None, None) => Mode::Standalone(selvedge_standalone::Config {
            servers: args.server,
            token,
            docker_socket,
            podman_socket,
            resolv_conf,
            plugin_dirs,
        }),
    };
    let options = Options {
        node_name: args.node_name.map(NodeName::new),
        address: args.address,
        mtu: args.mtu,
        no_masquerade: args.no_masquerade,
        direct_routing: args.routing == Routing::Direct,
        track_overlay: args.track_overlay,
        fast_path: args.fast_path,
        records_flows: args.flows,
        encrypts: args.encryption == Encryption::Wireguard,
        check_interval: Some(args.check_period).filter(|interval| !interval.is_zero()),
        probe_rate: args.probe_rate,
        state_dir: args.directories.state_dir,
        run_dir: args.directories.run_dir,
        settings,
    };
    let run_dir = options.run_dir.clone();
    // During a DaemonSet rollout the new agent starts beside the old one with the same flags, so both bind the same
    // ports.
    let sharing = match mode {
        Mode::Kubernetes(_) if socket::listener_at(&socket::path(&run_dir)).is_ok() => {
            Sharing::WithPredecessor
        }
        Mode::Kubernetes(_) => Sharing::WithSuccessor,
        Mode::Standalone(_) | Mode::Swarm(_) => Sharing::Exclusive,
    };
    process::block_on(async {
        args.metrics
            .start_with(metrics_host, sharing, move || Ok(selvedge_api::client::metrics(&run_dir)?))?;
        let stop = process::stop_signal()?;
        match &mode {
            Mode::Standalone(config) => selvedge_standalone::run(&options, config, stop).await,
            Mode::Kubernetes(config) => selvedge_kubernetes::run(&options, config, stop).await,
            Mode::Swarm(config) => selvedge_swarm::run(&options, config, stop).await,
        }
    })
}
