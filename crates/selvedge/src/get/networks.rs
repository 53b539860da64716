//! `selvedge get networks`. The server stores no networks, so they are derived from the workloads.

use std::collections::{BTreeMap, BTreeSet};

use selvedge_model::{
    NetworkName, NodeName,
    words::{quoted, some},
};
use selvedge_protocol::call::View;
use serde::Serialize;

use crate::output::table;

#[derive(Default, Serialize)]
pub struct NetworkRow<'a> {
    /// Whether the network is internal for all of its workloads.
    internal: bool,
    nodes: BTreeSet<&'a NodeName>,
    workloads: Vec<&'a str>,
    problems: Vec<String>,
    /// The nodes on which it was not created as internal.
    #[serde(skip)]
    open_on: BTreeSet<&'a NodeName>,
    #[serde(skip)]
    is_internal_somewhere: bool,
}

pub fn rows(view: &View) -> BTreeMap<&NetworkName, NetworkRow<'_>> {
    let mut rows = BTreeMap::<_, NetworkRow<'_>>::new();
    for (node, _, record) in &view.workloads {
        let network = &record.workload.network;
        let row = rows.entry(&network.name).or_default();
        row.nodes.insert(node);
        row.workloads.push(&record.workload.name);
        if network.is_internal {
            row.is_internal_somewhere = true;
        } else {
            row.open_on.insert(node);
        }
    }
    for (name, row) in &mut rows {
        row.workloads.sort();
        row.internal = row.open_on.is_empty();
        if row.is_internal_somewhere && !row.internal {
            row.problems.push(format!(
                "network {} is not internal on {}, so its workloads there have a way out; recreate it there",
                quoted(name.as_str()),
                some(&row.open_on)
            ));
        }
    }
    rows
}

pub fn text(rows: &BTreeMap<&NetworkName, NetworkRow<'_>>) -> String {
    let cells = |(name, row): (&&NetworkName, &NetworkRow<'_>)| {
        let internal = match (row.internal, row.is_internal_somewhere) {
            (true, _) => "yes",
            (false, true) => "partly",
            (false, false) => "no",
        };
        vec![name.to_string(), internal.into(), some(&row.nodes), row.workloads.len().to_string()]
    };
    let problems: String =
        rows.values().flat_map(|row| &row.problems).map(|line| format!("\n{line}")).collect();
    format!("{}\n{problems}", table(["NAME", "INTERNAL", "NODES", "WORKLOADS"], rows.iter().map(cells)))
}
