//! Shares the result of slow, blocking work between all who ask for it within a second.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::Mutex, task::spawn_blocking};

const FRESH: Duration = Duration::from_secs(1);

/// However many clients ask, the work runs once at a time and at most once a second. Clones share the result.
#[derive(Clone)]
pub struct Recent<T>(Arc<Mutex<Option<(Instant, T)>>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + 'static> Recent<T> {
    /// Returns None if the runtime is shutting down.
    pub async fn get(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let mut last = self.0.clone().lock_owned().await;
        if let Some((finished, result)) = &*last
            && finished.elapsed() < FRESH
        {
            return Some(result.clone());
        }
        // The thread keeps the lock, so a caller that gives up does not let a second run begin.
        let run = move || {
            let result = work();
            *last = Some((Instant::now(), result.clone()));
            result
        };
        spawn_blocking(run).await.ok()
    }
}
