//! The interface that a reconciler drives.

use std::{ops::BitOrAssign, time::Instant};

use anyhow::Result;
use selvedge_model::{HostPolicy, Problem, Repairs};
use selvedge_plan::{Delta, Plan};

use crate::event::{Event, Ticket};

pub trait Dataplane {
    /// Brings the kernel to the desired state, and writes nothing if it is there already. After an error, the next call
    /// completes whatever this one left undone.
    fn apply(&mut self, desired: Desired<'_>) -> Result<Ticket>;

    /// Returns what the event has made uncertain. The caller decides when to have that repaired.
    fn handle(&mut self, event: Event, plan: &Plan) -> Dirty;

    fn status(&mut self, plan: &Plan) -> Status;
}

pub struct Desired<'a> {
    pub plan: &'a Plan,
    /// What has changed in `plan` since the last call.
    pub delta: &'a Delta,
    pub dirty: Dirty,
    /// With the lease capability, the table takes new connections until then, and none if this is None.
    pub lease: Option<Instant>,
    /// None keeps the previous one.
    pub host_policy: Option<HostPolicy>,
}

impl<'a> Desired<'a> {
    pub fn new(plan: &'a Plan, delta: &'a Delta) -> Self {
        Self { plan, delta, dirty: Dirty::default(), lease: None, host_policy: None }
    }
}

/// The parts of the kernel that may differ from what was written.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Dirty {
    /// The table is rebuilt.
    pub table: bool,
    /// The tunnel, routes and neighbours are read back.
    pub routes: bool,
    pub sysctls: bool,
    /// The fast path's programs are attached again.
    pub programs: bool,
    /// Everything is read back, and what differs is repaired.
    pub everything: bool,
    /// Frontends that the kernel refused are tried again, which rebuilds the table.
    pub refused: bool,
}

impl BitOrAssign for Dirty {
    fn bitor_assign(&mut self, other: Self) {
        self.table |= other.table;
        self.routes |= other.routes;
        self.sysctls |= other.sysctls;
        self.programs |= other.programs;
        self.everything |= other.everything;
        self.refused |= other.refused;
    }
}

#[derive(Default)]
pub struct Status {
    /// An error for each frontend or peer that the kernel refused.
    pub problems: Vec<Problem>,
    pub has_refusals: bool,
    /// A warning for each peer that another pod network still carries.
    pub not_taken_over: Vec<Problem>,
    /// What was repaired since the last status.
    pub repairs: Repairs,
    /// Conntrack has no stale entry left from the writes up to this one.
    pub collected: Ticket,
    /// When to apply again even if nothing has changed.
    pub deadline: Option<Instant>,
}
