//! Keeps `workloads.json` up to date.
//!
//! While that file cannot be written, the current state is kept in a fallback file in the run directory. Without it, a
//! restarted agent would reopen a host port that was closed, or put a failing backend back into rotation. The fallback
//! need not survive a reboot, because no workload does.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Result;
use selvedge_files::{Stored, deferred::RETRY_PERIOD};

use super::State;

pub struct Storage {
    path: PathBuf,
    fallback: PathBuf,
    /// If the fallback exists, it is at least as new as the file and its draft.
    has_fallback: bool,
    has_draft: bool,
    is_changed: bool,
    /// Why the last write failed, and when to try again.
    failure: Option<(String, Instant)>,
}

impl Storage {
    pub fn files(state_dir: &Path, run_dir: &Path) -> [PathBuf; 2] {
        [state_dir.join("workloads.json"), run_dir.join("workloads.unsaved.json")]
    }

    /// Loads the newest state without writing anything.
    pub fn open(state_dir: &Path, run_dir: &Path) -> Result<(Self, State)> {
        let [path, fallback] = Self::files(state_dir, run_dir);
        let saved = State::load_latest(&path)?;
        let unsaved = State::load(&fallback)?;
        let has_fallback = unsaved.is_some();
        // The last run may have left a draft.
        let storage =
            Self { path, fallback, has_fallback, has_draft: true, is_changed: has_fallback, failure: None };
        Ok((storage, unsaved.or(saved).unwrap_or_default()))
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|(reason, _)| reason.as_str())
    }

    pub fn mark_changed(&mut self) {
        self.is_changed = true;
    }

    pub fn flush(&mut self, state: &State) {
        if self.is_changed || self.failure.as_ref().is_some_and(|(_, retry)| *retry <= Instant::now()) {
            // The error is kept for `failure`.
            _ = self.draft(state);
        }
    }

    /// Writes the state without waiting for the disk.
    pub fn draft(&mut self, state: &State) -> Result<()> {
        self.is_changed = false;
        if self.has_fallback {
            self.write_fallback(state);
        }
        let drafted = state.draft(&self.path);
        self.has_draft = drafted.is_ok();
        match (&drafted, &mut self.failure) {
            (Err(error), _) => self.fail(error, state),
            (Ok(()), Some((_, retry))) => *retry = Instant::now() + RETRY_PERIOD,
            (Ok(()), None) => {}
        }
        drafted
    }

    /// Syncs the draft to disk. Some file systems report that they are full only at this point.
    pub fn commit(&mut self, state: &State) {
        if !std::mem::take(&mut self.has_draft) {
            return;
        }
        match State::commit(&self.path) {
            Err(error) => self.fail(&error, state),
            Ok(_) if self.is_changed => {}
            Ok(_) => {
                self.failure = None;
                self.has_fallback = self.has_fallback && selvedge_files::remove(&self.fallback).is_err();
            }
        }
    }

    fn fail(&mut self, error: &anyhow::Error, state: &State) {
        self.failure = Some((format!("{error:#}"), Instant::now() + RETRY_PERIOD));
        if !self.has_fallback {
            self.write_fallback(state);
        }
    }

    fn write_fallback(&mut self, state: &State) {
        self.has_fallback = state.save(&self.fallback).is_ok();
        if !self.has_fallback {
            _ = selvedge_files::remove(&self.fallback);
        }
    }
}
