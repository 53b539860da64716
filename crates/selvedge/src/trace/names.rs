//! Finds the addresses for the names that `trace` is given, and the names for the backends that it finds.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::{Context, Result, bail};
use selvedge_api::{ServiceSummary, Status, WorkloadQuery, client};
use selvedge_model::{
    Family, Protocol, ServiceName,
    words::{quoted, some},
};

use super::follow::Trace;
use crate::local_agent::AgentArgs;

/// `HOST:PORT[/PROTOCOL]`.
#[derive(Clone)]
pub struct Destination {
    /// An address, a service or a workload.
    host: String,
    port: u16,
    pub protocol: Protocol,
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "give a name or an address, and a port, such as web:80 or 10.48.0.2:80; for a published port, \
                            one of this node's addresses";
        let (host, rest) = text.trim().rsplit_once(':').ok_or(FORM)?;
        let (port, protocol) = rest.split_once('/').unwrap_or((rest, "tcp"));
        let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_valid = match bare.unwrap_or(host).parse::<IpAddr>() {
            Ok(address) => !address.is_unspecified() && address.is_ipv6() == bare.is_some(),
            Err(_) => host.contains(|character: char| character.is_ascii_alphabetic()) && !host.contains(':'),
        };
        Ok(Self {
            host: bare.unwrap_or(host).into(),
            port: port.parse().ok().filter(|&port| port > 0 && is_valid).ok_or(FORM)?,
            protocol: protocol.parse().map_err(|error| format!("{error}"))?,
        })
    }
}

pub struct Names<'a> {
    pub agent: &'a AgentArgs,
    pub status: &'a Status,
}

impl Names<'_> {
    /// Returns the destination and the client, in the first family that both have.
    pub fn resolve(&self, to: &Destination, from: Option<&str>) -> Result<(SocketAddr, Option<IpAddr>)> {
        let addresses = match to.host.parse::<IpAddr>() {
            Ok(address) => vec![address.to_canonical()],
            Err(_) => self.addresses_of(to)?,
        };
        let clients = match from.map(|from| (from, from.parse::<IpAddr>())) {
            None => Vec::new(),
            Some((_, Ok(address))) => vec![address],
            Some((name, Err(_))) => {
                self.workload(name)?.with_context(|| format!("there is no workload {}", quoted(name)))?
            }
        };
        let first = *addresses.first().with_context(|| format!("{} has no address", quoted(&to.host)))?;
        let pair =
            addresses.iter().find_map(|&address| Some((address, Some(Family::of(address).pick(&clients)?))));
        let (address, client) = pair.unwrap_or((first, clients.first().copied()));
        Ok(((address, to.port).into(), client))
    }

    fn addresses_of(&self, to: &Destination) -> Result<Vec<IpAddr>> {
        let name = ServiceName::new(self.qualified(&to.host));
        let Some(ServiceSummary { addresses, ports, published, .. }) =
            self.agent.ask(|agent| client::services(agent, Some(name)))?.pop()
        else {
            return self
                .workload(&to.host)?
                .with_context(|| format!("there is no service or workload {}", quoted(&to.host)));
        };
        let on_nodes =
            published.iter().find(|&&(port, protocol, _)| (port, protocol) == (to.port, to.protocol));
        match on_nodes.filter(|_| !ports.contains(&(to.port, to.protocol))) {
            Some(&(.., only_at)) => Ok(Vec::from_iter(only_at.or(self.status.address))),
            None if addresses.is_empty() && !published.is_empty() => {
                let ports = some(published.iter().map(|(port, protocol, _)| format!("{port}/{protocol}")));
                bail!("{} has no virtual address, and publishes only {ports}", quoted(&to.host))
            }
            None => Ok(addresses),
        }
    }

    fn workload(&self, name: &str) -> Result<Option<Vec<IpAddr>>> {
        let mut found =
            self.agent.workloads(WorkloadQuery { name: Some(self.qualified(name)), namespace: None })?;
        if found.iter().any(|workload| workload.node != found[0].node) {
            found.retain(|workload| workload.node == self.status.node);
            anyhow::ensure!(
                !found.is_empty(),
                "several nodes have a workload {}; give its address",
                quoted(name)
            );
        }
        Ok((!found.is_empty()).then(|| found.into_iter().flat_map(|workload| workload.addresses).collect()))
    }

    fn qualified(&self, name: &str) -> String {
        if self.status.kubernetes.is_some() && !name.contains('/') {
            format!("default/{name}")
        } else {
            name.into()
        }
    }

    /// Kubernetes and Swarm give the model only the backends' addresses.
    pub fn name_backends(&self, trace: &mut Trace) -> Result<()> {
        let Some(owner) =
            trace.owner.as_ref().filter(|_| self.status.kubernetes.is_some() || self.status.swarm.is_some())
        else {
            return Ok(());
        };
        let namespace = owner.service.as_str().split_once('/').filter(|_| !owner.service.is_of_host_ports());
        let query = WorkloadQuery { namespace: namespace.map(|(namespace, _)| namespace.into()), name: None };
        let workloads = self.agent.ask(|agent| client::workloads(agent, query))?.workloads;
        let names: HashMap<_, _> = workloads
            .iter()
            .flat_map(|workload| workload.addresses.iter().map(|&address| (address, &workload.name.name)))
            .collect();
        for path in &mut trace.backends {
            if let Some(&name) = names.get(&path.backend.address.ip()) {
                path.backend.name = Some(name.clone());
            }
        }
        Ok(())
    }
}
