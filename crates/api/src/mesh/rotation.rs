//! Checks that a node's peers would learn of a new WireGuard key. One that did not could no longer reach the node.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use selvedge_model::{MESH_PORT, NodeName, words::some};

use super::{
    fetch::{IN_SYNC, fetch},
    members::Members,
};

/// How many agents are asked at the same time.
const CONCURRENCY: usize = 64;

/// The `unreachable` peers have no traffic to lose.
pub async fn check_rotation(members: &Members, unreachable: &BTreeSet<NodeName>) -> Result<()> {
    ensure!(!members.is_stale, "this node cannot publish a key while it is out of sync");
    let encrypted =
        members.peers.iter().filter(|(node, peer)| peer.key.is_some() && !unreachable.contains(*node));
    let ask =
        |node: NodeName| async move { (matches!(fetch(members, &node, IN_SYNC).await, Ok(Ok(true))), node) };
    let nodes = Vec::from_iter(encrypted.map(|(node, _)| node.clone()));
    let answers: Vec<_> = stream::iter(nodes).map(ask).buffer_unordered(CONCURRENCY).collect().await;
    let lagging = BTreeSet::from_iter(
        answers.into_iter().filter_map(|(is_in_sync, node)| (!is_in_sync).then_some(node)),
    );
    ensure!(
        lagging.is_empty(),
        "a new key would cut off {}, where the agent is down, out of sync, or not reachable at TCP port {MESH_PORT}",
        some(&lagging)
    );
    Ok(())
}
