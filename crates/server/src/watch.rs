//! Connects one node's watch to the store. [`selvedge_protocol::feed`] does the sending.

use std::sync::Arc;

use selvedge_model::NodeName;
use selvedge_protocol::{
    Position,
    call::Refusal,
    feed::{EncodedUpdate, Publisher, Subscription},
};

use crate::{
    caller::Caller,
    presence::ConnectionGuard,
    state::{State, blocking},
    transaction::{Result, failed},
};

/// The node counts as connected for as long as this exists.
pub struct NodeWatch {
    state: Arc<State>,
    caller: Caller,
    _presence: ConnectionGuard,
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
        if let Some(reason) = self.state.store.failure.borrow().clone() {
            return Err(Refusal::Failed(reason));
        }
        let caller = self.caller.clone();
        blocking(&self.state, move |state| {
            let subscription = state.store.subscribe();
            let view = state.store.read().map_err(failed)?;
            let first = if held == Some(view.position) {
                EncodedUpdate::unchanged(view.position)
            } else {
                state.snapshots.get(&view).map_err(failed)?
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
        let mut failure = self.state.store.failure.subscribe();
        let reason = failure.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        Refusal::Failed(reason.unwrap_or_default())
    }
}
