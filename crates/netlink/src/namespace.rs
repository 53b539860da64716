//! Runs code in another network namespace.

use std::{fs::File, io, os::fd::AsFd, panic::resume_unwind, path::Path, thread};

use rustix::{
    fs::{FsWord, fstatfs},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

/// Opens a namespace file. None if the path is missing, or is the plain file that a namespace is about to be mounted on
/// or has been unmounted from.
pub fn open(path: &Path) -> Option<File> {
    File::open(path)
        .ok()
        .filter(|file| fstatfs(file).is_ok_and(|stat| stat.f_type == libc::NSFS_MAGIC as FsWord))
}

/// Runs `work` on a thread of its own inside `namespace`, so that the caller's thread never moves. Sockets
/// that it opens stay in that namespace, and so do the threads and processes that it starts.
pub fn within<T: Send>(namespace: impl AsFd, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let namespace = namespace.as_fd();
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?;
            Ok(work())
        });
        thread.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_file_is_no_namespace() {
        assert!(open("/proc/self/ns/net".as_ref()).is_some());
        assert!(open(&std::env::current_exe().unwrap()).is_none());
    }
}
