//! Checks destination NAT, where the first rule that matches wins: each port has one owner, and each rule can match.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use super::{Checker, grouped};
use crate::{
    Rule,
    chains::{host_port_parent, is_netavarks, service_hash},
    facts::{Claim, Host, Location, Owner, Tool},
    report::{advice, quoted},
};

/// A claim, at the point where a packet meets it.
#[derive(Clone, Copy)]
struct Entry<'f, 'a> {
    claim: &'f Claim<'a>,
    /// The jump to the claim's chain, if that is a container's and the jump is shown.
    jump: Option<&'f Claim<'a>>,
}

pub fn check<'a>(checker: &mut Checker<'_, 'a>) {
    let (reached, unreached): (Vec<_>, Vec<_>) =
        entries(checker).into_iter().partition(|entry| why_unreachable(checker, entry).is_none());
    let served = HashSet::<_>::from_iter(reached.iter().map(|entry| (entry.at().listing, entry.claim.port)));
    for entry in &unreached {
        // The chain of a container that is gone is harmless once nothing jumps to it.
        if entry.is_for_no_address() || !served.contains(&(entry.at().listing, entry.claim.port)) {
            report_unreachable(checker, entry);
        }
    }
    let key = |entry: &Entry<'_, 'a>| (entry.at().listing, entry.chain(), entry.claim.port, entry.is_ipv6());
    for mut same in grouped(reached.iter().map(|entry| (key(entry), *entry))) {
        checker.report.count(Rule::OneOwnerForAPort);
        checker.report.count(Rule::RulesCanMatch);
        let is_in_first_chain =
            |entry: &Entry<'_, 'a>| entry.claim.chain.is_some() && entry.claim.chain == same[0].claim.chain;
        let has_order = same.iter().all(Entry::has_order) || same.iter().all(is_in_first_chain);
        same.sort_by_key(|entry| (entry.at().line, entry.claim.at.line));
        let mut winners = HashMap::<_, Entry<'_, 'a>>::new();
        for entry in same {
            let of_any_address = winners.get(&None).filter(|_| has_order);
            match winners.get(&entry.claim.destination).or(of_any_address) {
                Some(winner) if winner.owner() != entry.owner() => {
                    report_owners(checker, *winner, entry, has_order)
                }
                Some(_) => {}
                None => _ = winners.insert(entry.claim.destination, entry),
            }
        }
    }
}

/// Replaces each jump to a container's chain with the translations in that chain, where those are shown.
fn entries<'f, 'a>(checker: &Checker<'f, 'a>) -> Vec<Entry<'f, 'a>> {
    let claims = || checker.facts.claims.iter().filter(|claim| !matches!(claim.owner, Owner::Mark(_)));
    let key = |claim: &Claim<'a>, chain| (checker.scope(claim.at), chain, claim.port);
    let mut by_chain = HashMap::<_, Vec<_>>::new();
    for claim in claims() {
        if let Some(chain) = claim.chain.filter(|chain| host_port_parent(chain).is_some()) {
            by_chain.entry(key(claim, chain)).or_default().push(claim);
        }
    }
    let (mut entries, mut entered) = (Vec::new(), HashSet::new());
    for claim in claims() {
        let inner = match claim.owner {
            Owner::Chain(chain) => by_chain.get(&key(claim, chain)).map_or(&[][..], Vec::as_slice),
            _ => &[],
        };
        // The chain may be listed by a later command, or more than once.
        let start = inner.partition_point(|inner| inner.at.listing < claim.at.listing);
        let inner = if start == inner.len() { inner } else { &inner[start..] };
        match inner.chunk_by(|one, next| one.at.listing == next.at.listing).next() {
            None if leads_to_empty_chain(checker, claim) => {}
            None => entries.push(Entry { claim, jump: None }),
            // A second jump to a chain adds nothing.
            Some([first, ..])
                if !entered.insert((claim.at.listing, first.at.listing, first.at.line, first.port)) => {}
            Some(inner) => {
                entries.extend(inner.iter().map(|&inner| Entry { claim: inner, jump: Some(claim) }))
            }
        }
    }
    let position = |entry: &Entry<'_, '_>| (entry.claim.at.listing, entry.claim.at.line);
    let behind_jumps =
        HashSet::<_>::from_iter(entries.iter().filter(|entry| entry.jump.is_some()).map(position));
    entries.retain(|entry| entry.jump.is_some() || !behind_jumps.contains(&position(entry)));
    entries
}

/// For a claim behind which no translation is shown.
fn leads_to_empty_chain<'a>(checker: &Checker<'_, 'a>, claim: &Claim<'a>) -> bool {
    matches!(claim.owner, Owner::Chain(chain) if host_port_parent(chain).is_some()
        && checker.facts.listing(claim.at).is_complete()
        && checker.facts.chains.is_declared(claim.at.listing, chain))
}

