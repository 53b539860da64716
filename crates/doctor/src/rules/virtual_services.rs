//! Checks virtual services by themselves: each has a backend with weight, and no task of a Swarm is in two.

use std::collections::HashSet;

use selvedge_model::words::some;

use super::{Checker, grouped, swarm::format_mark};
use crate::{
    Rule,
    facts::{FIRST_MARK, Owner, VirtualService},
    report::advice,
};

/// `contested` has the lines of the claims that were already reported as conflicting.
pub fn check(checker: &mut Checker<'_, '_>, contested: &HashSet<(usize, usize)>) {
    check_weights(checker);
    check_shared_backends(checker, contested);
}

fn name(service: &VirtualService<'_>) -> Option<String> {
    let by_mark = || service.mark.map(|mark| format!("mark {}", format_mark(mark)));
    service.frontend.map(|frontend| frontend.to_string()).or_else(by_mark)
}

fn check_weights(checker: &mut Checker<'_, '_>) {
    let facts = checker.facts;
    // Where the marks are known, `backends` follows them, and a service that no mark leads to is harmless.
    let marks = facts.claims.iter().filter(|claim| matches!(claim.owner, Owner::Mark(_)));
    let nodes_with_marks = HashSet::<_>::from_iter(marks.map(|claim| checker.scope(claim.at).node));
    let mut empty = Vec::new();
    for service in &facts.virtual_services {
        if service.mark.is_some() && nodes_with_marks.contains(&checker.scope(service.at).node) {
            continue;
        }
        match (service.has_weight(facts), name(service)) {
            (Some(true), _) => checker.report.count(Rule::LeadsToABackend),
            (Some(false), Some(name)) => {
                checker.report.count(Rule::LeadsToABackend);
                empty.push((service.at.listing, (service, name)));
            }
            (None, Some(name)) => checker
                .report
                .skip(format!("{name} shows no backend with weight, but its listing is not complete")),
            (_, None) => {}
        }
    }
    for services in grouped(empty) {
        let names = some(services.iter().map(|(_, name)| name));
        let summary = format!("no backend has weight for {names}{}", checker.on_node(services[0].0.at));
        let evidence = services.iter().flat_map(|(service, _)| {
            [service.at].into_iter().chain(service.backends.iter().take(3).map(|backend| backend.at))
        });
        let effect = "new connections through this node fail; that is intended for a service that is scaled to zero, or that keeps traffic on the node";
        let fix =
            advice("make one of its pods or tasks ready; if one is, read the log of kube-proxy or dockerd");
        checker.add_finding(Rule::LeadsToABackend, summary, evidence, effect, vec![fix]);
    }
}

/// A pod may be in many services, so this applies only to Docker's marks.
fn check_shared_backends(checker: &mut Checker<'_, '_>, contested: &HashSet<(usize, usize)>) {
    let facts = checker.facts;
    let claims = facts.claims.iter().filter(|claim| contested.contains(&(claim.at.listing, claim.at.line)));
    let reported = HashSet::<_>::from_iter(claims.map(|claim| (checker.scope(claim.at).node, claim.owner)));
    let services = facts.virtual_services.iter().filter_map(|service| {
        let mark = service.mark.filter(|&mark| mark >= FIRST_MARK)?;
        (!reported.contains(&(facts.listing(service.at).scope.node, Owner::Mark(mark))))
            .then_some((mark, service))
    });
    let backends = services.flat_map(|(mark, service)| {
        // ipvsadm truncates host names, so only addresses are compared.
        let addresses = service.weighted().filter_map(|backend| Some((backend.host.address()?, backend.at)));
        addresses.map(move |(address, at)| ((at.listing, address), (address, mark, at)))
    });
    for same in grouped(backends) {
        checker.report.count(Rule::OneServiceForATask);
        let (address, mark, at) = same[0];
        if let Some(&(_, other, other_at)) = same.iter().find(|&&(_, other, _)| other != mark) {
            let [mark, other] = [mark, other].map(format_mark);
            let summary = format!(
                "{address}{} is a backend of two services, marks {mark} and {other}",
                checker.on_node(at)
            );
            let effect =
                "its address was reused, so some connections to one service reach a task of the other";
            let fix = advice("add the output of `docker network inspect -v`, which shows whose task it is");
            checker.add_finding(Rule::OneServiceForATask, summary, [at, other_at], effect, vec![fix]);
        }
    }
}
