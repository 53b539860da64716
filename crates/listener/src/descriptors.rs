//! The process's limit on open files, of which each listener and queue may use a fixed part.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit, which is usually 1,024, to the hard limit. Call it before any [`budget`] is worked out.
pub fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    // If this fails, the budgets follow the lower limit.
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Returns `percent` of the limit, but at least 1 and at most `most`.
pub fn budget(percent: u64, most: usize) -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    usize::try_from(limit.saturating_mul(percent) / 100).unwrap_or(most).clamp(1, most)
}
