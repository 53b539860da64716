//! The process's limit on open files, of which each listener and queue may use a fixed part.

use std::io;

use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

/// Raises the soft limit, which is usually 1,024, to the hard limit. Call it before computing any [`budget`].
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

/// Whether an error means that this host has run out of descriptors, memory, ports or epoll watches. Such an error says
/// nothing about the other end.
pub fn is_exhaustion(error: &io::Error) -> bool {
    let codes = [
        Errno::MFILE,
        Errno::NFILE,
        Errno::NOMEM,
        Errno::NOBUFS,
        Errno::ADDRINUSE,
        Errno::AGAIN,
        Errno::NOSPC,
    ];
    Errno::from_io_error(error).is_some_and(|code| codes.contains(&code))
}
