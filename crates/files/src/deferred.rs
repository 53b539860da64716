//! Writes that are retried until they succeed, so that a full disk leaves no file stale once there is room again.
//!
//! Each write has a name, which is normally the path of its file. A newer write replaces a pending one of the same
//! name. A thread runs them, and exists only while one is pending.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

pub const RETRY_PERIOD: Duration = Duration::from_secs(1);

type Write = Arc<dyn Fn() -> Result<()> + Send + Sync>;

struct Pending {
    write: Write,
    due: Instant,
    /// Why the last attempt under this name failed.
    failure: Option<String>,
}

struct Queue {
    pending: BTreeMap<PathBuf, Pending>,
    has_thread: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { pending: BTreeMap::new(), has_thread: false });
static QUEUED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `write` in the background, and retries it every second until it succeeds.
pub fn write(name: &Path, write: impl Fn() -> Result<()> + Send + Sync + 'static) {
    let mut queue = queue();
    let failure = queue.pending.remove(name).and_then(|replaced| replaced.failure);
    queue.pending.insert(name.into(), Pending { write: Arc::new(write), due: Instant::now(), failure });
    if !queue.has_thread {
        // If no thread can be started now, the next write tries again.
        queue.has_thread = thread::Builder::new().name("writer".into()).spawn(run).is_ok();
    }
    QUEUED.notify_one();
}

/// Runs `attempt` at once and returns its error, unless that is a full disk: then it is retried in the background.
pub fn write_or_defer(name: &Path, attempt: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<()> {
    // An older write that is still pending must not finish after this one.
    if !queue().pending.contains_key(name) {
        match attempt() {
            Err(error) if is_disk_full(&error) => {}
            result => return result,
        }
    }
    write(name, attempt);
    Ok(())
}

fn is_disk_full(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

pub fn is_pending() -> bool {
    !queue().pending.is_empty()
}

/// The error of each write that is waiting for its next attempt.
pub fn failures() -> Vec<String> {
    queue().pending.values().filter_map(|pending| pending.failure.clone()).collect()
}

fn run() {
    while let Some((name, write)) = next_due() {
        let result = write();
        let mut queue = queue();
        let Some(pending) = queue.pending.get_mut(&name) else { continue };
        pending.failure = result.err().map(|error| format!("{error:#}"));
        if Arc::ptr_eq(&pending.write, &write) {
            pending.due = Instant::now() + RETRY_PERIOD;
            if pending.failure.is_none() {
                queue.pending.remove(&name);
            }
        }
    }
}

/// Waits until a write is due. Returns None when the queue is empty and the thread should exit.
fn next_due() -> Option<(PathBuf, Write)> {
    let mut queue = queue();
    loop {
        let Some((name, first)) = queue.pending.iter().min_by_key(|(_, pending)| pending.due) else {
            queue.has_thread = false;
            return None;
        };
        let wait = first.due.saturating_duration_since(Instant::now());
        if wait.is_zero() {
            return Some((name.clone(), first.write.clone()));
        }
        queue = QUEUED.wait_timeout(queue, wait).unwrap_or_else(PoisonError::into_inner).0;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use anyhow::Context;

    use super::*;

    fn wait_until(condition: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !condition() {
            assert!(Instant::now() < deadline, "timed out");
            thread::sleep(Duration::from_millis(10));
        }
    }

    #[test]
    fn the_newest_write_is_retried_until_it_succeeds() {
        let parent = tempfile::tempdir().unwrap();
        let (directory, path) = (parent.path().join("late"), parent.path().join("late/note"));
        for content in ["old", "new"] {
            let target = path.clone();
            write(&path, move || crate::replace(&target, content.as_bytes(), 0o600));
        }
        let is_reported = || failures().iter().any(|error| error.contains("late/note"));
        wait_until(is_reported);
        fs::create_dir(directory).unwrap();
        wait_until(|| !is_reported());
        assert_eq!(fs::read_to_string(path).unwrap(), "new");
    }

    #[test]
    fn only_a_full_disk_defers_an_error() {
        let failing = |kind| move || Err(io::Error::from(kind)).context("cannot write the plugin");
        assert!(write_or_defer("plugin".as_ref(), failing(ErrorKind::PermissionDenied)).is_err());
        assert!(write_or_defer("plugin".as_ref(), failing(ErrorKind::StorageFull)).is_ok());
        wait_until(|| failures().iter().any(|error| error.contains("the plugin")));
    }
}
