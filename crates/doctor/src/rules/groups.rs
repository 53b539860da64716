//! Checks Open vSwitch: each port leads to one group, and every flow leads to a group that has a usable bucket.

use std::{collections::HashMap, fmt};

use selvedge_model::words::some;

use super::{Checker, grouped};
use crate::{
    Rule,
    facts::{Flow, Tool},
    report::quoted,
};

pub fn check(checker: &mut Checker<'_, '_>) {
    let facts = checker.facts;
    let groups =
        HashMap::<_, _>::from_iter(facts.groups.iter().map(|group| ((group.at.listing, group.id), group)));
    for flows in grouped(facts.flows.iter().map(|flow| (flow.at.listing, flow))) {
        let listings = checker.related_listings(flows[0].at.listing, Tool::Groups);
        let on_node = checker.on_node(flows[0].at);
        let is_complete = listings.iter().any(|&index| facts.listings[index].is_complete());
        let mut missing = Vec::new();
        let mut empty = Vec::new();
        for &flow in &flows {
            match listings.iter().find_map(|&index| groups.get(&(index, flow.group))) {
                Some(group) if group.buckets == Some(0) => empty.push((flow, group.at)),
                Some(_) => {}
                None if is_complete => missing.push(flow),
                None => {
                    checker.report.note("some flows cannot be checked without the complete `ovs-ofctl dump-groups` of their bridge");
                    continue;
                }
            }
            checker.report.count(Rule::LeadsToABackend);
        }
        let fix = || {
            vec!["# restart the program that writes these flows, and read its log for a group that was refused".to_owned()]
        };
        if !missing.is_empty() {
            let (subjects, ids) =
                (some(missing.iter().map(|flow| subject(flow))), some(missing.iter().map(|flow| flow.group)));
            let summary =
                format!("the flow for {subjects}{on_node} leads to group {ids}, which does not exist");
            let effect = if missing.len() > 1 && missing.len() == flows.len() {
                "every service is down; the groups are all lost when one is too big for an OpenFlow message of 64 KiB"
            } else {
                "its packets are dropped"
            };
            checker.add_finding(
                Rule::LeadsToABackend,
                summary,
                missing.iter().map(|flow| flow.at),
                effect,
                fix(),
            );
        }
        for (flow, group) in empty {
            let summary = format!(
                "the flow for {}{on_node} leads to group {}, which has no usable bucket",
                subject(flow),
                flow.group
            );
            let fix = [vec!["# if the service has a ready endpoint:".into()], fix()].concat();
            checker.add_finding(
                Rule::LeadsToABackend,
                summary,
                [flow.at, group],
                "its packets are dropped",
                fix,
            );
        }
    }
    owners(checker);
}

fn owners(checker: &mut Checker<'_, '_>) {
    let of_ports = checker.facts.flows.iter().filter(|flow| flow.fields.contains("tp_dst="));
    for mut flows in grouped(of_ports.map(|flow| ((flow.at.listing, flow.table, flow.fields), flow))) {
        checker.report.count(Rule::OneOwnerForAPort);
        flows.sort_by_key(|flow| std::cmp::Reverse(flow.priority));
        // Two flows with the same priority are the same flow, dumped at different times.
        if let Some(loser) =
            flows.iter().find(|flow| flow.group != flows[0].group && flow.priority != flows[0].priority)
        {
            let Flow { at, table, priority, fields, group } = *flows[0];
            let summary = format!(
                "{}{} has flows to more than one group; the one of priority {priority}, to group {group}, wins",
                subject(flows[0]),
                checker.on_node(at)
            );
            let (bridge, flow) = (
                quoted(checker.scope(at).sandbox.unwrap_or("br-int")),
                quoted(&format!("table={table},priority={priority},{fields}")),
            );
            let fix = vec![
                "# if it is the stale one:".into(),
                format!("ovs-ofctl --strict del-flows {bridge} {flow}"),
            ];
            checker.add_finding(
                Rule::OneOwnerForAPort,
                summary,
                flows.iter().map(|flow| flow.at),
                format!("group {} gets no connection", loser.group),
                fix,
            );
        }
    }
}

/// What a flow matches, as far as its fields say. The parts are kept as `ovs-ofctl` prints them, since they may have masks.
enum Subject<'a> {
    Frontend { address: Option<&'a str>, port: &'a str, protocol: &'a str },
    Table(&'a str),
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Frontend { address: Some(address), port, protocol } => {
                write!(f, "{address}:{port}/{protocol}")
            }
            Self::Frontend { address: None, port, protocol } => write!(f, "{port}/{protocol}"),
            Self::Table(table) => write!(f, "table {table}"),
        }
    }
}

fn subject<'a>(flow: &Flow<'a>) -> Subject<'a> {
    let value = |name| flow.fields.split(',').find_map(|field| field.strip_prefix(name));
    let protocol =
        flow.fields.split(',').find(|field| ["tcp", "udp", "sctp"].contains(&field.trim_end_matches('6')));
    match (value("nw_dst=").or(value("ipv6_dst=")), value("tp_dst="), protocol) {
        (address, Some(port), Some(protocol)) => Subject::Frontend { address, port, protocol },
        _ => Subject::Table(flow.table),
    }
}
