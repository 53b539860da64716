//! Asks every node for its paths.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use selvedge_model::{MESH_PORT, NodeName};

use super::{
    fetch::fetch_paths,
    members::Members,
    report::{Mesh, Path, Row},
};

/// How many nodes measure at the same time.
const CONCURRENCY: usize = 24;
/// How many other nodes are asked to relay for a node that this one cannot reach.
const RELAYS: usize = 2;

/// Calls `on_answer` for each node that has answered or failed to.
pub async fn gather(members: Members, on_answer: impl Fn()) -> Mesh {
    let in_overlay = members.iter().filter(|(_, member)| !member.gateways.is_empty());
    let direct = stream::iter(in_overlay).map(async |(node, member)| {
        let response = fetch_paths(&members, node, node).await.map_err(|error| {
            format!("its agent does not answer at TCP port {MESH_PORT} of {}: {error}", member.gateways[0])
        });
        on_answer();
        (node, response)
    });
    let direct: Vec<_> = direct.buffer_unordered(CONCURRENCY).collect().await;

    let responsive = direct.iter().filter(|(node, response)| **node != members.node && response.is_ok());
    let relays = Vec::from_iter(responsive.map(|&(node, _)| node).take(RELAYS));
    let rows = stream::iter(direct).map(async |(node, response)| {
        let paths = match response {
            Ok(paths) => paths,
            Err(error) => fetch_relayed(&members, &relays, node).await.ok_or(error),
        };
        Row { node: node.clone(), error: paths.as_ref().err().cloned(), paths: paths.unwrap_or_default() }
    });
    let mut rows: Vec<_> = rows.buffer_unordered(CONCURRENCY).collect().await;

    rows.extend(rows_of_unasked_nodes(&members, &rows));
    rows.sort_by(|a, b| a.node.cmp(&b.node));
    for row in &mut rows {
        row.paths.sort_by(|a, b| (&a.to, a.address).cmp(&(&b.to, b.address)));
    }
    Mesh { nodes: rows, unchecked: members.unchecked }
}

async fn fetch_relayed(members: &Members, relays: &[&NodeName], node: &NodeName) -> Option<Vec<Path>> {
    for relay in relays {
        if let Ok(Ok(paths)) = fetch_paths(members, relay, node).await {
            return Some(paths);
        }
    }
    None
}

fn rows_of_unasked_nodes(members: &Members, asked: &[Row]) -> Vec<Row> {
    let mut reasons = HashMap::new();
    for path in asked.iter().flat_map(|row| &row.paths) {
        reasons.insert(&path.to, "this node does not have it as a peer");
    }
    for (node, _) in members.peers.iter().filter(|(_, member)| member.gateways.is_empty()) {
        reasons.insert(node, "another network still carries it");
    }
    for row in asked {
        reasons.remove(&row.node);
    }
    let row = |(node, reason): (&NodeName, &str)| Row {
        node: node.clone(),
        error: Some(reason.into()),
        paths: Vec::new(),
    };
    reasons.into_iter().map(row).collect()
}
