//! The ports of the node that lead to one workload.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, TcpListener, UdpSocket},
};

use anyhow::{Context, Result, bail};
use selvedge_model::{Frontend, HostPort, Protocol, Workload, WorkloadId};

use super::{NodeContext, Workloads};
use crate::PortChoice;

impl Workloads {
    pub fn publish(&mut self, id: &WorkloadId, choices: &[PortChoice], site: &NodeContext<'_>) -> Result<()> {
        self.update(id, |workload| workload.host_ports.clear());
        let mut workload = self.get(id).context("its link is gone")?.clone();
        let fixed =
            choices.iter().filter(|choice| choice.first.port >= choice.last).map(|choice| &choice.first);
        let mapped = self.iter().flat_map(|(_, other)| &other.host_ports).chain(fixed);
        let mut tried: HashSet<_> = mapped.map(|it| (it.protocol, it.port)).collect();
        for &PortChoice { first, last } in choices {
            let is_free = |&it: &HostPort| {
                let is_claimed = |at: Frontend| {
                    [at, at.at_any_address()].iter().any(|at| site.cluster.claims(at).next().is_some())
                };
                tried.insert((it.protocol, it.port))
                    && !it.frontends(site.network.families()).any(is_claimed)
                    && is_unused(it)
            };
            let chosen = if first.port < last {
                let mut all = (first.port..=last).map(|port| HostPort { port, ..first });
                all.find(is_free).with_context(|| format!("no port from {} to {last} is free", first.port))?
            } else {
                first
            };
            workload.host_ports.push(chosen);
        }
        self.check_host_ports(&workload, site)?;
        self.update(id, |old| *old = workload);
        self.flush();
        Ok(())
    }

    pub(super) fn check_host_ports(&self, workload: &Workload, site: &NodeContext<'_>) -> Result<()> {
        let frontends = |workload: &Workload| -> Vec<Frontend> {
            workload.host_port_service().into_iter().flat_map(|s| s.ports).map(|port| port.frontend).collect()
        };
        let mut wanted = HashSet::new();
        if let Some(twice) = frontends(workload).into_iter().find(|&frontend| !wanted.insert(frontend)) {
            bail!("{twice} is mapped twice");
        }
        // Runtimes map a port at the wildcard of each family, whichever the network has.
        for address in
            workload.host_ports.iter().filter_map(|port| port.address).filter(|at| !at.is_unspecified())
        {
            site.network.check_published_at(address).context("hostIP")?;
        }
        let ports: HashSet<_> = wanted.iter().map(|frontend| frontend.at_any_address()).collect();
        let overlaps = |other: &Frontend| {
            wanted.contains(other) || wanted.contains(&other.at_any_address()) || ports.contains(other)
        };
        for (_, other) in self.iter() {
            if let Some(taken) = frontends(other).into_iter().find(overlaps) {
                bail!("{taken} is already mapped to workload {:?}", other.name);
            }
        }
        for frontend in wanted.union(&ports) {
            // The claims of workloads were dealt with above, and the cluster may not know yet that one is gone.
            let mut owners = site.cluster.claims(frontend).map(|(name, ..)| name);
            if let Some(owner) = owners.find(|name| !name.is_of_host_ports()) {
                bail!("{frontend} is already published by {}", owner.described());
            }
        }
        Ok(())
    }
}

/// By the host's own processes.
fn is_unused(HostPort { address, protocol, port, .. }: HostPort) -> bool {
    let at = (address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port);
    match protocol {
        Protocol::Tcp => TcpListener::bind(at).is_ok(),
        Protocol::Udp => UdpSocket::bind(at).is_ok(),
        Protocol::Sctp => true,
    }
}
