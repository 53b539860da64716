//! Flows as lines for a terminal.

use selvedge_api::{
    Hostnames,
    flows::{Connection, End, Flow, Outcome},
};

use super::time;
use crate::output::{self, list, printable};

pub fn name(end: &End, hostnames: &Hostnames) -> String {
    match (&end.workload, &end.node) {
        (Some(workload), _) => workload.name.clone(),
        (None, Some(node)) if end.is_node => format!("node {}", hostnames.of(node)),
        _ => end.address.to_string(),
    }
}

/// `5432/tcp`, or `icmp`.
pub fn port(Connection { port, protocol, .. }: &Connection) -> String {
    port.map_or(protocol.clone(), |port| format!("{port}/{protocol}"))
}

pub fn outcome(Connection { outcome, reason, .. }: &Connection) -> String {
    let word = match outcome {
        Outcome::Forwarded => "forwarded",
        Outcome::WouldBeDenied => "would be denied",
        Outcome::Denied => "denied",
        Outcome::Refused => "refused",
    };
    reason.as_ref().map_or(word.into(), |reason| format!("{word}: {reason}"))
}

fn cells(Flow { connection, last, count, .. }: &Flow, hostnames: &Hostnames) -> [String; 7] {
    let called = connection.frontend.map(|frontend| frontend.port()).or(connection.port).unwrap_or(0);
    let service = connection.service.as_ref().map(|service| format!("{service}:{called}"));
    [
        time(*last),
        name(&connection.client, hostnames),
        name(&connection.destination, hostnames),
        port(connection),
        list(service.or(connection.frontend.map(|frontend| frontend.to_string()))),
        count.to_string(),
        outcome(connection),
    ]
}

pub fn table(flows: &[Flow], hostnames: &Hostnames) -> String {
    let heading = ["LAST SEEN", "CLIENT", "DESTINATION", "PORT", "SERVICE", "COUNT", "OUTCOME"];
    output::table(heading, flows.iter().map(|flow| cells(flow, hostnames).into()))
}

pub fn line(flow: &Flow, hostnames: &Hostnames) -> String {
    let [time, client, destination, port, service, count, outcome] = cells(flow, hostnames);
    let service = if service == "-" { String::new() } else { format!(" via {service}") };
    let count = if flow.count > 1 { format!(" ({count} times)") } else { String::new() };
    printable(&format!("{time}  {client} -> {destination} {port}{service}{count}  {outcome}"))
}
