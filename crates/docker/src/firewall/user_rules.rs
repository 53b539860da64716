//! Warns of the operator's firewall rules for Docker's bridges, which do not cover containers on Selvedge's networks.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use anyhow::Result;
use ipnet::IpNet;
use selvedge_firewall::{
    Action, Backend, ChainRef, Interval, Rule,
    bridge_rules::{self, Bridge, Missed, Scope, Workloads},
};
use selvedge_model::{Family, InterfaceName, words::counted};
use selvedge_netlink::{nftables::Hook, route::Routing};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    NFTABLES_TABLE, OWN_CHAIN, Rules, USER_CHAIN, bridges, is_dockers, is_written_by_docker, jumps_to, links,
};
use crate::Engine;

/// At most this many rules of each family are quoted.
const MAX_RULES: usize = 16;
/// dockerd does not answer while it starts, and the caller has the firewall to maintain.
const LISTING_TIMEOUT: Duration = Duration::from_secs(1);
const DEFAULT_BRIDGE: &str = "docker0";
/// Stands for the bridge of any user-defined network.
const ANY_NAMED_BRIDGE: &str = "br-000000000000";

/// Checks the rules of one IP version.
pub struct UserRules {
    engine: Engine,
    /// The bridge that last had each subnet. A bridge is removed when its containers move, so it is remembered.
    subnets: BTreeMap<IpNet, String>,
}

impl UserRules {
    pub fn new(engine: Engine) -> Self {
        Self { engine, subnets: BTreeMap::new() }
    }

    pub async fn warnings(&mut self, rules: &Rules, workloads: Workloads) -> Vec<String> {
        let warnings = self.check(rules, workloads).await;
        warnings.unwrap_or_else(|error| {
            vec![format!(
                "cannot tell whether the rules for Docker's bridges cover Selvedge's containers: {error:#}"
            )]
        })
    }

    async fn check(&mut self, rules: &Rules, workloads: Workloads) -> Result<Vec<String>> {
        let family = workloads.range.family();
        let existing = bridges(rules);
        self.remember_subnets(&existing, family)?;
        let (starts, mut warnings) = operators_chains(rules, family);
        let mut missed = Vec::new();
        for start in starts {
            let bridges = self.candidates(start, &existing);
            missed.extend(bridge_rules::find(rules, start, is_foreign, &bridges, workloads)?);
        }
        // A rule for an address is still doing its job while a container has that address.
        if missed.iter().any(|missed| matches!(missed.scope, Scope::Addresses(_))) {
            let in_use = self.addresses_in_use().await;
            missed.retain(|missed| match (&missed.scope, &in_use) {
                (Scope::Addresses(listed), Some(in_use)) => {
                    in_use.iter().all(|&address| listed.intersection(address).is_none())
                }
                (Scope::Addresses(_), None) => false,
                _ => true,
            });
        }
        warnings.extend(missed.iter().take(MAX_RULES).map(|missed| describe(missed, workloads)));
        if let Some(more @ 1..) = missed.len().checked_sub(MAX_RULES) {
            let more = counted(more, "more rule");
            warnings
                .push(format!("the host has {more} for Docker's bridges that Selvedge's containers escape"));
        }
        Ok(warnings)
    }

    fn remember_subnets(&mut self, bridges: &BTreeSet<String>, family: Family) -> Result<()> {
        let mut routing = Routing::open()?;
        let mut names = BTreeMap::from_iter(routing.links()?.into_iter().map(|link| (link.index, link.name)));
        names.retain(|_, name| bridges.contains(name));
        for address in routing.addresses()? {
            let own = address.net.addr();
            let is_link_local = matches!(own, IpAddr::V6(own) if own.is_unicast_link_local());
            if let Some(name) =
                names.get(&address.link).filter(|_| Family::of(own) == family && !is_link_local)
            {
                self.subnets.insert(address.net.trunc(), name.clone());
            }
        }
        Ok(())
    }

    /// The bridges that the rules from `start` on could have been written for.
    fn candidates(&self, start: ChainRef<'_>, existing: &BTreeSet<String>) -> Vec<Bridge> {
        let mut names = existing.clone();
        names.extend([DEFAULT_BRIDGE, ANY_NAMED_BRIDGE].map(String::from));
        let chains = bridge_rules::reachable(start, is_foreign);
        for link in chains.iter().flat_map(|chain| &chain.chain.rules).flat_map(links) {
            if let InterfaceName::Exact(name) = link
                && is_generated(&name)
            {
                names.insert(name);
            }
        }
        for name in self.subnets.values() {
            names.remove(name);
        }
        let known =
            self.subnets.iter().map(|(&subnet, name)| Bridge { name: name.clone(), subnet: Some(subnet) });
        known.chain(names.into_iter().map(|name| Bridge { name, subnet: None })).collect()
    }

