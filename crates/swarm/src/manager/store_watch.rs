//! Watches the store of this manager's Swarm, to learn which objects change.
//!
//! The Engine API has no events for tasks, and listing 10,000 tasks takes dockerd longer than a stopping task waits
//! for its SIGTERM. So the ids come from the SwarmKit watch that dockerd builds its own events from, and the objects
//! themselves from the Engine API. The messages below have the few fields of SwarmKit's `watch.proto` that are used.

use std::path::Path;

use anyhow::{Context, Result};
use prost::Message;
use selvedge_protocol::channel;
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;
use tonic::{Streaming, client::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;

use crate::{Trust, records::Id, trust::MANAGER};

const REMOVE: i32 = 4;
const EVERY_ACTION: i32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Node,
    Service,
    Network,
    Task,
    Config,
}

pub struct ObjectChange {
    pub kind: Kind,
    pub id: Id,
    /// None if the object was removed.
    pub version: Option<u64>,
}

pub struct StoreWatch(Streaming<Batch>);

impl StoreWatch {
    /// Opens the watch. It reports every change that happens after this returns.
    pub async fn open(exec_root: &Path, trust: &Trust) -> Result<Self> {
        let path = exec_root.join("swarm/control.sock");
        let stream = UnixStream::connect(&path).await.with_context(|| path.display().to_string())?;
        let connector = TlsConnector::from(std::sync::Arc::new(trust.anonymous_client()?));
        let stream = connector.connect(MANAGER.try_into()?, stream).await?;
        let mut grpc = Grpc::new(channel(Endpoint::from_static("http://swarm"), stream).await?)
            .max_decoding_message_size(usize::MAX);
        grpc.ready().await?;
        let entry = |kind: &str| Entry { kind: kind.into(), action: EVERY_ACTION };
        let request = tonic::Request::new(Request {
            entries: ["node", "service", "network", "task", "config"].map(entry).into(),
        });
        let path = "/docker.swarmkit.v1.Watch/Watch".parse()?;
        let mut watch = Self(grpc.server_streaming(request, path, ProstCodec::default()).await?.into_inner());
        watch.next().await.map(|_| watch)
    }

    /// Returns the changes of one transaction. Cancelling the future loses nothing.
    pub async fn next(&mut self) -> Result<Vec<ObjectChange>> {
        let batch = self.0.message().await.ok().flatten().context("the watch on Swarm's store has ended")?;
        let change = |Event { action, object }| {
            let Object { node, service, network, task, config } = object?;
            let kinds = [
                (Kind::Node, node),
                (Kind::Service, service),
                (Kind::Network, network),
                (Kind::Task, task),
                (Kind::Config, config),
            ];
            let (kind, header) = kinds.into_iter().find_map(|(kind, header)| Some((kind, header?)))?;
            let version = header.meta.and_then(|meta| meta.version).map_or(0, |version| version.index);
            Some(ObjectChange { kind, id: header.id.into(), version: (action != REMOVE).then_some(version) })
        };
        Ok(batch.events.into_iter().filter_map(change).collect())
    }
}

#[derive(Clone, PartialEq, Message)]
struct Request {
    #[prost(message, repeated, tag = 1)]
    entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
struct Entry {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(int32, tag = 2)]
    action: i32,
}

#[derive(Clone, PartialEq, Message)]
struct Batch {
    #[prost(message, repeated, tag = 1)]
    events: Vec<Event>,
}

#[derive(Clone, PartialEq, Message)]
struct Event {
    #[prost(int32, tag = 1)]
    action: i32,
    #[prost(message, optional, tag = 2)]
    object: Option<Object>,
}

#[derive(Clone, PartialEq, Message)]
struct Object {
    #[prost(message, optional, tag = 1)]
    node: Option<ObjectHeader>,
    #[prost(message, optional, tag = 2)]
    service: Option<ObjectHeader>,
    #[prost(message, optional, tag = 3)]
    network: Option<ObjectHeader>,
    #[prost(message, optional, tag = 4)]
    task: Option<ObjectHeader>,
    #[prost(message, optional, tag = 9)]
    config: Option<ObjectHeader>,
}

/// The fields that every kind of object starts with.
#[derive(Clone, PartialEq, Message)]
struct ObjectHeader {
    #[prost(string, tag = 1)]
    id: String,
    #[prost(message, optional, tag = 2)]
    meta: Option<Meta>,
}

#[derive(Clone, PartialEq, Message)]
struct Meta {
    #[prost(message, optional, tag = 1)]
    version: Option<Version>,
}

#[derive(Clone, PartialEq, Message)]
struct Version {
    #[prost(uint64, tag = 1)]
    index: u64,
}
