//! Runs each connection or request as a task that has a [`Slot`] and a deadline.

use std::{convert::Infallible, hash::Hash, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{
    accept::{Listener, accept_loop},
    slots::{Slot, Slots},
};

/// Clones share one capacity, so that several sockets can have one limit.
#[derive(Clone)]
pub struct Handlers<K> {
    slots: Slots<K>,
    deadline: Duration,
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static> Handlers<K> {
    /// At most `capacity` tasks run at once, each for at most `deadline`.
    pub fn new(capacity: usize, deadline: Duration) -> Self {
        Self { slots: Slots::new(capacity), deadline }
    }

    /// Accepts connections until the future is dropped. Those that were accepted are then still served.
    pub async fn serve<L: Listener<Client = K>, F: Future<Output: Send> + Send + 'static>(
        &self,
        listener: &L,
        handle: impl Fn(L::Stream, Slot<K>) -> F,
    ) -> Infallible {
        let handle = &handle;
        accept_loop(listener, |stream, client| self.spawn(client, move |slot| handle(stream, slot))).await
    }

    /// [Admits](Slots::admit) the client, and starts the task that `handle` returns.
    pub async fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        client: K,
        handle: impl FnOnce(Slot<K>) -> F,
    ) {
        let slot = self.slots.admit(client).await;
        let work = timeout(self.deadline, handle(slot.clone()));
        tokio::spawn(async move { _ = slot.run(work).await });
    }

    /// Returns when no task is running.
    pub async fn finish(&self) {
        while !self.slots.is_unused() {
            sleep(Duration::from_millis(5)).await;
        }
    }
}
