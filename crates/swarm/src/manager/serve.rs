//! Answers the agents of the Swarm's members, and nobody else.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use bytes::Bytes;
use selvedge_model::NodeName;
use selvedge_protocol::{
    Quota,
    call::Refusal,
    chunk, listener,
    wire::{
        Chunk, WatchRequest,
        control_server::{Control, ControlServer},
    },
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming, codegen::BoxStream};

use super::Shared;
use crate::{Trust, heartbeat::Request, trust::subject};

/// How big a request may be, and how long it may take to arrive.
const ALLOWANCE: (usize, Duration) = (4 << 20, Duration::from_secs(10));

/// Serves the Swarm's state, and gives each node a share.
struct Service {
    shared: Shared,
    calls: Quota<NodeName>,
    /// Each has a snapshot of its own. An agent needs one, and may be back before its old connections are found dead.
    watches: Quota<NodeName>,
}

/// Connections outlive the future, and are refused from then on.
struct Closing(Shared);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.ledger().close();
    }
}

pub async fn serve(trust: Trust, shared: Shared) -> Result<Infallible> {
    trust.server()?;
    let _closing = Closing(shared.clone());
    let (calls, watches) = (Quota::new("calls of this node", 4), Quota::new("watches of this node", 8));
    let service = Service { shared, calls, watches };
    listener::serve(listener::bind(None)?, move || trust.server(), ControlServer::new(service)).await?;
    bail!("it stopped listening")
}

fn caller<T>(request: &tonic::Request<T>) -> tonic::Result<NodeName> {
    let named = listener::peer_certificate(request).and_then(|certificate| subject(&certificate));
    Ok(named.ok_or_else(|| Refusal::Denied("the certificate names no node".into()))?.0)
}

#[tonic::async_trait]
impl Control for Service {
    type CallStream = BoxStream<Chunk>;
    type WatchStream = ReceiverStream<tonic::Result<Chunk>>;

    async fn call(
        &self,
        request: tonic::Request<Streaming<Chunk>>,
    ) -> tonic::Result<Response<Self::CallStream>> {
        let node = caller(&request)?;
        let _permit = self.calls.take(node.clone()).await?;
        let request = chunk::request(request, ALLOWANCE).await?;
        let reply = match serde_json::from_slice(&request) {
            Ok(Request::Heartbeat(heartbeat)) => self.shared.ledger().attend(node, heartbeat, Instant::now()),
            _ => Err(Refusal::Denied("this is a Swarm's manager; use Docker's own commands".into())),
        };
        let reply = reply.map(|is_newcomer| is_newcomer.then(|| self.shared.newcomer.notify_one())).map(drop);
        let reply = serde_json::to_vec(&reply).map_err(|error| Status::internal(error.to_string()))?;
        Ok(chunk::reply(reply))
    }

    async fn watch(
        &self,
        request: tonic::Request<WatchRequest>,
    ) -> tonic::Result<Response<Self::WatchStream>> {
        let node = caller(&request)?;
        let permit = self.watches.take(node.clone()).await?;
        let (snapshot, mut feed) = self.shared.ledger().subscribe(&node, Instant::now())?;
        let (shared, (out, chunks)) = (self.shared.clone(), mpsc::channel(4));
        tokio::spawn(async move {
            let _permit = permit;
            let mut next: Option<Bytes> = Some(snapshot);
            while let Some(message) = next {
                let admitted = shared.ledger().check_member(&node);
                if let Err(refusal) = admitted {
                    _ = out.send(Err(refusal.into())).await;
                    return;
                }
                for chunk in chunk::split(message) {
                    if out.send_timeout(Ok(chunk), chunk::SEND_TIMEOUT).await.is_err() {
                        return;
                    }
                }
                next = feed.recv().await.ok();
            }
        });
        Ok(Response::new(ReceiverStream::new(chunks)))
    }
}
