//! The invariants that are checked against the facts. A rule uses only what is known: a missing entry counts only if
//! the listing is complete, and marks are compared only within one namespace of one node.

mod addresses;
mod backends;
mod forwarding;
mod groups;
mod marks;
pub mod routes;
mod swarm;
mod translations;
mod virtual_services;

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use self::swarm::Swarm;
use crate::{
    Evidence, Finding, Report, Rule, Text,
    facts::{Facts, Location, Node, Scope, Tool},
    report::{advice, quoted},
};

const MAX_FINDINGS: usize = 1000;
const MAX_EVIDENCE: usize = 12;
const MAX_LINE_CHARS: usize = 200;

pub fn check(facts: &Facts<'_>, texts: &[Text], report: Report) -> Report {
    let mut listings = HashMap::<_, Vec<_>>::new();
    for (index, listing) in facts.listings.iter().enumerate() {
        listings.entry((listing.scope.node, listing.tool)).or_default().push(index);
    }
    let has_one_directory = texts.iter().all(|text| text.directory == texts[0].directory);
    let mut checker = Checker { has_one_directory, facts, texts, listings, reported: HashSet::new(), report };
    let swarm = Swarm::new(facts);
    let contested = marks::check(&mut checker, &swarm);
    translations::check(&mut checker);
    backends::check(&mut checker, &swarm, &contested);
    virtual_services::check(&mut checker, &contested);
    groups::check(&mut checker);
    addresses::check(&mut checker);
    forwarding::check(&mut checker);
    routes::check(&mut checker);

    let Facts {
        claims,
        virtual_services,
        services,
        tasks,
        endpoints,
        neighbours,
        remotes,
        routes,
        flows,
        groups,
        others,
        ..
    } = facts;
    let counts = [
        ("iptables claim", claims.len()),
        ("IPVS service", virtual_services.len()),
        ("Swarm service", services.len()),
        ("task", tasks.len()),
        ("endpoint", endpoints.len()),
        ("neighbour", neighbours.len()),
        ("remote MAC", remotes.len()),
        ("route", routes.len()),
        ("flow", flows.len()),
        ("group", groups.len()),
        ("other line", *others),
    ];
    checker.report.findings.sort_by_key(|finding| finding.rule);
    Report { read: counts.into_iter().filter(|&(_, count)| count > 0).collect(), ..checker.report }
}

/// Displays as ` on node1`, or as nothing if the node is unknown or is the only one.
#[derive(Clone, Copy)]
struct OnNode<'a>(Option<&'a str>);

impl fmt::Display for OnNode<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |node| write!(f, " on {node}"))
    }
}

