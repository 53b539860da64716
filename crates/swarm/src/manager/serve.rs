//! Serves the agents of the Swarm's members, and refuses everyone else.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use selvedge_model::NodeName;
use selvedge_protocol::{
    ChunkResponse, ControlService, Position, Quota,
    call::Refusal,
    chunk,
    feed::{self, EncodedUpdate, Publisher, Subscription},
    listener,
    wire::{Chunk, WatchRequest},
};
use tonic::{Response, Status, Streaming};

use super::Shared;
use crate::{Trust, heartbeat::Request, trust::subject};

/// How big a request may be, and how long it may take to arrive.
const REQUEST_LIMITS: (usize, Duration) = (4 << 20, Duration::from_secs(10));

/// Serves the Swarm's state, with a quota for each node.
struct Service {
    shared: Shared,
    calls: Quota<NodeName>,
    /// Each watch holds its own snapshot. An agent needs one watch, but may reconnect before its old connections
    /// time out.
    watches: Quota<NodeName>,
}

/// Closes the ledger when [`serve`] is dropped, so that connections that are still open are refused from then on.
struct CloseOnDrop(Shared);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.ledger().close();
    }
}

pub async fn serve(trust: Trust, shared: Shared) -> Result<Infallible> {
    trust.server()?;
    let _closing = CloseOnDrop(shared.clone());
    let calls = Quota::new("calls of this node", 4);
    let watches = Quota::new("watches of this node", 8);
    let service = Service { shared, calls, watches };
    listener::serve(listener::bind(None)?, move || trust.server(), service).await?;
    bail!("the manager's listener has stopped")
}

fn caller<T>(request: &tonic::Request<T>) -> tonic::Result<NodeName> {
    let named = listener::peer_certificate(request).and_then(|certificate| subject(&certificate));
    Ok(named.ok_or_else(|| Refusal::Denied("the certificate names no node".into()))?.0)
}

#[tonic::async_trait]
impl ControlService for Service {
    async fn call(&self, request: tonic::Request<Streaming<Chunk>>) -> tonic::Result<ChunkResponse> {
        let node = caller(&request)?;
        let _permit = self.calls.take(node.clone()).await?;
        let request = chunk::request(request, REQUEST_LIMITS).await?;
        let reply = match serde_json::from_slice(&request) {
            Ok(Request::Heartbeat(heartbeat)) => {
                self.shared.ledger().handle_heartbeat(node, heartbeat, Instant::now())
            }
            _ => Err(Refusal::Denied("this is a Swarm's manager; use Docker's own commands".into())),
        };
        if let Ok(true) = reply {
            self.shared.claim_needed.notify_one();
        }
        let reply =
            serde_json::to_vec(&reply.map(drop)).map_err(|error| Status::internal(error.to_string()))?;
        Ok(chunk::reply(reply))
    }

    async fn watch(&self, request: tonic::Request<WatchRequest>) -> tonic::Result<ChunkResponse> {
        let node = caller(&request)?;
        let permit = self.watches.take(node.clone()).await?;
        let watch = NodeWatch { shared: self.shared.clone(), node };
        Ok(Response::new(Box::pin(feed::stream(watch, None, permit))))
    }
}

/// One node's watch. It always starts with a snapshot.
struct NodeWatch {
    shared: Shared,
    node: NodeName,
}

impl Publisher for NodeWatch {
    fn node(&self) -> &NodeName {
        &self.node
    }

    async fn subscribe(&self, _held: Option<Position>) -> Result<(EncodedUpdate, Subscription), Refusal> {
        self.shared.ledger().subscribe(&self.node, Instant::now())
    }

    async fn check_member(&self) -> Result<(), Refusal> {
        self.shared.ledger().check_member(&self.node)
    }
}
