//! `selvedge server`.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use selvedge_model::{Family, Subnet};
use selvedge_protocol::ServerAddress;
use selvedge_server::{NetworkOptions, Options, Server};

use crate::{
    output,
    process::{self, LogArgs, MetricsArgs},
    store::StoreArgs,
    token::{self, Lifetime},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
    /// Address to listen on [default: port 7470 on all addresses]
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// Address of this server in the join command and the credentials [default: the host's main address]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<ServerAddress>,
    /// Omit the token from the printed join command; implied when the output goes to systemd's journal
    #[arg(long)]
    hide_token: bool,
    /// Lifetime of a new cluster's first join token, or "never" for no expiry [default: 24h]
    #[arg(long, value_name = "TIME|never")]
    token_lifetime: Option<Lifetime>,
    #[command(flatten)]
    metrics: MetricsArgs,
    #[command(flatten)]
    log: LogArgs,

    /// IP families of workloads and services [default: those of the ranges, or ipv4]
    #[arg(long, value_enum, value_name = "FAMILY", help_heading = BOOTSTRAP, ignore_case = true)]
    ip_family: Option<Families>,
    /// Range from which each node gets a /24 or a /64; one per family [default: 10.32.0.0/12, a random ULA /48]
    #[arg(long, value_delimiter = ',', value_name = "RANGE", help_heading = BOOTSTRAP)]
    workload_range: Vec<Subnet>,
    /// Range of service addresses; one per family [default: 10.48.0.0/16, a random ULA /108]
    #[arg(long, value_delimiter = ',', value_name = "RANGE", help_heading = BOOTSTRAP)]
    service_range: Vec<Subnet>,
    /// UDP port of the overlay [default: 4789]
    #[arg(long, value_name = "PORT", help_heading = BOOTSTRAP)]
    vxlan_port: Option<u16>,
    /// VXLAN network identifier of the overlay [default: 747]
    #[arg(long, help_heading = BOOTSTRAP)]
    vni: Option<u32>,
}

const BOOTSTRAP: &str = "Fixed at the first start";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum Families {
    Ipv4,
    Ipv6,
    Dual,
}

impl Families {
    pub fn list(self) -> Vec<Family> {
        match self {
            Self::Ipv4 => vec![Family::V4],
            Self::Ipv6 => vec![Family::V6],
            Self::Dual => vec![Family::V4, Family::V6],
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    args.log.start();
    // Each connected node uses a file descriptor, and the usual soft limit is 1,024.
    selvedge_listener::descriptors::raise_limit();
    let network = NetworkOptions {
        families: args.ip_family.map(Families::list),
        workload_ranges: args.workload_range,
        service_ranges: args.service_range,
        vxlan_port: args.vxlan_port,
        vni: args.vni,
    };
    let options = Options {
        state_dir: args.store.state_dir.clone(),
        store: args.store.location()?,
        listen: args.listen,
        network,
        token_lifetime: args.token_lifetime.unwrap_or_default().0,
    };
    tokio::runtime::Runtime::new()?.block_on(async {
        let stop = process::stop_signal()?;
        let server = Server::open(&options)?;
        args.metrics.start(server.metrics())?;
        let bound = server.address()?;
        let advertised = args.advertise.unwrap_or_else(|| reachable(bound).into());
        // On the server's own machine, loopback still works when the advertised address is a load balancer's.
        let own =
            SocketAddr::new(if bound.ip().is_unspecified() { LOOPBACK } else { bound.ip() }, bound.port())
                .into();
        let mut addresses = vec![advertised.clone(), own];
        addresses.dedup();
        let token = server.write_credentials(addresses)?;

        tracing::info!(
            "selvedge {} listening on {bound}, with {}",
            env!("CARGO_PKG_VERSION"),
            server.network()
        );
        tracing::info!("{}", token::expiry(&token));
        let shown = if token.has_expired {
            "TOKEN    # the token has expired; `selvedge token` prints a new one"
        } else if args.hide_token || prints_to_journal() {
            "TOKEN    # `selvedge token` prints it"
        } else {
            &token.token
        };
        let command = format!("selvedge agent --server {advertised} --token {shown}");
        // Standard output may be a file on a full disk.
        if let Err(error) = output::print(format!("To add a node, run this on it as root:\n\n    {command}"))
        {
            tracing::warn!("cannot print the join command: {error:#}");
        }
        selvedge_agent::systemd::notify_ready();
        tokio::select! {
            result = server.serve(reachable(bound)) => result,
            () = stop => Ok(()),
        }
    })
}

/// systemd sets `JOURNAL_STREAM` to the device and inode of the stream that goes to the journal.
fn prints_to_journal() -> bool {
    let own =
        rustix::fs::fstat(std::io::stdout()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}

const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

fn reachable(bound: SocketAddr) -> SocketAddr {
    if bound.ip().is_unspecified() {
        (selvedge_agent::underlay::main_address().unwrap_or(LOOPBACK), bound.port()).into()
    } else {
        bound
    }
}
