//! Checks that every mark leads to an IPVS service with the right backends, and that a stopping task has weight 0.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use selvedge_model::words::{counted, some};

use super::{
    Checker, OnNode, grouped,
    marks::delete_command,
    swarm::{DesiredService, MarkTarget, Swarm, format_mark},
};
use crate::{
    Rule,
    facts::{Backend, Claim, FIRST_MARK, Host, Owner, Port, Subject, Tool, VirtualService},
    report::{advice, quoted},
};

/// `contested` has the lines of the claims that were already reported as conflicting.
pub fn check<'a>(checker: &mut Checker<'_, 'a>, swarm: &Swarm<'_, 'a>, contested: &HashSet<(usize, usize)>) {
    let reported = check_stopping_tasks(checker, swarm);
    let mut compared = HashSet::new();
    let marked =
        checker.facts.claims.iter().filter(|claim| !contested.contains(&(claim.at.listing, claim.at.line)));
    let marked = marked.filter_map(|claim| {
        if let Owner::Mark(mark @ FIRST_MARK..) = claim.owner {
            Some(((claim.at.listing, mark), (mark, claim)))
        } else {
            None
        }
    });
    for claims in grouped(marked) {
        let (mark, claim) = claims[0];
        let mark_target = swarm.mark_target(checker, claim.at.listing, mark);
        let subject = Marked {
            subjects: claims.iter().map(|(_, claim)| claim.subject()).collect(),
            on_node: checker.on_node(claim.at),
        };
        let desired = claims.iter().take(8).find_map(|(_, claim)| swarm.desired(checker, claim));
        let force_update = force_update(
            desired
                .as_ref()
                .map(|service| service.name)
                .or(swarm.service_with_mark(checker.scope(claim.at).node, mark).map(|service| service.name)),
        );
        let evidence = claims.iter().take(4).map(|(_, claim)| claim.at);
        let effect = "connections through this node are refused, or time out";
        match mark_target {
            MarkTarget::Unknown => {
                checker.report.note(
                    "some marks cannot be checked without the complete `ipvsadm -ln` of their namespace",
                );
                continue;
            }
            MarkTarget::Nothing => {
                let summary = format!("the mark of {subject}, {}, has no service in IPVS", format_mark(mark));
                let fix = [
                    force_update,
                    vec!["# or, if its service is gone:".into(), delete_command(checker, claim, mark)],
                ]
                .concat();
                checker.add_finding(Rule::LeadsToABackend, summary, evidence, effect, fix);
            }
            MarkTarget::VirtualService(virtual_service) if virtual_service.weighted().next().is_none() => {
                let is_scaled_to_zero =
                    desired.iter().any(|service| service.replicas.is_some_and(|(replicas, _)| replicas == 0));
                if is_scaled_to_zero || virtual_service.has_weight(checker.facts).is_none() {
                    continue;
                }
                let summary = format!(
                    "the mark of {subject}, {}, leads to no backend that has weight",
                    format_mark(mark)
                );
                let evidence = evidence
                    .chain([virtual_service.at])
                    .chain(virtual_service.backends.iter().map(|backend| backend.at));
                checker.add_finding(Rule::LeadsToABackend, summary, evidence, effect, force_update);
            }
            MarkTarget::VirtualService(virtual_service) => {
                if let Some(desired) = desired
                    && compared.insert((virtual_service.at.listing, mark, desired.name))
                {
                    compare_with_tasks(checker, &subject, virtual_service, &desired, &reported);
                }
            }
        }
        checker.report.count(Rule::LeadsToABackend);
    }
    check_unmarked_ports(checker);
}

/// The ports and addresses that share one mark on a node.
struct Marked<'a> {
    subjects: Vec<Subject<'a>>,
    on_node: OnNode<'a>,
}

impl fmt::Display for Marked<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", some(&self.subjects), self.on_node)
    }
}

fn force_update(service: Option<&str>) -> Vec<String> {
    let command = |name| format!("docker service update --force {name}");
    vec![service.map_or_else(|| advice(command("SERVICE".into())), |name| command(quoted(name)))]
}

