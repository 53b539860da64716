//! The server side of a watch: a snapshot, followed by every change.
//!
//! A [`Feed`] broadcasts changes to all watchers, and [`stream`] sends them to one node. A watcher that falls behind
//! gets a new snapshot instead of a longer queue.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use selvedge_model::NodeName;
use tokio::{
    sync::{
        OwnedSemaphorePermit,
        broadcast::{self, error::RecvError},
        mpsc,
    },
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    call::Refusal,
    chunk,
    record::NODES,
    wire::{Chunk, Position, Record, Update},
};

/// A watch is ended when its client has not read a chunk for this long.
const SEND_TIMEOUT: Duration = Duration::from_secs(120);

/// An [`Update`] that is encoded once and shared by all watchers.
#[derive(Clone)]
pub struct EncodedUpdate {
    pub position: Position,
    after: Option<u64>,
    deletes_node: bool,
    bytes: Bytes,
}

impl EncodedUpdate {
    pub fn snapshot(position: Position, records: Vec<Record>) -> Self {
        Self::new(position, None, records)
    }

    /// The changes that lead from revision `after` to `position`.
    pub fn changes(position: Position, after: u64, records: Vec<Record>) -> Self {
        Self::new(position, Some(after), records)
    }

    /// Tells a watcher that `position` is still current.
    pub fn unchanged(position: Position) -> Self {
        Self::changes(position, position.revision, Vec::new())
    }

    fn new(position: Position, after: Option<u64>, records: Vec<Record>) -> Self {
        let deletes_node =
            records.iter().any(|record| record.value.is_none() && record.key.starts_with(NODES));
        let bytes = Update { position: Some(position), after, records }.encode_to_vec().into();
        Self { position, after, deletes_node, bytes }
    }
}

/// Broadcasts updates to every watcher.
pub struct Feed {
    sender: broadcast::Sender<EncodedUpdate>,
    backlog: usize,
}

pub struct Subscription(broadcast::Receiver<EncodedUpdate>);

impl Feed {
    /// A watcher may fall up to `backlog` updates behind.
    pub fn new(backlog: usize) -> Self {
        Self { sender: broadcast::Sender::new(backlog), backlog }
    }

    pub fn publish(&self, update: EncodedUpdate) {
        // An error only means that nobody is watching.
        _ = self.sender.send(update);
    }

    pub fn subscribe(&self) -> Subscription {
        Subscription(self.sender.subscribe())
    }

    /// Ends all subscriptions, so that every watcher [subscribes](Publisher::subscribe) again.
    pub fn reset(&mut self) {
        *self = Self::new(self.backlog);
    }
}

/// The records that one node watches.
pub trait Publisher: Send + Sync + 'static {
    fn node(&self) -> &NodeName;

    /// Returns the first update for a node that has the records at `held`, and a subscription to all later updates.
    /// The subscription may repeat changes that the first update includes. Refuses a node that is not a member.
    fn subscribe(
        &self,
        held: Option<Position>,
    ) -> impl Future<Output = Result<(EncodedUpdate, Subscription), Refusal>> + Send;

    /// Called before each update that deletes a node's record, so that a removed node gets no further updates.
    fn check_member(&self) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Completes when the records may be out of date, so that the node should use another server.
    fn failure(&self) -> impl Future<Output = Refusal> + Send {
        std::future::pending()
    }
}

/// Serves one watch in a new task, until the node disconnects or is refused. The task holds `permit`.
pub fn stream(
    publisher: impl Publisher,
    held: Option<Position>,
    permit: OwnedSemaphorePermit,
) -> ReceiverStream<tonic::Result<Chunk>> {
    let (out, chunks) = mpsc::channel(4);
    tokio::spawn(async move {
        if let Err(refusal) = send_updates(publisher, held, &out).await {
            _ = out.send(Err(refusal.into())).await;
        }
        drop(permit);
    });
    ReceiverStream::new(chunks)
}

