//! Warns of the published ports that the host's input firewall closes, or may close, and says how to open them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use anyhow::Result;
use selvedge_dataplane::tunnel;
use selvedge_firewall::{Access, Clients, Connection, Entrance, OwnLinks, Packet, Ruleset};
use selvedge_model::{
    Family, Frontend, Problem, Protocol, ServiceName, Subject,
    words::{counted, some},
};
use selvedge_netlink::route::Routing;
use selvedge_plan::{Delta, FrontendPlan, Local, Plan, SourceRanges};

use super::watcher::Snapshot;

pub const OWN_LINKS: OwnLinks =
    OwnLinks { overlay: tunnel::Lane::Clear.name(), workload_prefix: selvedge_workloads::LINK_PREFIX };

pub(super) fn own_links(local: &Local) -> OwnLinks {
    OwnLinks { overlay: tunnel::Lane::main(local.network.capabilities.encrypts).name(), ..OWN_LINKS }
}

/// Only the services whose ports changed last get warnings of their own.
const MAX_SERVICES: usize = 100;
/// At most this many ranges of one service's ports are named.
const MAX_RANGES: usize = 16;
/// At most this many results of [`InputPolicy::clients`](selvedge_firewall::InputPolicy::clients) are kept.
const MAX_CACHED: usize = 256;

#[derive(Default)]
pub struct PortWarnings {
    /// The host's addresses with their interfaces. In each family, the one that most clients use comes first.
    addresses: Vec<(IpAddr, String)>,
    /// By a frontend's address and source ranges. None where no client outside the host arrives.
    clients: HashMap<(IpAddr, Option<SourceRanges>), Option<Clients>>,
    /// The owner of each frontend that is in `services`.
    owners: HashMap<Frontend, ServiceName>,
    services: HashMap<ServiceName, Affected>,
    /// A counter of the changes to `services`.
    changes: u64,
    /// The services that get warnings.
    listed: Vec<ServiceName>,
}

/// A service with a port that is closed or uncertain.
#[derive(Default)]
struct Affected {
    frontends: BTreeMap<Frontend, Access>,
    last_change: u64,
    /// None until they are needed.
    warnings: Option<Vec<String>>,
}

