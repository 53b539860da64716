//! Finds out when every node has programmed the record of a new workload, and so allows its connections.

use std::convert::Infallible;

use selvedge_protocol::{Client, Position, call::Await};
use tokio::sync::watch;

use crate::waker::Waker;

#[derive(Clone)]
pub struct Rollout {
    wanted: watch::Sender<Option<Position>>,
    reached: watch::Sender<Option<Position>>,
    waker: Waker,
}

impl Rollout {
    pub fn new(waker: Waker) -> Self {
        Self { wanted: watch::Sender::default(), reached: watch::Sender::default(), waker }
    }

    /// If this returns false, the server is asked, and the source is woken when it has responded.
    pub fn has_reached(&self, position: Position) -> bool {
        let covers = |known: &Option<Position>| known.is_some_and(|known| known.has_reached(position));
        if covers(&self.reached.borrow()) {
            return true;
        }
        if !covers(&self.wanted.borrow()) {
            self.wanted.send_replace(Some(position));
        }
        false
    }

    /// The server waits about a second. A node that is slower, or an error, does not hold up the workload any longer.
    pub async fn confirm(&self, client: &Client) -> Infallible {
        let mut wanted = self.wanted.subscribe();
        loop {
            let goal = *wanted.borrow_and_update();
            if let Some(position) = goal.filter(|_| goal != *self.reached.borrow()) {
                _ = client.call(Await { position }).await;
                self.reached.send_replace(goal);
                self.waker.wake();
            }
            // `self` holds the sender, so this cannot fail.
            _ = wanted.changed().await;
        }
    }
}