fn compare_with_tasks<'a>(
    checker: &mut Checker<'_, 'a>,
    subject: &Marked<'a>,
    virtual_service: &VirtualService<'a>,
    desired: &DesiredService<'_, 'a>,
    reported: &HashSet<Host<'a>>,
) {
    let name = desired.name;
    let count = virtual_service.weighted().count();
    let stale_backends = desired.stale_backends(virtual_service);
    if virtual_service.weighted().any(|backend| reported.contains(&backend.host)) {
        return;
    }
    if let Some((tasks, source)) = &desired.tasks {
        let has =
            HashSet::<_>::from_iter(virtual_service.backends.iter().map(|backend| backend.host.address()));
        let mut missing = Vec::from_iter(tasks.iter().filter(|&&task| !has.contains(&Some(task))));
        missing.sort();
        if !stale_backends.is_empty() {
            let summary = format!(
                "{subject} leads to {}, which no task of {name} has",
                some(stale_backends.iter().map(|backend| backend.host))
            );
            let fix = stale_backends
                .iter()
                .take(8)
                .map(|backend| zero_weight_command(checker, virtual_service, backend))
                .collect();
            let effect = format!(
                "{} in {count} connections through this node fail, or reach another container",
                stale_backends.len()
            );
            checker.add_finding(
                Rule::LeadsToABackend,
                summary,
                stale_backends.iter().take(8).map(|backend| backend.at).chain([source.at]),
                effect,
                fix,
            );
        } else if !missing.is_empty()
            && !has.contains(&None)
            && checker.facts.listing(virtual_service.at).is_complete()
        {
            let summary = format!(
                "{subject} does not lead to {} of {name}, at {}",
                counted(missing.len(), "task"),
                some(missing)
            );
            checker.add_finding(
                Rule::LeadsToABackend,
                summary,
                [virtual_service.at, source.at],
                "they get no connection through this node",
                force_update(Some(name)),
            );
        }
    } else if let Some((replicas, source)) = desired.replicas {
        checker.report.count(Rule::NoWeightWhileStopping);
        if count > replicas {
            let summary = format!(
                "{subject} leads to {} with weight, and {name} has {}",
                counted(count, "backend"),
                counted(replicas, "replica")
            );
            let effect =
                format!("{} in {count} connections go to a task that is stopping or gone", count - replicas);
            let fix = vec![advice(
                "add the output of `docker network inspect -v ingress`, which shows the live tasks",
            )];
            checker.add_finding(
                Rule::NoWeightWhileStopping,
                summary,
                [source.at, virtual_service.at]
                    .into_iter()
                    .chain(virtual_service.weighted().map(|backend| backend.at)),
                effect,
                fix,
            );
        }
    }
}

fn zero_weight_command<'a>(
    checker: &Checker<'_, 'a>,
    virtual_service: &VirtualService<'a>,
    backend: &Backend<'a>,
) -> String {
    let Some(mark) = virtual_service.mark else { return advice("set its weight to 0 with `ipvsadm -e`") };
    let host = quoted(&backend.host.to_string());
    checker.in_balancer(backend.at, &format!("ipvsadm -e -f {mark} -r {host} -m -w 0"))
}

