//! Answers the agents of the Swarm's members, and nobody else.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use bytes::Bytes;
use selvedge_model::NodeName;
use selvedge_protocol::{
    call::{Refusal, Request},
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
use crate::{Trust, trust::subject};

/// How big a request may be, and how long it may take to arrive.
const ALLOWANCE: (usize, Duration) = (4 << 20, Duration::from_secs(10));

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
    listener::serve(listener::bind(None)?, move || trust.server(), ControlServer::new(shared)).await?;
    bail!("it stopped listening")
}

fn caller<T>(request: &tonic::Request<T>) -> tonic::Result<NodeName> {
    let named = listener::peer_certificate(request).and_then(|certificate| subject(&certificate));
    Ok(named.ok_or_else(|| Refusal::Denied("the certificate names no node".into()))?.0)
}

#[tonic::async_trait]
impl Control for Shared {
    type CallStream = BoxStream<Chunk>;
    type WatchStream = ReceiverStream<tonic::Result<Chunk>>;

    async fn call(
        &self,
        request: tonic::Request<Streaming<Chunk>>,
    ) -> tonic::Result<Response<Self::CallStream>> {
        let node = caller(&request)?;
        let request = chunk::request(request, ALLOWANCE).await?;
        let reply = match serde_json::from_slice(&request) {
            Ok(Request::Attendance(attendance)) => self.ledger().attend(node, attendance, Instant::now()),
            _ => Err(Refusal::Denied("this is a Swarm's manager; use Docker's own commands".into())),
        };
        let reply = reply.map(|is_newcomer| is_newcomer.then(|| self.newcomer.notify_one())).map(drop);
        let reply = serde_json::to_vec(&reply).map_err(|error| Status::internal(error.to_string()))?;
        Ok(chunk::reply(reply))
    }

    async fn watch(
        &self,
        request: tonic::Request<WatchRequest>,
    ) -> tonic::Result<Response<Self::WatchStream>> {
        let node = caller(&request)?;
        let (snapshot, mut feed) = self.ledger().subscribe(&node, Instant::now())?;
        let (shared, (out, chunks)) = (self.clone(), mpsc::channel(4));
        tokio::spawn(async move {
            let mut next: Option<Bytes> = Some(snapshot);
            while let Some(message) = next {
                let admitted = shared.ledger().check_member(&node);
                if let Err(refusal) = admitted {
                    _ = out.send(Err(refusal.into())).await;
                    return;
                }
                for chunk in chunk::split(message) {
                    if out.send(Ok(chunk)).await.is_err() {
                        return;
                    }
                }
                next = feed.recv().await.ok();
            }
        });
        Ok(Response::new(ReceiverStream::new(chunks)))
    }
}