impl<'a> Entry<'_, 'a> {
    fn at(&self) -> Location<'a> {
        self.jump.unwrap_or(self.claim).at
    }

    /// The chain in which it competes with other claims.
    fn chain(&self) -> Option<&'a str> {
        let target = if let Owner::Chain(chain) = self.claim.owner { Some(chain) } else { None };
        target.or(self.claim.chain).and_then(host_port_parent).or(self.claim.chain)
    }

    /// Chains are listed by name, so the order of lines counts only within one chain.
    fn has_order(&self) -> bool {
        self.jump.is_some() || self.claim.chain.is_some_and(|chain| host_port_parent(chain).is_none())
    }

    fn owner(&self) -> Owner<'a> {
        match self.claim.owner {
            Owner::Chain(chain) => Owner::Chain(service_hash(chain).unwrap_or(chain)),
            owner => owner,
        }
    }

    fn target(&self) -> Option<Host<'a>> {
        if let Owner::Translation(to) = self.claim.owner { Some(Host::of_socket(to)) } else { None }
    }

    /// Which of Podman's default subnets the target is in: 10.88.0.0/16, or a /24 of 10.89.0.0/16.
    fn podman_network(&self) -> Option<[u8; 2]> {
        let IpAddr::V4(address) = self.target()?.address()? else { return None };
        match address.octets() {
            [10, 88, ..] => Some([88, 0]),
            [10, 89, subnet, _] => Some([89, subnet]),
            _ => None,
        }
    }

    fn is_ipv6(&self) -> bool {
        self.target()
            .or(self.claim.destination)
            .and_then(Host::address)
            .is_some_and(|address| address.is_ipv6())
    }

    fn is_for_no_address(&self) -> bool {
        self.claim.destination.and_then(Host::address).is_some_and(|address| address.is_unspecified())
    }

    /// A container's chain may be for one address only, which the jump to it does not show.
    fn is_unseen_chain(&self) -> bool {
        matches!(self.claim.owner, Owner::Chain(chain) if host_port_parent(chain).is_some())
    }

    fn evidence(&self) -> impl Iterator<Item = Location<'a>> + use<'a> {
        self.jump.map(|jump| jump.at).into_iter().chain([self.claim.at])
    }
}

fn why_unreachable<'a>(checker: &Checker<'_, 'a>, entry: &Entry<'_, 'a>) -> Option<String> {
    let Claim { at, chain, destination, .. } = *entry.claim;
    if entry.is_for_no_address() {
        let address = ipnet::IpNet::from(destination?.address()?);
        return Some(format!("it is for {address}, which is no host's address"));
    }
    let chain = chain.filter(|chain| host_port_parent(chain).is_some())?;
    let is_orphan =
        checker.facts.listing(at).has_every_chain() && !checker.facts.chains.is_entered(at.listing, chain);
    is_orphan.then(|| format!("nothing jumps to its chain, {chain}"))
}

fn report_unreachable<'a>(checker: &mut Checker<'_, 'a>, entry: &Entry<'_, 'a>) {
    let (Some(reason), Some((port, protocol))) = (why_unreachable(checker, entry), entry.claim.port) else {
        return;
    };
    checker.report.count(Rule::RulesCanMatch);
    let (owner, on_node) = (entry.claim.owner, checker.on_node(entry.claim.at));
    let summary =
        format!("the rule that sends {port}/{protocol}{on_node} to {owner} can never match: {reason}");
    let fix = match entry.is_for_no_address() {
        true => "create the container again without a host address for the port",
        false => "create the container again, or run `podman network reload`",
    };
    checker.add_finding(
        Rule::RulesCanMatch,
        summary,
        [entry.claim.at],
        "the port is closed",
        vec![advice(fix)],
    );
}

fn report_owners<'a>(
    checker: &mut Checker<'_, 'a>,
    first: Entry<'_, 'a>,
    later: Entry<'_, 'a>,
    has_order: bool,
) {
    let subject = format!("{}{}", later.claim.subject(), checker.on_node(later.claim.at));
    let (one, other) = (first.claim.owner, later.claim.owner);
    if first.is_unseen_chain() || later.is_unseen_chain() {
        return checker.report.skip(format!(
            "{subject} leads to both {one} and {other}, which is a fault unless they are for different addresses; add those chains"
        ));
    }
    let chains = [first, later].map(|entry| entry.claim.chain.filter(|chain| is_netavarks(chain)));
    if let [Some(one), Some(other)] = chains
        && one != other
    {
        return checker.report.skip(format!(
            "{subject} is translated in both {one} and {other}, which is a fault unless one container is on both networks"
        ));
    }
    if [first, later].iter().all(|entry| entry.claim.chain.is_none())
        && let [Some(here), Some(there)] = [first, later].map(|entry| entry.podman_network())
        && here != there
    {
        return checker.report.skip(format!(
            "{subject} leads to both {one} and {other}, which is a fault unless one container is on both networks"
        ));
    }
    let winner = if has_order { "the first wins" } else { "only one gets connections" };
    let summary = format!("{subject} has two owners, {one} and {other}; {winner}");
    let candidates = if has_order { &[first][..] } else { &[first, later] };
    let mut fix = Vec::new();
    for entry in candidates {
        match delete_command(checker, entry) {
            // Of two commands, only one may be run.
            Some(command) if has_order => fix.extend([advice(format!("if {one} is gone:")), command]),
            Some(command) => fix.push(advice(format!("if {} is gone: {command}", entry.claim.owner))),
            None => {}
        }
    }
    if fix.is_empty() {
        fix.push(advice("delete the rule whose container is gone, or give one of the two another port"));
    }
    let effect = "connections fail if the winner is gone, and otherwise reach the wrong one";
    checker.add_finding(
        Rule::OneOwnerForAPort,
        summary,
        first.evidence().chain(later.evidence()),
        effect,
        fix,
    );
}

/// Only a line of `iptables-save` has all that it takes to delete its rule.
fn delete_command<'a>(checker: &Checker<'_, 'a>, entry: &Entry<'_, 'a>) -> Option<String> {
    let at = entry.claim.at;
    let listing = Some(checker.facts.listing(at)).filter(|listing| listing.tool == Tool::Iptables)?;
    let words = shlex::split(at.text)?;
    let start = words.iter().position(|word| word == "-A")? + 1;
    let end = words.iter().position(|word| word == "--to-destination")? + 2;
    let rule = Vec::from_iter(words.get(start..end)?.iter().map(|word| quoted(word))).join(" ");
    let program = listing.program.unwrap_or(if entry.is_ipv6() { "ip6tables" } else { "iptables" });
    Some(format!("{program} -t nat -D {rule}"))
}
