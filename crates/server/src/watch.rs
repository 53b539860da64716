//! Feeds one node: a snapshot, and then every commit.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use prost::Message;
use selvedge_protocol::{
    Position, Record, Update,
    call::Refusal,
    chunk,
    record::{Key, LABELS, NODES, SERVICES, WORKLOADS},
    wire::Chunk,
};
use tokio::{
    sync::{broadcast::error::RecvError, mpsc, watch},
    time::timeout,
};

use crate::{
    State,
    control::blocking,
    nodes::Caller,
    store::Reading,
    transaction::{Result, failed},
};

/// The newest snapshot, encoded. When all nodes call at once, they share it.
#[derive(Default)]
pub struct Snapshots(Mutex<Option<(Position, Bytes)>>);

impl Snapshots {
    /// At the reading's revision or a later one.
    fn get(&self, reading: &Reading) -> anyhow::Result<(Position, Bytes)> {
        let mut newest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(snapshot) = newest.as_ref().filter(|(at, _)| at.has_reached(reading.position)) {
            return Ok(snapshot.clone());
        }
        let mut records = Vec::new();
        for prefix in [&Key::Network.to_string(), LABELS, NODES, SERVICES, WORKLOADS] {
            reading.scan(prefix, |key, _, value| {
                records.push(Record { key: key.into(), value: Some(Bytes::copy_from_slice(value)) })
            })?;
        }
        let update = Update { position: Some(reading.position), after: None, records };
        Ok(newest.insert((reading.position, update.encode_to_vec().into())).clone())
    }
}

/// The node then tries another server.
fn in_touch(fault: &watch::Receiver<Option<String>>) -> Result<()> {
    fault.borrow().clone().map_or(Ok(()), |why| Err(Refusal::Failed(why)))
}

/// Returns when the node hangs up, or with a refusal when it is no longer a member.
pub async fn feed(
    state: Arc<State>,
    caller: Caller,
    mut held: Option<Position>,
    out: &mpsc::Sender<tonic::Result<Chunk>>,
) -> Result<()> {
    let mut fault = state.store.fault.subscribe();
    let send = async |message: Bytes| {
        for chunk in chunk::split(message) {
            if timeout(chunk::SEND_TIMEOUT, out.send(Ok(chunk))).await.is_err() {
                return Err(Refusal::Failed("this node did not read its watch in time".into()));
            }
        }
        Ok(())
    };
    loop {
        in_touch(&fault)?;
        let who = caller.clone();
        let (mut commits, (mut position, first)) = blocking(&state, move |state| {
            let commits = state.store.subscribe();
            let reading = state.store.read().map_err(failed)?;
            let first = match held.filter(|&held| held == reading.position) {
                Some(at) => (
                    at,
                    Update { position: Some(at), after: Some(at.revision), records: Vec::new() }
                        .encode_to_vec()
                        .into(),
                ),
                None => state.snapshots.get(&reading).map_err(failed)?,
            };
            // Checked last, so that no snapshot is of a time when the node was already removed.
            state.store.transact(|transaction| who.record(transaction))?;
            Ok((commits, first))
        })
        .await?;
        send(first).await?;
        loop {
            let commit = tokio::select! {
                () = out.closed() => return Ok(()),
                commit = commits.recv() => commit,
                _ = fault.changed() => {
                    in_touch(&fault)?;
                    continue;
                }
            };
            match commit {
                Ok(commit) if commit.revision <= position.revision => {}
                Ok(commit) => {
                    if commit.removes_node {
                        let who = caller.clone();
                        blocking(&state, move |state| {
                            state.store.transact(|transaction| who.record(transaction))
                        })
                        .await?;
                    }
                    send(commit.update.clone()).await?;
                    position.revision = commit.revision;
                }
                Err(RecvError::Lagged(_)) => {
                    break tracing::info!(
                        "node {:?} fell behind, and gets a new snapshot",
                        caller.name.as_str()
                    );
                }
                Err(RecvError::Closed) => break,
            }
        }
        held = Some(position);
    }
}