impl PortWarnings {
    /// Its cost follows the size of `delta`, unless the firewall, the node or its addresses have changed.
    pub fn update(
        &mut self,
        snapshot: &Snapshot,
        plan: &Plan,
        delta: &Delta,
        may_have_moved: bool,
        has_changed: bool,
    ) {
        let Some(local) = plan.local.as_ref().filter(|_| !snapshot.input.accepts_everything()) else {
            return *self = Self::default();
        };
        let mut is_new = has_changed;
        if may_have_moved || has_changed {
            match host_addresses(local) {
                Ok(addresses) => {
                    is_new |= std::mem::replace(&mut self.addresses, addresses) != self.addresses
                }
                Err(error) => tracing::warn!("cannot read the host's addresses: {error:#}"),
            }
        }
        let before = self.changes;
        if is_new {
            self.clients.clear();
            for affected in self.services.values_mut() {
                affected.warnings = None;
            }
        }
        for frontend in delta.frontends.iter().chain(plan.frontends.keys().take_while(|_| is_new)) {
            let planned = plan
                .frontends
                .get(frontend)
                .filter(|planned| planned.published && !planned.foreign && !planned.closed);
            let found = planned.and_then(|planned| {
                Some((&planned.service, self.access(snapshot, local, *frontend, planned)?))
            });
            self.set(*frontend, found.filter(|(_, access)| *access != Access::default()));
        }
        if is_new || self.changes != before {
            self.list(&snapshot.ruleset);
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.listed.iter().flat_map(|name| {
            let warnings = self.services[name].warnings.iter().flatten();
            warnings.map(|message| Problem::warning(Subject::Service(name.clone()), message))
        })
    }

    /// A warning of the node for the services that get none.
    pub fn overflow(&self) -> Option<String> {
        let unlisted = self.services.len() - self.listed.len();
        (unlisted > 0).then(|| {
            format!(
                "the host's firewall closes, or may close, the ports of {} than are listed",
                counted(unlisted, "more service")
            )
        })
    }

    fn access(
        &mut self,
        snapshot: &Snapshot,
        local: &Local,
        frontend: Frontend,
        planned: &FrontendPlan,
    ) -> Option<Access> {
        if self.clients.len() >= MAX_CACHED {
            self.clients.clear();
        }
        let clients = self.clients.entry((frontend.address, planned.sources.clone())).or_insert_with(|| {
            let everyone = [frontend.family().everything()];
            let workloads = Vec::from_iter(local.workloads.iter().map(|range| range.net()));
            let allowed = planned.sources.as_ref().map_or(&everyone[..], SourceRanges::ranges);
            Some(snapshot.input.clients(
                &entrance(&self.addresses, frontend)?,
                allowed,
                &workloads,
                own_links(local),
            ))
        });
        Some(clients.as_ref()?.access(frontend.protocol, frontend.port))
    }

    fn set(&mut self, frontend: Frontend, new: Option<(&ServiceName, Access)>) {
        let old = self.owners.get(&frontend).map(|name| (name, &self.services[name].frontends[&frontend]));
        if old == new.as_ref().map(|(name, access)| (*name, access)) {
            return;
        }
        self.changes += 1;
        if let Some(name) = self.owners.remove(&frontend)
            && let Some(affected) = self.services.get_mut(&name)
        {
            affected.frontends.remove(&frontend);
            affected.warnings = None;
            if affected.frontends.is_empty() {
                self.services.remove(&name);
            }
        }
        if let Some((name, access)) = new {
            self.owners.insert(frontend, name.clone());
            let affected = self.services.entry(name.clone()).or_default();
            affected.frontends.insert(frontend, access);
            (affected.last_change, affected.warnings) = (self.changes, None);
        }
    }

    fn list(&mut self, ruleset: &Ruleset) {
        let mut newest = Vec::from_iter(&mut self.services);
        if newest.len() > MAX_SERVICES {
            newest.select_nth_unstable_by_key(MAX_SERVICES, |(_, affected)| Reverse(affected.last_change));
            newest.truncate(MAX_SERVICES);
        }
        self.listed.clear();
        for (name, Affected { frontends, warnings, .. }) in newest {
            warnings
                .get_or_insert_with(|| [closed(ruleset, frontends), uncertain(ruleset, frontends)].concat());
            self.listed.push(name.clone());
        }
    }
}

fn host_addresses(local: &Local) -> Result<Vec<(IpAddr, String)>> {
    // Addresses for documentation, which only a default route leads to. Nothing is sent to them.
    let elsewhere: [IpAddr; 2] =
        [Ipv4Addr::new(203, 0, 113, 1).into(), Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into()];
    let mut routing = Routing::open()?;
    let main =
        Vec::from_iter(elsewhere.into_iter().filter_map(|address| routing.route_to(address).ok()?.source));
    let is_reachable = |address: IpAddr| {
        let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        !is_link_local
            && !address.is_loopback()
            && !local.network.ranges().any(|(_, range)| range.contains(address))
    };
    let mut addresses = Vec::new();
    for found in routing.addresses()?.into_iter().filter(|found| is_reachable(found.net.addr())) {
        addresses.extend(routing.link_at(found.link).map(|link| (found.net.addr(), link.name)));
    }
    let of_node = local.overlay.as_ref().map(|overlay| overlay.address);
    let node_link =
        addresses.iter().find(|(address, _)| Some(*address) == of_node).map(|(_, link)| link.clone());
    addresses.sort_by_key(|(address, link)| {
        (!main.contains(address), Some(link) != node_link.as_ref(), link == "lo")
    });
    Ok(addresses)
}

fn entrance(addresses: &[(IpAddr, String)], frontend: Frontend) -> Option<Entrance> {
    let of_family = || addresses.iter().filter(|(address, _)| Family::of(*address) == frontend.family());
    let mut served =
        of_family().filter(|(address, _)| frontend.is_any_address() || *address == frontend.address);
    let (address, link) = served.next()?;
    // What is sent to an address on loopback arrives on another interface.
    let interface = if link == "lo" { &of_family().next()?.1 } else { link };
    Some(Entrance {
        interface: interface.clone(),
        address: *address,
        other_addresses: served.map(|(address, _)| *address).collect(),
    })
}

/// Consecutive ports of one frontend address and protocol, with a packet for the first.
struct Run<'a> {
    frontend: Frontend,
    ports: RangeInclusive<u16>,
    sample: &'a Packet,
    has_trusted_clients: bool,
}

