//! Checks that each port and each virtual address has one firewall mark.

use std::collections::HashSet;

use selvedge_model::words::{counted, some};

use super::{
    Checker, grouped,
    swarm::{DesiredService, MarkTarget, Swarm, format_mark},
};
use crate::{
    Rule,
    facts::{Claim, Location, Owner},
    report::quoted,
};

/// Returns the listing and line of each claim that conflicts with another.
pub fn check<'a>(checker: &mut Checker<'_, 'a>, swarm: &Swarm<'_, 'a>) -> HashSet<(usize, usize)> {
    let marks = checker.facts.claims.iter().filter(|claim| matches!(claim.owner, Owner::Mark(_)));
    let key = |claim: &Claim<'a>| (claim.at.listing, claim.chain, claim.destination, claim.port);
    let mut contested = HashSet::new();
    for claims in grouped(marks.map(|claim| (key(claim), claim))) {
        checker.report.count(Rule::OneOwnerForAPort);
        if claims.iter().any(|claim| claim.owner != claims[0].owner) {
            contested.extend(claims.iter().map(|claim| (claim.at.listing, claim.at.line)));
            report(checker, swarm, &claims);
        }
    }
    contested
}

fn report<'a>(checker: &mut Checker<'_, 'a>, swarm: &Swarm<'_, 'a>, claims: &[&Claim<'a>]) {
    let marks = claims
        .iter()
        .rev()
        .filter_map(|claim| if let Owner::Mark(mark) = claim.owner { Some((mark, mark)) } else { None });
    let marks = Vec::from_iter(grouped(marks).into_iter().map(|same| same[0]));
    let last = claims[claims.len() - 1];
    let desired = swarm.desired(checker, last);
    let mark_target = |mark| swarm.mark_target(checker, last.at.listing, mark);
    let winner = marks[0];
    let subject = last.subject();
    let mut summary = format!(
        "{subject}{} has {} marks; the {}, {}, wins",
        checker.on_node(last.at),
        marks.len(),
        if marks.len() == 2 { "later" } else { "last" },
        format_mark(winner)
    );
    summary += &describe(mark_target(winner), desired.as_ref());

    let is_usable = |mark| match mark_target(mark) {
        MarkTarget::VirtualService(virtual_service) => {
            let count = virtual_service.weighted().count();
            count > 0
                && desired.as_ref().is_none_or(|service| {
                    service.stale_backends(virtual_service).is_empty() && service.may_have(count)
                })
        }
        MarkTarget::Nothing => false,
        MarkTarget::Unknown => true,
    };
    let usable = Vec::from_iter(marks.iter().copied().take(16).filter(|&mark| is_usable(mark)));
    let is_known = marks.iter().take(16).all(|&mark| !matches!(mark_target(mark), MarkTarget::Unknown));
    let assigned = desired.as_ref().and_then(|service| service.mark).filter(|mark| marks.contains(mark));
    let live = assigned.or((is_known && usable.len() == 1).then(|| usable[0]));
    // A matching number of backends suggests which mark is live, but does not prove it.
    let is_dead = |mark| match mark_target(mark) {
        MarkTarget::VirtualService(virtual_service) => {
            virtual_service.weighted().count()
                == desired.as_ref().map_or(0, |service| service.stale_backends(virtual_service).len())
        }
        other => matches!(other, MarkTarget::Nothing),
    };
    let is_proven = assigned.is_some()
        || live.is_some_and(|live| marks.iter().take(16).all(|&mark| mark == live || is_dead(mark)));
    let effect = match live {
        Some(live) if live == winner => {
            "none yet, since the live mark comes last; the other takes over if this rule is written again"
                .into()
        }
        Some(live) => format!(
            "connections to {subject} through this node fail or reach the wrong service; the live mark, {}, gets none",
            format_mark(live)
        ),
        None => format!(
            "connections to {subject} through this node fail if the mark that wins is of a service that is gone"
        ),
    };

    let mut evidence = Vec::<Location<'a>>::from_iter(claims.iter().map(|claim| claim.at).take(4));
    if let MarkTarget::VirtualService(virtual_service) = mark_target(winner) {
        evidence.extend(
            [virtual_service.at]
                .into_iter()
                .chain(virtual_service.backends.iter().map(|backend| backend.at).take(4)),
        );
    }
    evidence.extend(desired.iter().flat_map(|service| {
        service.tasks.iter().map(|(_, source)| source.at).chain(service.replicas.map(|(_, source)| source.at))
    }));
    let caveat = (!is_proven).then(|| {
        "# if it is the stale one; `docker network inspect -v` shows the live one as LocalLBIndex".to_owned()
    });
    let stale = marks.iter().take(8).filter(|&&mark| live.map_or(mark == winner, |live| mark != live));
    let fix = caveat.into_iter().chain(stale.map(|&mark| delete_command(checker, last, mark))).collect();
    checker.add_finding(Rule::OneOwnerForAPort, summary, evidence, effect, fix);
}

fn describe(mark_target: MarkTarget<'_, '_>, desired: Option<&DesiredService<'_, '_>>) -> String {
    let of = desired.and_then(|service| Some((service.name, service.size()?)));
    let MarkTarget::VirtualService(virtual_service) = mark_target else {
        let service =
            of.map_or(String::new(), |(name, size)| format!("; {name} has {}", counted(size, "task")));
        return format!(
            "{}{service}",
            if matches!(mark_target, MarkTarget::Nothing) { "; IPVS has no service for it" } else { "" }
        );
    };
    let count = virtual_service.weighted().count();
    let stale_backends = desired.map_or(0, |service| service.stale_backends(virtual_service).len());
    let hosts = if count > 0 {
        format!(" ({})", some(virtual_service.weighted().map(|backend| backend.host)))
    } else {
        String::new()
    };
    match of {
        Some((name, size)) if stale_backends > 0 && stale_backends == count => {
            format!(
                "; its {}{hosts} {} no task of {name}, which has {size}",
                counted(count, "backend"),
                if count == 1 { "is" } else { "are" }
            )
        }
        Some((name, size)) => {
            format!("; it has {}{hosts}, and {name} has {}", counted(count, "backend"), counted(size, "task"))
        }
        None => format!("; it has {}{hosts}", counted(count, "backend")),
    }
}

/// The command that removes a claim's rule for this mark.
pub fn delete_command<'a>(checker: &Checker<'_, 'a>, claim: &Claim<'a>, mark: u32) -> String {
    let chain = quoted(claim.chain.unwrap_or(if claim.port.is_some() { "PREROUTING" } else { "INPUT" }));
    let program = checker.facts.listing(claim.at).program.unwrap_or("iptables");
    checker.in_balancer(
        claim.at,
        &format!("{program} -t mangle -D {chain}{} -j MARK --set-mark {mark:#x}", conditions(claim)),
    )
}

fn conditions(claim: &Claim<'_>) -> String {
    let destination = claim.destination.map(|host| format!(" -d {}", quoted(&host.to_string())));
    destination
        .into_iter()
        .chain(
            claim
                .port
                .map(|(port, protocol)| format!(" -p {protocol} --dport {}", quoted(&port.to_string()))),
        )
        .collect()
}
