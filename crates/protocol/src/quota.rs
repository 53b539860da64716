//! Limits how many calls or watches one client has in progress, across all of its connections.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::call::Refusal;

/// How long a client waits for one of its own earlier requests to end.
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Quota<Client> {
    /// What is counted, in the plural.
    what: &'static str,
    per_client: usize,
    clients: Mutex<HashMap<Client, Weak<Semaphore>>>,
}

impl<Client: Eq + Hash> Quota<Client> {
    pub fn new(what: &'static str, per_client: usize) -> Self {
        Self { what, per_client, clients: Mutex::default() }
    }

    /// Waits for one of the client's permits.
    pub async fn take(&self, client: Client) -> Result<OwnedSemaphorePermit, Refusal> {
        match timeout(WAIT_TIMEOUT, self.semaphore(client).acquire_owned()).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Refusal::Failed(format!(
                "{} {} are already in progress; try again when they have ended",
                self.per_client, self.what
            ))),
        }
    }

    fn semaphore(&self, client: Client) -> Arc<Semaphore> {
        let mut clients = self.clients.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(semaphore) = clients.get(&client).and_then(Weak::upgrade) {
            return semaphore;
        }
        // Idle clients are removed whenever the table would otherwise have to grow.
        if clients.len() == clients.capacity() {
            clients.retain(|_, semaphore| semaphore.strong_count() > 0);
            let busy = clients.len();
            clients.reserve(busy);
        }
        let semaphore = Arc::new(Semaphore::new(self.per_client));
        clients.insert(client, Arc::downgrade(&semaphore));
        semaphore
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_client_at_its_limit_holds_up_only_itself() {
        let quota = Quota::new("calls", 2);
        let held = [quota.take(0).await.unwrap(), quota.take(0).await.unwrap()];
        for other in 1..1000 {
            drop(quota.take(other).await.unwrap());
        }
        assert!(timeout(Duration::from_millis(10), quota.take(0)).await.is_err());
        assert!(quota.clients.lock().unwrap().len() < 20);
        drop(held);
        assert!(quota.take(0).await.is_ok());
    }
}
