//! `docker service ls` and `docker service ps`.

use selvedge_model::Protocol;

use super::Line;
use crate::facts::{Location, Service, Task, Tool};

const STATES: [&str; 14] = [
    "New",
    "Pending",
    "Assigned",
    "Accepted",
    "Preparing",
    "Ready",
    "Starting",
    "Running",
    "Complete",
    "Shutdown",
    "Failed",
    "Rejected",
    "Remove",
    "Orphaned",
];

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    match words {
        ["ID", "NAME", "MODE", "REPLICAS", ..] if !words.contains(&"PORTS") => {
            Some(Line::Incomplete(Tool::ServiceLs))
        }
        ["ID", "NAME", "MODE", "REPLICAS", ..] | ["ID", "NAME", "REPLICAS", ..] => {
            Some(Line::Header(Tool::ServiceLs))
        }
        ["ID", "NAME", "IMAGE", "NODE", "DESIRED", ..] => Some(Line::Header(Tool::ServicePs)),
        [id, name, "replicated" | "global", rest @ ..] if is_id(id) => {
            let (running, desired) = rest.iter().take(2).find_map(|word| word.split_once('/'))?;
            let replicas = Some((running.parse().ok()?, desired.parse().ok()?));
            let ports = at.text.split([' ', ',', '\t']).filter(|word| word.starts_with('*')).map(published);
            Some(ports.collect::<Option<_>>().map_or(Line::Incomplete(Tool::ServiceLs), |ports| {
                Line::Service(Service { at, name, ports, replicas, mark: None, address: None, tasks: None })
            }))
        }
        // Docker 1.12 lists no ports.
        [id, _, replicas, _, ..]
            if is_id(id) && replicas.split('/').map(str::parse::<u32>).filter(Result::is_ok).count() == 2 =>
        {
            Some(Line::Other(Tool::ServiceLs))
        }
        // The earlier tasks of a slot are indented.
        [id, "\\_" | "_", name, rest @ ..] | [id, name, rest @ ..] if is_id(id) && name.contains('.') => {
            let states =
                rest.windows(2).take(3).find(|pair| pair.iter().all(|word| STATES.contains(word)))?;
            let is_stopping = states.iter().any(|state| STATES[8..].contains(state));
            Some(Line::Task(Task { at, id, name, is_stopping }))
        }
        _ => None,
    }
}

fn is_id(word: &str) -> bool {
    (12..=25).contains(&word.len())
        && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

/// `*:8000-8001->80/tcp`
fn published(word: &str) -> Option<(u16, u16, Option<Protocol>)> {
    let (ports, target) = word.strip_prefix("*:")?.split_once("->")?;
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    Some((first.parse().ok()?, last.parse().ok()?, Some(target.split_once('/')?.1.parse().ok()?)))
}