    /// The addresses of the running containers. None if Docker does not answer.
    async fn addresses_in_use(&self) -> Option<Vec<Interval>> {
        let listing = timeout(LISTING_TIMEOUT, self.engine.get::<Vec<Value>>("/containers/json"));
        let containers = listing.await.ok()?.ok()?;
        let networks =
            containers.iter().filter_map(|container| container["NetworkSettings"]["Networks"].as_object());
        let attachments = networks.flat_map(|networks| networks.values());
        let addresses =
            attachments.flat_map(|attachment| [&attachment["IPAddress"], &attachment["GlobalIPv6Address"]]);
        let addresses = addresses.filter_map(|address| address.as_str()?.parse::<IpAddr>().ok());
        Some(addresses.map(|address| Interval::network(address.into())).collect())
    }
}

/// The chains in which the operator filters containers' traffic, and a warning for each that no packet reaches.
fn operators_chains(rules: &Rules, family: Family) -> (Vec<ChainRef<'_>>, Vec<String>) {
    let uses_nftables = rules.tables.iter().any(|table| table.name == NFTABLES_TABLE);
    let (mut chains, mut warnings) = (Vec::new(), Vec::new());
    for chain in
        rules.tables.iter().filter(|table| is_dockers(table)).filter_map(|table| table.chain(USER_CHAIN))
    {
        let is_operators = |rule: &Rule| rule.action != Action::Return && !jumps_to(rule, OWN_CHAIN);
        if chain.table.chains.values().flat_map(|chain| &chain.rules).any(|rule| jumps_to(rule, USER_CHAIN)) {
            chains.push(chain);
        } else if uses_nftables && chain.chain.rules.iter().any(is_operators) {
            warnings.push(format!(
                "{chain} covers no container, because Docker's nftables backend does not jump to it; \
                 move its rules to an nftables table, or run: {} -I FORWARD -j {USER_CHAIN}",
                chain.table.iptables()
            ));
        }
    }
    // With that backend, Docker's manual has operators use tables of their own.
    let is_own_table = |base: &ChainRef<'_>| {
        matches!(base.table.backend, Backend::Nftables { .. })
            && ![NFTABLES_TABLE, "firewalld", "netavark"].contains(&base.table.name.as_str())
    };
    if uses_nftables {
        chains.extend(rules.base_chains(family, Hook::Forward).into_iter().filter(is_own_table));
    }
    (chains, warnings)
}

fn is_foreign(chain: &str) -> bool {
    chain == OWN_CHAIN || is_written_by_docker(chain)
}

/// Whether this is the name that Docker gives a network's bridge: `br-` and the start of the network's id.
fn is_generated(name: &str) -> bool {
    let id = name.strip_prefix("br-").filter(|_| name.len() == ANY_NAMED_BRIDGE.len());
    id.is_some_and(|id| id.chars().all(|digit| digit.is_ascii_hexdigit()))
}

fn describe(Missed { chain, number, rule, scope }: &Missed<'_>, workloads: Workloads) -> String {
    let (family, range, prefix) = (chain.table.family, workloads.range, workloads.links.workload_prefix);
    let is_nftables = matches!(chain.table.backend, Backend::Nftables { .. });
    let links = if is_nftables { format!("\"{prefix}*\"") } else { format!("{prefix}+") };
    let mut advice = match scope {
        Scope::Bridge { .. } if is_nftables => {
            format!("add a copy next to it that has the links {links} or the range {range} instead")
        }
        Scope::Bridge { copy, .. } => format!("add `{}` next to it", copy.text(family)),
        Scope::AllButBridge => format!("exempt the links {links} too, in a rule before it"),
        Scope::Addresses(_) => {
            "no running container has that address, so if it has moved, give it the label \
                                selvedge.allow-from or selvedge.allow-to, and delete the rule"
                .into()
        }
    };
    if matches!(scope, Scope::Bridge { affects_cluster: true, .. }) {
        advice += &if is_nftables {
            format!(", after a rule that accepts traffic from {range} to {range}")
        } else {
            format!(
                ", and `-s {range} -d {range} -j RETURN` at the top of {USER_CHAIN} to spare the cluster's traffic"
            )
        };
    }
    let place = if is_nftables { format!("handle {}", rule.handle) } else { format!("rule {number}") };
    let text = rule.text(family);
    format!(
        "{place} in {chain}, `{text}`, was written for a Docker bridge and does not cover Selvedge's containers; {advice}"
    )
}
