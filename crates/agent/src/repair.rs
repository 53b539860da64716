//! Schedules the repair of what other programs have changed, and logs it.

use std::time::{Duration, Instant, SystemTime};

use selvedge_dataplane::Dirty;
use selvedge_model::Repairs;

/// Repairs of a kind that was seen before are logged at most this often. Two programs may keep undoing each other's work.
const LOG_INTERVAL: Duration = Duration::from_secs(60);
/// After a full check, the next unscheduled one waits this many times as long as the check took.
const CHECK_SPACING_FACTOR: u32 = 20;
const MIN_CHECK_SPACING: Duration = Duration::from_millis(500);

pub struct RepairSchedule {
    check_interval: Option<Duration>,
    next_check: Option<Instant>,
    earliest_check: Instant,
    dirty: Dirty,
    /// The same moment on both clocks. The wall clock's is for messages.
    paused_until: Option<(Instant, SystemTime)>,
    unlogged: Repairs,
    logged_at: Option<Instant>,

    pub full_checks: u64,
    pub total: Repairs,
}

impl RepairSchedule {
    pub fn new(check_interval: Option<Duration>, now: Instant) -> Self {
        Self {
            check_interval,
            next_check: check_interval.and_then(|interval| now.checked_add(interval)),
            earliest_check: now,
            dirty: Dirty::default(),
            paused_until: None,
            unlogged: Repairs::default(),
            logged_at: None,
            full_checks: 0,
            total: Repairs::default(),
        }
    }

    pub fn invalidate(&mut self, dirty: Dirty) {
        self.dirty |= dirty;
    }

    /// Dirty flags accumulate during a pause. A time of zero ends it.
    pub fn pause(&mut self, time: Duration, now: Instant) {
        self.paused_until = Some((now + time, SystemTime::now() + time));
    }

    pub fn paused_until(&self) -> Option<SystemTime> {
        self.paused_until.map(|(_, wall_clock)| wall_clock)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let check = if self.dirty.everything { Some(self.earliest_check) } else { self.next_check };
        let log = self.logged_at.filter(|_| !self.unlogged.0.is_empty()).map(|logged| logged + LOG_INTERVAL);
        [self.paused_until.map(|(until, _)| until).or(check), log].into_iter().flatten().min()
    }

    /// Returns what is to be read back now. A full check that would come too soon stays pending.
    pub fn take_dirty(&mut self, now: Instant) -> Dirty {
        self.paused_until.take_if(|(until, _)| *until <= now);
        if self.paused_until.is_some() {
            return Dirty::default();
        }
        let mut dirty = std::mem::take(&mut self.dirty);
        if now < self.earliest_check {
            self.dirty.everything = std::mem::take(&mut dirty.everything);
        }
        dirty.everything |= self.next_check.is_some_and(|due| due <= now);
        dirty
    }

    pub fn record_check(&mut self, started: Instant, took: Duration) {
        self.full_checks += 1;
        self.next_check = self.check_interval.and_then(|interval| started.checked_add(interval));
        self.earliest_check = started + MIN_CHECK_SPACING.max(CHECK_SPACING_FACTOR * took);
    }

    pub fn record_repairs(&mut self, repairs: &Repairs, now: Instant) {
        let has_new_kind = repairs.0.keys().any(|kind| !self.total.0.contains_key(kind));
        self.total.add(repairs);
        self.unlogged.add(repairs);
        let may_log = has_new_kind || self.logged_at.is_none_or(|logged| now >= logged + LOG_INTERVAL);
        if may_log && !self.unlogged.0.is_empty() {
            tracing::warn!(
                "repaired what another program had changed: {}",
                std::mem::take(&mut self.unlogged)
            );
            self.logged_at = Some(now);
        }
    }
}
