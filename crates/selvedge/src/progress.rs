//! Says on standard error what a command is waiting for. A short wait prints nothing.

use std::{
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::output::printable;

const INTERVAL: Duration = Duration::from_secs(1);

/// Prints nothing more once it is dropped. The default prints nothing at all.
#[derive(Default)]
pub struct Progress(Option<(Sender<Vec<String>>, JoinHandle<()>)>);

impl Progress {
    pub fn start() -> Self {
        let (sender, updates) = mpsc::channel();
        let print_changes = move || {
            let (mut reasons, mut shown, mut due) =
                (Vec::<String>::new(), Vec::new(), Instant::now() + INTERVAL);
            loop {
                match updates.recv_timeout(due.saturating_duration_since(Instant::now())) {
                    Ok(latest) => reasons = latest,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        for reason in reasons.iter().filter(|_| reasons != shown) {
                            eprintln!("waiting: {}", printable(reason));
                        }
                        (shown, due) = (reasons.clone(), Instant::now() + INTERVAL);
                    }
                }
            }
        };
        Self(Some((sender, thread::spawn(print_changes))))
    }

    /// Replaces the reasons for the wait.
    pub fn set(&self, reasons: impl IntoIterator<Item = String>) {
        if let Some((sender, _)) = &self.0 {
            _ = sender.send(reasons.into_iter().collect());
        }
    }

    /// Returns a function to call each time that one of the nodes has answered.
    pub fn of_nodes(&self, total: usize) -> impl Fn() {
        let answered = std::cell::Cell::new(0);
        move || {
            answered.update(|count| count + 1);
            self.set([format!("{} of {total} nodes have answered", answered.get())]);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
