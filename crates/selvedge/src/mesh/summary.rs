//! Summarises a mesh's results in a few sentences, and merges the failures that have a common cause.

use std::collections::BTreeMap;

use selvedge_model::words::{counted, some};

use super::grid::{Cell, Grid};
use crate::output::milliseconds;

pub fn overview(grid: &Grid<'_>) -> String {
    let nodes = counted(grid.size(), "node");
    let times = grid.times(grid.pairs());
    let slowest = grid
        .pairs()
        .filter(|&(from, to)| Some(grid.cell(from, to)) == times.last().copied().map(Cell::Works))
        .last();
    let Some((from, to)) = slowest else { return nodes };
    let [median, most] = [times.len() / 2, times.len() - 1].map(|index| milliseconds(times[index].into()));
    format!(
        "{nodes}; round-trip time: median {median} ms, maximum {most} ms ({} to {})",
        grid.name(from),
        grid.name(to)
    )
}

/// None if no pair is encrypted.
pub fn encryption(grid: &Grid<'_>) -> Option<String> {
    let rows = grid.mesh.nodes.iter();
    let pairs = rows.flat_map(|row| {
        row.paths.chunk_by(|one, other| one.to == other.to).map(move |paths| (&row.node, &paths[0]))
    });
    let (encrypted, others): (Vec<_>, Vec<_>) = pairs.partition(|(_, path)| path.encryption.encrypted);
    let oldest =
        encrypted.iter().max_by_key(|(_, path)| path.encryption.handshake_seconds.unwrap_or(u64::MAX));
    let (from, oldest) = oldest?;
    let handshake = match oldest.encryption.handshake_seconds {
        Some(seconds) => format!("the oldest handshake was {seconds} s ago"),
        None => format!("{from} has had no handshake with {}", oldest.to),
    };
    Some(if others.is_empty() {
        format!("on every pair; {handshake}")
    } else {
        format!(
            "not from {}; {handshake}",
            some(others.iter().map(|(from, path)| format!("{from} to {}", path.to)))
        )
    })
}

pub fn result(grid: &Grid<'_>, faults: &[String]) -> String {
    let measured = if grid.pairs().any(|(from, to)| grid.cell(from, to) == Cell::Unknown) {
        " that was measured"
    } else {
        ""
    };
    match () {
        () if grid.size() == 1 => "there is no other node".into(),
        () if grid.times(grid.pairs()).is_empty() => format!("no pair{measured} works"),
        () if faults.is_empty() => format!("every pair{measured} works"),
        () => format!("every other pair{measured} works"),
    }
}

pub fn unchecked(grid: &Grid<'_>) -> Vec<String> {
    let rows = &grid.mesh.nodes;
    let unreachable = Vec::from_iter(rows.iter().filter_map(|row| Some((&row.node, row.error.as_ref()?))));
    let mut all = Vec::from_iter(
        unreachable.iter().take(3).map(|(node, error)| format!("the paths from {node}: {error}")),
    );
    all.extend(
        unreachable
            .get(3..)
            .filter(|rest| !rest.is_empty())
            .map(|rest| format!("the paths from {}", some(rest.iter().map(|(node, _)| node)))),
    );
    let is_unknown =
        |&(from, to): &(usize, usize)| grid.cell(from, to) == Cell::Unknown && rows[from].error.is_none();
    let not_peers = grid.pairs().filter(is_unknown).count();
    all.extend((not_peers > 0).then(|| {
        format!("{} to nodes that the source node does not have as peers", counted(not_peers, "path"))
    }));
    let without_icmp = rows
        .iter()
        .flat_map(|row| &row.paths)
        .filter(|path| path.round_trip_microseconds.is_some() && path.full_size.is_none())
        .count();
    all.extend(
        (without_icmp > 0).then(|| {
            format!("full-size packets on {}, where ICMP is blocked", counted(without_icmp, "path"))
        }),
    );
    all.extend(grid.mesh.unchecked.iter().cloned());
    all
}

pub fn faults(grid: &Grid<'_>) -> Vec<String> {
    let size = grid.size();
    let mut faults = Vec::new();
    let both_ways = |one, other| [grid.cell(one, other), grid.cell(other, one)];
    let components = components(grid);
    let mut members = BTreeMap::<_, Vec<_>>::new();
    for (node, &component) in components.iter().enumerate() {
        members.entry(component).or_default().push(node);
    }
    let largest = members.iter().rev().max_by_key(|(_, nodes)| nodes.len()).map(|(&component, _)| component);
    let mut is_reported = vec![false; size];
    for (_, nodes) in members.iter().filter(|&(&component, _)| size > 2 && Some(component) != largest) {
        if nodes.iter().any(|&node| (0..size).any(|other| both_ways(node, other).contains(&Cell::Fails))) {
            for &node in nodes {
                is_reported[node] = true;
            }
            faults.push(match Vec::from_iter(nodes.iter().map(|&node| grid.name(node)))[..] {
                [name] => format!("no node reaches {name}"),
                ref names => format!(
                    "{} are cut off from the other {}",
                    some(names),
                    counted(size - names.len(), "node")
                ),
            });
        }
    }
    let loses_all = |node| {
        let cells = || (0..size).flat_map(|other| both_ways(node, other));
        cells().filter(|&cell| cell == Cell::SmallOnly).count() > 2
            && !cells().any(|cell| matches!(cell, Cell::Works(_)))
    };
    let has_mtu_fault = Vec::from_iter((0..size).map(loses_all));
    faults.extend(
        (0..size).filter(|&node| has_mtu_fault[node]).map(|node| {
            format!("{} loses full-size packets with every node that it reaches", grid.name(node))
        }),
    );

    for (cell, what) in [(Cell::Fails, "fails"), (Cell::SmallOnly, "loses full-size packets")] {
        let is_new = |one: usize, other: usize| match cell {
            Cell::Fails => components[one] == components[other] || !(is_reported[one] || is_reported[other]),
            _ => !has_mtu_fault[one] && !has_mtu_fault[other],
        };
        for from in 0..size {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for to in (0..size).filter(|&to| grid.cell(from, to) == cell && is_new(from, to)) {
                let is_mutual =
                    grid.cell(to, from) == cell && grid.only_in(to, from) == grid.only_in(from, to);
                if !is_mutual || from < to {
                    groups.entry((is_mutual, grid.only_in(from, to))).or_default().push(grid.name(to));
                }
            }
            faults.extend(groups.into_iter().map(|((is_mutual, family), names)| {
                let family = family.map_or(String::new(), |family| format!(" over {family}"));
                format!(
                    "{} {} {} {what}{family}",
                    grid.name(from),
                    if is_mutual { '↔' } else { '→' },
                    some(&names)
                )
            }));
        }
    }
    faults
}

/// Finds the connected components. Returns, for each node, the lowest-numbered node of its component.
fn components(grid: &Grid<'_>) -> Vec<usize> {
    let passes = |from, to| {
        matches!(grid.cell(from, to), Cell::Works(_) | Cell::SmallOnly) || grid.only_in(from, to).is_some()
    };
    let mut components = vec![usize::MAX; grid.size()];
    for first in 0..grid.size() {
        let mut open = vec![first];
        while let Some(node) = open.pop() {
            if components[node] == usize::MAX {
                components[node] = first;
                open.extend((0..grid.size()).filter(|&other| {
                    components[other] == usize::MAX && (passes(node, other) || passes(other, node))
                }));
            }
        }
    }
    components
}