fn runs<'a>(
    frontends: &'a BTreeMap<Frontend, Access>,
    sample: fn(&Access) -> Option<&Packet>,
) -> Vec<Run<'a>> {
    let mut runs = Vec::<Run<'_>>::new();
    for (&frontend, access) in frontends {
        let Some(sample) = sample(access) else { continue };
        let continues = |run: &&mut Run<'_>| {
            Frontend { port: frontend.port, ..run.frontend } == frontend
                && *run.ports.end() + 1 == frontend.port
        };
        match runs.last_mut().filter(continues) {
            Some(run) => run.ports = *run.ports.start()..=frontend.port,
            None => {
                let has_trusted_clients = access.has_trusted_clients;
                runs.push(Run {
                    frontend,
                    ports: frontend.port..=frontend.port,
                    sample,
                    has_trusted_clients,
                });
            }
        }
    }
    runs
}

/// `port 80/tcp`, or `ports 80/tcp, 8000-8100/udp`.
fn port_list<'a>(runs: impl IntoIterator<Item = &'a Run<'a>>) -> String {
    let ranges = BTreeSet::from_iter(
        runs.into_iter().map(|run| (*run.ports.start(), *run.ports.end(), run.frontend.protocol)),
    );
    let is_one = ranges.len() == 1 && ranges.iter().all(|(first, last, _)| first == last);
    let text = |&(first, last, protocol): &(u16, u16, Protocol)| match first == last {
        true => format!("{first}/{protocol}"),
        false => format!("{first}-{last}/{protocol}"),
    };
    format!("{} {}", if is_one { "port" } else { "ports" }, some(ranges.iter().map(text)))
}

/// One warning for each firewall that closes some of the ports. All of them must open a port.
fn closed(ruleset: &Ruleset, frontends: &BTreeMap<Frontend, Access>) -> Vec<String> {
    let runs = runs(frontends, |access| access.closed.as_ref());
    let mut firewalls = BTreeMap::<String, (Vec<&Run<'_>>, Vec<String>)>::new();
    for run in runs.iter().take(MAX_RANGES) {
        for path in ruleset.input_paths(run.sample, Connection::NEW).iter().filter(|path| path.is_dropped()) {
            let (affected, commands) = firewalls.entry(path.firewall_name()).or_default();
            affected.push(run);
            for command in path.commands_to_open(run.frontend.protocol, run.ports.clone()) {
                if !commands.contains(&command) {
                    commands.push(command);
                }
            }
        }
    }
    let warning = |(firewall, (runs, commands)): (String, (Vec<&Run<'_>>, Vec<String>))| {
        let over = if runs.iter().all(|run| run.frontend.family() == Family::V6) { " over IPv6" } else { "" };
        let has_trusted_clients = runs.iter().any(|run| run.has_trusted_clients);
        let exception =
            if has_trusted_clients { ", except to the clients that may reach any port" } else { "" };
        let fix = match commands.is_empty() {
            true => "add a rule there that accepts".into(),
            false => format!("to open: {}", commands.join(" && ")),
        };
        format!("{firewall} closes {}{over}{exception}; {fix}", port_list(runs))
    };
    let rest = runs.get(MAX_RANGES..).filter(|rest| !rest.is_empty());
    let rest = rest.map(|rest| format!("the host's firewall also closes {}", port_list(rest)));
    firewalls.into_iter().map(warning).chain(rest).collect()
}

/// One warning for each rule that cannot be evaluated.
fn uncertain(ruleset: &Ruleset, frontends: &BTreeMap<Frontend, Access>) -> Vec<String> {
    let runs = runs(frontends, |access| access.uncertain.as_ref());
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for run in runs.iter().take(MAX_RANGES) {
        let paths = ruleset.input_paths(run.sample, Connection::NEW);
        if let Some((chain, what)) =
            paths.iter().filter(|path| path.is_uncertain()).find_map(|path| path.unknown)
        {
            causes.entry((chain.to_string(), what.to_owned())).or_default().push(run);
        }
    }
    let warning = |((chain, what), runs): ((String, String), Vec<&Run<'_>>)| {
        format!(
            "cannot understand a rule in {chain}, which depends on {what}; clients that it might refuse are served \
             at {}, so limit them with source_ranges if need be",
            port_list(runs)
        )
    };
    causes.into_iter().map(warning).collect()
}
