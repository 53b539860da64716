//! Assigns and validates host ports, which forward a port of the node to one workload.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, TcpListener, UdpSocket},
};

use anyhow::{Context, Result, bail};
use selvedge_model::{Frontend, HostPort, Protocol, Workload, WorkloadId};

use super::{NodeContext, Workloads};
use crate::{PortChoice, host_port_limits};

impl Workloads {
    pub fn publish(
        &mut self,
        id: &WorkloadId,
        choices: &[PortChoice],
        context: &NodeContext<'_>,
    ) -> Result<()> {
        self.update(id, |workload| workload.host_ports.clear());
        let mut workload = self.get(id).context("its link is gone")?.clone();
        if workload.network.is_internal {
            return Ok(());
        }
        self.check_host_port_count(choices.len())?;
        let fixed =
            choices.iter().filter(|choice| choice.first.port >= choice.last).map(|choice| &choice.first);
        let mapped = self.iter().flat_map(|(_, other)| &other.host_ports).chain(fixed);
        let mut tried: HashSet<_> = mapped.map(|mapping| (mapping.protocol, mapping.port)).collect();
        for &PortChoice { first, last } in choices {
            let is_free = |&candidate: &HostPort| {
                let is_claimed = |frontend: Frontend| {
                    [frontend, frontend.at_any_address()]
                        .iter()
                        .any(|frontend| context.cluster.claims(frontend).next().is_some())
                };
                tried.insert((candidate.protocol, candidate.port))
                    && !candidate.frontends(context.network.families()).any(is_claimed)
                    && is_unused(candidate)
            };
            let chosen = if first.port < last {
                let mut all = (first.port..=last).map(|port| HostPort { port, ..first });
                all.find(is_free).with_context(|| format!("no port from {} to {last} is free", first.port))?
            } else {
                first
            };
            workload.host_ports.push(chosen);
        }
        self.check_host_ports(&workload, context)?;
        self.update(id, |old| *old = workload);
        self.flush();
        Ok(())
    }

    fn check_host_port_count(&self, wanted: usize) -> Result<()> {
        let in_use = self.iter().map(|(_, other)| other.host_ports.len()).sum();
        Ok(host_port_limits::check_node(wanted, in_use)?)
    }

    pub(super) fn check_host_ports(&self, workload: &Workload, context: &NodeContext<'_>) -> Result<()> {
        self.check_host_port_count(workload.host_ports.len())?;
        let frontends = |workload: &Workload| -> Vec<Frontend> {
            workload
                .host_port_service()
                .into_iter()
                .flat_map(|service| service.ports)
                .map(|port| port.frontend)
                .collect()
        };
        let mut wanted = HashSet::new();
        if let Some(duplicate) = frontends(workload).into_iter().find(|&frontend| !wanted.insert(frontend)) {
            bail!("{duplicate} is mapped twice");
        }
        // Wildcard addresses are not checked, because runtimes map a port on the wildcard of both IP families,
        // whichever the network has. A pod may have ::1, although it answers only callers from another address of the node.
        let is_pod = workload.pod.is_some() && !workload.ports_are_held;
        for address in workload
            .host_ports
            .iter()
            .filter_map(|port| port.address)
            .filter(|address| !(address.is_unspecified() || is_pod && address.is_loopback()))
        {
            context.network.check_published_at(address).context("hostIP")?;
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
            // Host ports were checked above against the local workloads. The cluster's copy may still list a workload
            // that is gone.
            let mut owners = context.cluster.claims(frontend).map(|(name, ..)| name);
            if let Some(owner) = owners.find(|name| !name.is_of_host_ports()) {
                bail!("{frontend} is already published by {}", owner.described());
            }
        }
        Ok(())
    }
}

/// Whether no process on the host has bound the port.
fn is_unused(HostPort { address, protocol, port, .. }: HostPort) -> bool {
    let socket = (address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port);
    match protocol {
        Protocol::Tcp => TcpListener::bind(socket).is_ok(),
        Protocol::Udp => UdpSocket::bind(socket).is_ok(),
        Protocol::Sctp => true,
    }
}