type Output = mpsc::Sender<tonic::Result<Chunk>>;

async fn send_updates(
    publisher: impl Publisher,
    mut held: Option<Position>,
    out: &Output,
) -> Result<(), Refusal> {
    loop {
        let (first, Subscription(mut updates)) = publisher.subscribe(held).await?;
        let mut position = send(first, out).await?;
        loop {
            let received = tokio::select! {
                () = out.closed() => return Ok(()),
                refusal = publisher.failure() => return Err(refusal),
                received = updates.recv() => received,
            };
            match received {
                // The first update already included these changes.
                Ok(update) if update.after.is_some_and(|after| after < position.revision) => {}
                Ok(update) => {
                    if update.deletes_node {
                        publisher.check_member().await?;
                    }
                    position = send(update, out).await?;
                }
                Err(RecvError::Lagged(_)) => {
                    tracing::info!(
                        "node {:?} fell behind, and gets a new snapshot",
                        publisher.node().as_str()
                    );
                    break;
                }
                Err(RecvError::Closed) => break,
            }
        }
        held = Some(position);
    }
}

/// Returns the position that the node has after this update.
async fn send(update: EncodedUpdate, out: &Output) -> Result<Position, Refusal> {
    for chunk in chunk::split(update.bytes) {
        if timeout(SEND_TIMEOUT, out.send(Ok(chunk))).await.is_err() {
            return Err(Refusal::Failed("this node did not read its watch in time".into()));
        }
    }
    Ok(update.position)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use tokio::sync::Semaphore;

    use super::*;

    struct Store {
        feed: Feed,
        revision: u64,
        is_member: bool,
    }

    struct Watcher(NodeName, Arc<Mutex<Store>>);

    fn at(revision: u64) -> Position {
        Position { store: 1, run: 1, revision }
    }

    impl Store {
        fn delete(&mut self, key: &str) {
            self.revision += 1;
            let records = vec![Record { key: key.into(), value: None }];
            self.feed.publish(EncodedUpdate::changes(at(self.revision), self.revision - 1, records));
        }
    }

    impl Publisher for Watcher {
        fn node(&self) -> &NodeName {
            &self.0
        }

        async fn subscribe(&self, _: Option<Position>) -> Result<(EncodedUpdate, Subscription), Refusal> {
            let mut store = self.1.lock().unwrap();
            let subscription = store.feed.subscribe();
            store.delete("committed/between-subscription-and-snapshot");
            Ok((EncodedUpdate::snapshot(at(store.revision), Vec::new()), subscription))
        }

        async fn check_member(&self) -> Result<(), Refusal> {
            if self.1.lock().unwrap().is_member { Ok(()) } else { Err(Refusal::Removed) }
        }
    }

    #[tokio::test]
    async fn a_watch_sends_each_change_once_recovers_from_lag_and_ends_on_removal() {
        let shared = Arc::new(Mutex::new(Store { feed: Feed::new(2), revision: 0, is_member: true }));
        let store = || shared.lock().unwrap();
        let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let mut chunks = stream(Watcher(NodeName::new("one"), shared.clone()), None, permit);
        let mut next = async || {
            let update = Update::decode(chunk::receive(&mut chunks, usize::MAX).await.ok()?).unwrap();
            Some((update.after, update.position?.revision))
        };
        assert_eq!(next().await, Some((None, 1)));
        store().feed.publish(EncodedUpdate::unchanged(at(1)));
        assert_eq!(next().await, Some((Some(1), 1)));
        store().delete("node/other");
        assert_eq!(next().await, Some((Some(1), 2)));

        for _ in 0..3 {
            store().delete("service/web");
        }
        assert_eq!(next().await, Some((None, 6)));
        store().feed.reset();
        assert_eq!(next().await, Some((None, 7)));

        store().is_member = false;
        store().delete("node/one");
        assert_eq!(next().await, None);
    }
}
