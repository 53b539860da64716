//! A Swarm's node: gathers what Docker and its sandboxes say, in the forms that people paste, and pings across its overlays.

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
use crate::{Report, Rule, Text, report::quoted};

#[derive(Default)]
pub struct Reading {
    pub is_member: bool,
    pub texts: Vec<Text>,
    networks: Vec<Network>,
    lacks_ipvs: bool,
    notes: Vec<String>,
    skipped: Vec<String>,
}

/// An overlay that the node has an endpoint on.
struct Network {
    name: String,
    subnets: Vec<IpNet>,
    /// Where Docker balances it.
    sandbox: PathBuf,
    /// Some addresses on it of each other node, by that node's own.
    hosts: BTreeMap<String, Vec<IpAddr>>,
}

impl Reading {
    pub fn take(options: &Options) -> Self {
        let mut reading = Self::default();
        // A socket that nobody listens on was left behind.
        if std::os::unix::net::UnixStream::connect(&options.docker_socket).is_ok()
            && let Err(why) = engine::read(options, &mut reading)
        {
            reading.skipped.push(format!("Docker could not be asked: {why:#}"));
        }
        for (kind, command, listing) in sandbox::of_host() {
            listing
                .into_iter()
                .for_each(|listing| reading.add(format!("host.{kind}.txt"), command, &listing));
        }
        let files = fs::read_dir(options.docker_exec_root.join("netns")).into_iter().flatten().flatten();
        let mut files = Vec::from_iter(files.filter(|_| reading.is_member).map(|it| it.path()));
        files.sort();
        for path in files {
            // It may have gone since.
            if let Err(why) = sandbox::read(&path, &mut reading)
                && path.exists()
            {
                reading.skipped.push(format!("{} could not be read: {why:#}", path.display()));
            }
        }
        reading
    }

    /// The prompt says which node and namespace it is of, and that it is whole.
    fn add(&mut self, file: String, command: &str, output: &str) {
        let file = file.replace(|it: char| !it.is_ascii_alphanumeric() && !"-_.".contains(it), "_");
        self.texts.push(Text::new(
            file,
            "",
            format!("root@{}# {command}\n{output}", rustix::system::uname().nodename().to_string_lossy())
                .as_bytes(),
        ));
    }

    pub fn check(&self, node: &Node<'_>, report: &mut Report) {
        self.notes.iter().for_each(|note| report.note(note));
        report.skipped.extend(self.skipped.iter().cloned());
        let is_served =
            node.agent.as_ref().and_then(|it| it.swarm.as_ref()).is_some_and(|it| it.lease_seconds > 0);
        if is_served && !report.findings.is_empty() {
            report.note("Selvedge has this node's new connections, so a fault of Swarm's own mesh does harm only once it hands them back");
        }
        if self.lacks_ipvs && is_served {
            report.note("the kernel has no IPVS, so Swarm's own mesh cannot stand in for Selvedge");
        } else if self.lacks_ipvs {
            let evidence = [("/proc/net/ip_vs".into(), "there is no such file".into())];
            report.find(
                Rule::KernelFeatures,
                "the kernel has no IPVS".into(),
                evidence,
                "Swarm's own mesh serves no published port and no virtual address",
                ["modprobe -a ip_vs ip_vs_rr xt_ipvs"],
            );
        }
        let own = host::networks().unwrap_or_default();
        for network in &self.networks {
            for (subnet, own) in network
                .subnets
                .iter()
                .flat_map(|it| own.iter().filter(|own| overlap(&own.0, it)).map(move |own| (it, own)))
            {
                let summary =
                    format!("network {}, {subnet}, overlaps {} on {}", network.name, own.0, own.1.name);
                report.find(
                    Rule::Ranges,
                    summary,
                    [host::address_of(own)],
                    "its tasks cannot reach that network, or answer it",
                    ["# make the network again with another --subnet"],
                );
            }
            if let Err(why) = ping_across(network, report) {
                report.skipped.push(format!("network {} could not be pinged across: {why:#}", network.name));
            }
        }
    }
}

/// From this node's balancer to each other node.
fn ping_across(network: &Network, report: &mut Report) -> Result<()> {
    let ping = || {
        let mut routing = Routing::open()?;
        // Not the link of the sandbox's own address there: virtual ones may be on loopback.
        let link = network
            .hosts
            .values()
            .flatten()
            .next()
            .and_then(|&to| routing.route_to(to).ok()?.next_hop.link());
        let mtu = link.map_or(Ok(0), |index| routing.link_at(index).map(|it| it.mtu))?;
        let targets = Vec::from_iter(network.hosts.values().flatten().map(|&address| (address, mtu)));
        let mut echoes = ping::ping_all(&targets)?.into_iter();
        let best = network.hosts.iter().filter_map(|(host, addresses)| {
            let tried = addresses.iter().zip(echoes.by_ref());
            tried
                .max_by_key(|(_, it)| (it.full_size, it.round_trip.is_some()))
                .map(|(address, it)| ((address, host), it))
        });
        anyhow::Ok((mtu, Vec::from_iter(best)))
    };
    let (mtu, paths) = namespace::within(File::open(&network.sandbox)?, ping)??;
    paths.iter().for_each(|_| report.count(Rule::SwarmOverlays));
    for is_silent in [true, false] {
        let bad = Vec::from_iter(
            paths
                .iter()
                .filter(|(_, it)| !it.full_size && it.round_trip.is_none() == is_silent)
                .map(|it| it.0),
        );
        let evidence = bad.iter().take(12).map(|(address, host)| {
            (network.sandbox.display().to_string(), format!("ping {address}, on {host}"))
        });
        let (name, nodes) = (
            &network.name,
            if let [(_, host)] = bad[..] { host.to_owned() } else { counted(bad.len(), "node") },
        );
        if is_silent && !bad.is_empty() {
            let mend = [
                "# let UDP port 4789 through between the nodes; if it passes, compare what `selvedge doctor --save` keeps on each",
            ];
            report.find(
                Rule::SwarmOverlays,
                format!("network {name} does not reach {nodes} from this node"),
                evidence,
                "through Swarm's own mesh, calls to the tasks there time out",
                mend,
            );
        } else if !bad.is_empty() {
            let mend = [format!(
                "# make network {} again with a lower --opt com.docker.network.driver.mtu",
                quoted(name)
            )];
            report.find(
                Rule::Mtu,
                format!("network {name} loses packets of {mtu} bytes to {nodes}"),
                evidence,
                "small requests work, and large ones hang",
                mend,
            );
        }
    }
    Ok(())
}