/// Reports backends that still have weight although their task is stopping, and returns their hosts.
fn check_stopping_tasks<'a>(checker: &mut Checker<'_, 'a>, swarm: &Swarm<'_, 'a>) -> HashSet<Host<'a>> {
    let all = checker.facts.virtual_services.iter().flat_map(|virtual_service| {
        virtual_service.backends.iter().map(move |backend| (backend.host, (virtual_service, backend)))
    });
    let mut reported = HashSet::new();
    for same in grouped(all) {
        let host = same[0].1.host;
        let node = |backend: &Backend<'a>| checker.facts.listing(backend.at).scope.node;
        let task = match host {
            Host::Address(address) => swarm.stopping.get(&address).map(|&(task, at)| (task, Some(at))),
            Host::Name(name) => {
                swarm.task_named(name).filter(|task| task.is_stopping).map(|task| (task, None))
            }
        };
        // Docker sets a stopping task's weight to 0 on every node. Two listings of the same node were taken at
        // different times, so they are not compared.
        let drained = Vec::from_iter(
            same.iter()
                .filter(|(virtual_service, backend)| backend.weight == 0 && virtual_service.mark.is_some())
                .map(|&(_, backend)| backend),
        );
        let drained_nodes = HashSet::<_>::from_iter(drained.iter().map(|backend| node(backend)));
        let lagging = Vec::from_iter(
            same.iter().filter(|(_, backend)| backend.weight > 0 && !drained_nodes.contains(&node(backend))),
        );
        if !swarm.tasks.is_empty() && !checker.facts.endpoints.is_empty()
            || same.iter().any(|(_, backend)| node(backend) != node(same[0].1))
        {
            checker.report.count(Rule::NoWeightWhileStopping);
        }
        for &&(virtual_service, backend) in
            lagging.iter().filter(|_| task.is_some() || !drained.is_empty()).take(64)
        {
            let (reason, evidence) = match task {
                Some((task, at)) => (
                    format!("its task, {}, is stopping", task.name),
                    Vec::from_iter(at.into_iter().chain([task.at])),
                ),
                None => (
                    format!("it has none{}, so its task is stopping", checker.place(drained[0].at)),
                    drained.iter().take(3).map(|backend| backend.at).collect(),
                ),
            };
            let summary =
                format!("{host} has weight {}{}, and {reason}", backend.weight, checker.on_node(backend.at));
            let effect = "it gets new connections through this node until it is removed, and they fail once its process has ended";
            let fix = vec![zero_weight_command(checker, virtual_service, backend)];
            checker.add_finding(
                Rule::NoWeightWhileStopping,
                summary,
                [backend.at].into_iter().chain(evidence),
                effect,
                fix,
            );
            reported.insert(host);
        }
    }
    reported
}

/// Reports each published port of a running service that has no mark on a node that marks other ports.
fn check_unmarked_ports(checker: &mut Checker<'_, '_>) {
    let facts = checker.facts;
    let is_port_mark =
        |claim: &&Claim<'_>| matches!(claim.owner, Owner::Mark(FIRST_MARK..)) && claim.port.is_some();
    let running =
        facts.services.iter().filter(|service| service.replicas.is_some_and(|(running, _)| running > 0));
    let desired = running.flat_map(|service| {
        service
            .ports
            .iter()
            .filter_map(move |&(first, _, protocol)| Some(((Port::Number(first), protocol?), service)))
    });
    let desired = Vec::from_iter(
        grouped(desired.map(|(port, service)| (port, (port, service)))).into_iter().map(|same| same[0]),
    );
    let marked = facts.claims.iter().filter(is_port_mark).map(|claim| (claim.at.listing, claim));
    for claims in grouped(marked).into_iter().take(2000) {
        let listing = facts.listing(claims[0].at);
        let at = claims[0].at;
        let has = HashMap::<_, _>::from_iter(claims.iter().filter_map(|claim| Some((claim.port?, claim))));
        let has_names = has.keys().any(|(port, _)| matches!(port, Port::Name(_)));
        // An excerpt may still have its header, so only a listing that follows its command is trusted to be complete.
        if listing.is_complete()
            && listing.has_clear_bounds
            && !has_names
            && !checker.related_listings(at.listing, Tool::Ipvs).is_empty()
        {
            for &((port, protocol), service) in
                desired.iter().filter(|(port, _)| !has.contains_key(port)).take(20)
            {
                let summary =
                    format!("{port}/{protocol} of {} has no mark{}", service.name, checker.on_node(at));
                checker.add_finding(
                    Rule::LeadsToABackend,
                    summary,
                    [service.at],
                    "connections through this node are refused",
                    force_update(Some(service.name)),
                );
            }
        }
    }
}
