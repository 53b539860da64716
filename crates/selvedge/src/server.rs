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
    /// Where to listen [default: port 7470 of every address]
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// How others reach this server, for the join command and the credentials [default: its main address]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<ServerAddress>,
    /// Leave the token out of the join command that it prints, as it does by itself under systemd's journal
    #[arg(long)]
    hide_token: bool,
    /// How long a new cluster's first token lets machines join, or never to have it not expire [default: 24h]
    #[arg(long, value_name = "TIME|never")]
    token_lifetime: Option<Lifetime>,
    #[command(flatten)]
    metrics: MetricsArgs,
    #[command(flatten)]
    log: LogArgs,

    /// What workloads and services have addresses of [default: those of the ranges, or ipv4]
    #[arg(long, value_enum, value_name = "FAMILY", help_heading = FOUNDING, ignore_case = true)]
    ip_family: Option<Families>,
    /// What nodes get a /24 or a /64 of; one for each family [default: 10.32.0.0/12, a random ULA /48]
    #[arg(long, value_delimiter = ',', value_name = "RANGE", help_heading = FOUNDING)]
    workload_range: Vec<Subnet>,
    /// What services get their addresses from; one for each family [default: 10.48.0.0/16, a random ULA /108]
    #[arg(long, value_delimiter = ',', value_name = "RANGE", help_heading = FOUNDING)]
    service_range: Vec<Subnet>,
    /// The overlay's UDP port [default: 4789]
    #[arg(long, value_name = "PORT", help_heading = FOUNDING)]
    vxlan_port: Option<u16>,
    /// The overlay's VXLAN network identifier [default: 747]
    #[arg(long, help_heading = FOUNDING)]
    vni: Option<u32>,
}

const FOUNDING: &str = "Fixed at the first start";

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
    // Each node takes a descriptor, and the usual limit is 1,024.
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
        let (stop, server) = (process::stop_signal()?, Server::open(&options)?);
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
            "selvedge {} listens on {bound}, with {}",
            env!("CARGO_PKG_VERSION"),
            server.network()
        );
        tracing::info!("{}", token::expiry(&token));
        let shown = if token.has_expired {
            "TOKEN    # the last one has expired; `selvedge token` prints a fresh one"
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
        tokio::select! {
            result = server.serve(reachable(bound)) => result,
            () = stop => Ok(()),
        }
    })
}

/// systemd names the stream that it logs by its device and inode.
fn prints_to_journal() -> bool {
    let own =
        rustix::fs::fstat(std::io::stdout()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}

const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

fn reachable(bound: SocketAddr) -> SocketAddr {
    if bound.ip().is_unspecified() {
        (selvedge_agent::main_address().unwrap_or(LOOPBACK), bound.port()).into()
    } else {
        bound
    }
}
