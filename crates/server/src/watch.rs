//! Connects one node's watch to the store. [`selvedge_protocol::feed`] does the sending.

use std::sync::Arc;

use selvedge_model::NodeName;
use selvedge_protocol::{
    Position,
    call::Refusal,
    feed::{EncodedUpdate, Publisher, Subscription},
};

use crate::{
    nodes::Caller,
    presence::Visit,
    state::{State, blocking},
    transaction::{Result, failed},
};

/// The node counts as connected for as long as this exists.
pub struct NodeWatch {
    state: Arc<State>,
    caller: Caller,
    _presence: Visit,
}

impl NodeWatch {
    pub fn new(state: Arc<State>, caller: Caller) -> Self {
        Self { _presence: state.presence.enter(caller.name.clone()), state, caller }
    }
}

impl Publisher for NodeWatch {
    fn node(&self) -> &NodeName {
        &self.caller.name
    }

    async fn subscribe(&self, held: Option<Position>) -> Result<(EncodedUpdate, Subscription)> {
        if let Some(reason) = self.state.store.fault.borrow().clone() {
            return Err(Refusal::Failed(reason));
        }
        let caller = self.caller.clone();
        blocking(&self.state, move |state| {
            let subscription = state.store.subscribe();
            let reading = state.store.read().map_err(failed)?;
            let first = if held == Some(reading.position) {
                EncodedUpdate::unchanged(reading.position)
            } else {
                state.snapshots.get(&reading).map_err(failed)?
            };
            // Membership is checked last, so that a node never gets a snapshot from after its removal.
            state.store.transact(|transaction| caller.record(transaction))?;
            Ok((first, subscription))
        })
        .await
    }

    async fn check_member(&self) -> Result<()> {
        let caller = self.caller.clone();
        blocking(&self.state, move |state| {
            state.store.transact(|transaction| caller.record(transaction)).map(drop)
        })
        .await
    }

    async fn failure(&self) -> Refusal {
        let mut fault = self.state.store.fault.subscribe();
        let reason = fault.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        Refusal::Failed(reason.unwrap_or_default())
    }
}