/// The facts under examination, and the report that the rules add to.
struct Checker<'f, 'a> {
    facts: &'f Facts<'a>,
    texts: &'f [Text],
    listings: HashMap<(Node<'a>, Tool), Vec<usize>>,
    /// The summaries reported so far. The same state may have been pasted in two formats.
    reported: HashSet<String>,
    has_one_directory: bool,
    report: Report,
}

impl<'a> Checker<'_, 'a> {
    fn scope(&self, at: Location<'_>) -> Scope<'a> {
        self.facts.listing(at).scope
    }

    /// The listings of `tool` that belong with `listing`: the nearest ones from the same namespace. Within one file,
    /// the order of the two tools' first listings decides whether they precede or follow it. That keeps output from
    /// before and after a fix apart.
    fn related_listings(&self, listing: usize, tool: Tool) -> Vec<usize> {
        const NEAR: usize = 32;
        let all = &self.facts.listings;
        let own = &self.facts.listings[listing];
        let of_node = self.listings.get(&(own.scope.node, tool)).map_or(&[][..], Vec::as_slice);
        let middle = of_node.partition_point(|&index| index < listing);
        let near = &of_node[middle.saturating_sub(NEAR)..of_node.len().min(middle + NEAR)];
        let of = |sandbox| {
            Vec::from_iter(near.iter().copied().filter(|&index| all[index].scope.sandbox == sandbox))
        };
        let mut found = of(own.scope.sandbox);
        if found.is_empty() {
            // Falls back to listings where only one side names its namespace, unless the other side's command shows
            // that it ran in the host's namespace.
            let named = HashSet::<_>::from_iter(near.iter().filter_map(|&index| all[index].scope.sandbox));
            found = match own.scope.sandbox {
                Some(_) => of(None).into_iter().filter(|&index| !all[index].has_clear_bounds).collect(),
                None if named.len() == 1 && !own.has_clear_bounds => near.to_vec(),
                None => found,
            };
        }
        let mut in_file = Vec::from_iter(found.iter().copied().filter(|&index| all[index].file == own.file));
        let first = |tool| {
            self.listings
                .get(&(own.scope.node, tool))
                .and_then(|indices| indices.get(indices.partition_point(|&index| all[index].file < own.file)))
        };
        let precedes = first(tool) < first(own.tool);
        if precedes {
            in_file.reverse();
        }
        let Some(nearest) =
            in_file.iter().position(|&index| (index < listing) == precedes).or(in_file.len().checked_sub(1))
        else {
            return found;
        };
        in_file[nearest..].chunk_by(|one, next| one.abs_diff(*next) == 1).next().unwrap_or_default().to_vec()
    }

    /// The node that a fact is from, for use in a message.
    fn on_node(&self, at: Location<'_>) -> OnNode<'a> {
        OnNode(match self.scope(at).node {
            Node::Unnamed(directory) if self.has_one_directory || directory.is_empty() => None,
            Node::Named(name) => Some(name),
            Node::Unnamed(directory) => directory.trim_end_matches('/').rsplit('/').next(),
        })
    }

    /// Like [`on_node`](Self::on_node), for a message that has to tell two facts apart.
    fn place(&self, at: Location<'_>) -> String {
        match self.on_node(at) {
            OnNode(None) => format!(" in {}:{}", self.texts[self.facts.listing(at).file].name, at.line),
            on_node => on_node.to_string(),
        }
    }

    /// Wraps a command in `nsenter` for the namespace that a fact is from or, if that is unknown, for the ingress network's.
    fn in_balancer(&self, at: Location<'_>, command: &str) -> String {
        let sandbox = self.scope(at).sandbox.unwrap_or(selvedge_docker::sandbox::INGRESS);
        format!("nsenter --net=/var/run/docker/netns/{} {command}", quoted(sandbox))
    }

    /// The command `START dev DEVICE END` for a VXLAN device. Docker's are in a namespace for each network.
    fn for_tunnel(&self, at: Location<'_>, device: Option<&str>, start: &str, end: &str) -> String {
        let command = format!("{start} dev {} {end}", device.map_or("DEVICE".into(), quoted));
        match (self.scope(at).sandbox, device) {
            (Some(_), Some(_)) => self.in_balancer(at, &command),
            (None, Some(device)) if device != "vxlan0" => command,
            _ => advice(format!("in the namespace of that entry: {command}")),
        }
    }

    fn add_finding(
        &mut self,
        rule: Rule,
        summary: String,
        evidence: impl IntoIterator<Item = Location<'a>>,
        effect: impl Into<String>,
        fix: Vec<String>,
    ) {
        if self.report.findings.len() == MAX_FINDINGS {
            return self
                .report
                .note(format!("there are more findings than the {MAX_FINDINGS} that are listed"));
        }
        if !self.reported.insert(summary.clone()) {
            return;
        }
        let evidence = evidence.into_iter().take(MAX_EVIDENCE).map(|at| {
            let text =
                Vec::from_iter(at.text[..at.text.floor_char_boundary(2 * MAX_LINE_CHARS)].split_whitespace())
                    .join(" ");
            let file = self.texts[self.facts.listing(at).file].name.clone();
            Evidence { file, line: Some(at.line), text: text.chars().take(MAX_LINE_CHARS).collect() }
        });
        let finding = Finding { rule, summary, evidence: evidence.collect(), effect: effect.into(), fix };
        self.report.findings.push(finding);
    }
}

/// Groups items by key. Groups are in the order of their first items, so that reports are deterministic.
fn grouped<K: std::hash::Hash + Eq, T>(items: impl IntoIterator<Item = (K, T)>) -> Vec<Vec<T>> {
    let mut indices = HashMap::new();
    let mut groups = Vec::<Vec<T>>::new();
    for (key, item) in items {
        let index = *indices.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(item);
    }
    groups
}
