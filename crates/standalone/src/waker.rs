//! Lets a task tell the source that some state which they share has changed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use selvedge_agent::EventSender;

use crate::event::Event;

/// However often it is woken before the source looks, the agent's queue gets one event.
#[derive(Clone)]
pub struct Waker {
    is_woken: Arc<AtomicBool>,
    events: EventSender<Event>,
}

impl Waker {
    pub fn new(events: EventSender<Event>) -> Self {
        Self { is_woken: Arc::default(), events }
    }

    pub fn wake(&self) {
        if !self.is_woken.swap(true, SeqCst) {
            self.events.wake();
        }
    }

    /// Whether it was woken since the last call.
    pub fn take(&self) -> bool {
        self.is_woken.swap(false, SeqCst)
    }
}
