//! Checks a Swarm node. Collects the state of Docker and its sandboxes in the same text formats that users paste, and
//! pings other nodes across each overlay network.

mod engine;
mod sandbox;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::IpAddr,
    path::PathBuf,
};

use anyhow::Result;
use ipnet::IpNet;
use selvedge_model::{overlap, words::counted};
use selvedge_netlink::{namespace, ping, route::Routing};

use super::{Node, Options, host};
use crate::{
    Report, Rule, Text,
    report::{advice, quoted},
};

#[derive(Default)]
pub struct Snapshot {
    pub is_member: bool,
    pub address: Option<IpAddr>,
    pub texts: Vec<Text>,
    networks: Vec<Network>,
    lacks_ipvs: bool,
    /// The load balancers that have backends, and do not forward IPv4.
    not_forwarding: Vec<PathBuf>,
    notes: Vec<String>,
    skipped: Vec<String>,
}

/// An overlay that the node has an endpoint on.
struct Network {
    name: String,
    is_encrypted: bool,
    subnets: Vec<IpNet>,
    /// The namespace of Docker's load balancer for this network.
    sandbox: PathBuf,
    /// A few overlay addresses of each other node, keyed by that node's host address. If there is no other node,
    /// of this one.
    hosts: BTreeMap<String, Vec<IpAddr>>,
}

impl Snapshot {
    pub fn take(options: &Options) -> Self {
        let mut snapshot = Self::default();
        // A socket that refuses connections is stale: Docker is not running.
        if std::os::unix::net::UnixStream::connect(&options.docker_socket).is_ok()
            && let Err(error) = engine::read(options, &mut snapshot)
        {
            snapshot.skipped.push(format!("Docker could not be queried: {error:#}"));
        }
        for (kind, command, listing) in sandbox::host_listings() {
            if let Some(listing) = listing {
                snapshot.add(format!("host.{kind}.txt"), command, &listing);
            }
        }
        let files = fs::read_dir(options.docker_exec_root.join("netns")).into_iter().flatten().flatten();
        let mut files = Vec::from_iter(files.filter(|_| snapshot.is_member).map(|entry| entry.path()));
        files.sort();
        for path in files {
            // The namespace may have been removed since it was listed.
            if let Err(error) = sandbox::read(&path, &mut snapshot)
                && path.exists()
            {
                snapshot.skipped.push(format!("{} could not be read: {error:#}", path.display()));
            }
        }
        snapshot
    }

    /// Adds a listing under a shell prompt, which tells the parser its node and namespace, and that it is complete.
    fn add(&mut self, file: String, command: &str, output: &str) {
        let file = file
            .replace(|character: char| !character.is_ascii_alphanumeric() && !"-_.".contains(character), "_");
        self.texts.push(Text::new(
            file,
            "",
            format!("root@{}# {command}\n{output}", rustix::system::uname().nodename().to_string_lossy())
                .as_bytes(),
        ));
    }

    pub fn check(&self, node: &Node<'_>, report: &mut Report) {
        for note in &self.notes {
            report.note(note);
        }
        report.skipped.extend(self.skipped.iter().cloned());
        let is_served = node
            .agent
            .as_ref()
            .and_then(|agent| agent.swarm.as_ref())
            .is_some_and(|swarm| swarm.lease_seconds > 0);
        for sandbox in self.not_forwarding.iter().map(|path| path.display().to_string()) {
            report.add_finding(
                Rule::Forwarding,
                format!("Swarm's load balancer in {sandbox} does not forward IPv4"),
                [("/proc/sys/net/ipv4/ip_forward".into(), "0".into())],
                "through Swarm's own mesh, calls to its services time out",
                [
                    advice("a load balancer inherits this sysctl from the initial network namespace, so the fault recurs where dockerd runs in a container"),
                    format!("nsenter --net={} sysctl -w net.ipv4.ip_forward=1", quoted(&sandbox)),
                ],
            );
        }
        if is_served && !report.findings.is_empty() {
            report.note("Selvedge handles this node's new connections, so a fault in Swarm's routing mesh only matters after a fallback to it");
        }
        if self.lacks_ipvs && is_served {
            report.note("the kernel has no IPVS, so there is no fallback to Swarm's routing mesh");
        } else if self.lacks_ipvs {
            let evidence = [("/proc/net/ip_vs".into(), "there is no such file".into())];
            report.add_finding(
                Rule::KernelFeatures,
                "the kernel has no IPVS".into(),
                evidence,
                "Swarm's own mesh serves no published port and no virtual address",
                ["modprobe -a ip_vs ip_vs_rr xt_ipvs"],
            );
        }
        let own = host::networks().unwrap_or_default();
        for network in &self.networks {
            for (subnet, own) in network.subnets.iter().flat_map(|subnet| {
                own.iter().filter(|own| overlap(&own.0, subnet)).map(move |own| (subnet, own))
            }) {
                let summary =
                    format!("network {}, {subnet}, overlaps {} on {}", network.name, own.0, own.1.name);
                report.add_finding(
                    Rule::Ranges,
                    summary,
                    [host::address_of(own)],
                    "its tasks cannot reach that network, or answer it",
                    ["# recreate the network with another --subnet"],
                );
            }
            if let Err(error) = ping_across(network, report) {
                report
                    .skipped
                    .push(format!("network {} could not be pinged across: {error:#}", network.name));
            }
        }
    }
}

/// Pings each other node from this node's load balancer namespace.
fn ping_across(network: &Network, report: &mut Report) -> Result<()> {
    let ping = || {
        let mut routing = Routing::open()?;
        // Uses the link of the route, not the link of the sandbox's own address, because virtual addresses may be on
        // loopback.
        let link = network
            .hosts
            .values()
            .flatten()
            .next()
            .and_then(|&to| routing.route_to(to).ok()?.next_hop.link());
        let mtu = link.map_or(Ok(0), |index| routing.link_at(index).map(|link| link.mtu))?;
        let targets = Vec::from_iter(network.hosts.values().flatten().map(|&address| (address, mtu)));
        let mut echoes = ping::ping_all(&targets)?.into_iter();
        let best = network.hosts.iter().filter_map(|(host, addresses)| {
            let tried = addresses.iter().zip(echoes.by_ref());
            tried
                .max_by_key(|(_, echo)| (echo.full_size, echo.round_trip.is_some()))
                .map(|(address, echo)| ((address, host), echo))
        });
        anyhow::Ok((mtu, Vec::from_iter(best)))
    };
    let (mtu, paths) = namespace::within(File::open(&network.sandbox)?, ping)??;
    for _ in &paths {
        report.count(Rule::SwarmOverlays);
    }
    for is_silent in [true, false] {
        let bad = Vec::from_iter(
            paths
                .iter()
                .filter(|(_, echo)| !echo.full_size && echo.round_trip.is_none() == is_silent)
                .map(|&(target, _)| target),
        );
        let evidence = bad.iter().take(12).map(|(address, host)| {
            (network.sandbox.display().to_string(), format!("ping {address}, on {host}"))
        });
        let name = &network.name;
        let nodes = if let [(_, host)] = bad[..] { host.to_owned() } else { counted(bad.len(), "node") };
        if is_silent && !bad.is_empty() {
            let packets =
                if network.is_encrypted { "ESP (IP protocol 50) and UDP port 4789" } else { "UDP port 4789" };
            let fix = [advice(format!(
                "let {packets} through between the nodes; if that passes, compare the output of `selvedge doctor --save` from each"
            ))];
            report.add_finding(
                Rule::SwarmOverlays,
                format!("network {name} does not reach {nodes} from this node"),
                evidence,
                "through Swarm's own mesh, calls to the tasks there time out",
                fix,
            );
        } else if !bad.is_empty() {
            let fix = [format!(
                "# recreate network {} with a lower --opt com.docker.network.driver.mtu",
                quoted(name)
            )];
            report.add_finding(
                Rule::Mtu,
                format!("network {name} loses packets of {mtu} bytes to {nodes}"),
                evidence,
                "small requests work, and large ones hang",
                fix,
            );
        }
    }
    Ok(())
}
