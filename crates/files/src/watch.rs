//! Notices what other programs do with a file.

use std::{io, mem::MaybeUninit, path::Path, thread};

pub use rustix::fs::inotify::WatchFlags;
use rustix::fs::inotify::{self, CreateFlags};

/// Calls `notify` on a thread of its own for each of the `events` on a file called `name` in one of the `directories`. The
/// file need not exist yet, but one of the directories must.
pub fn watch(
    directories: &[&Path],
    name: &'static str,
    events: WatchFlags,
    mut notify: impl FnMut() + Send + 'static,
) -> io::Result<()> {
    let queue = inotify::init(CreateFlags::CLOEXEC)?;
    let watches = directories.iter().map(|&directory| inotify::add_watch(&queue, directory, events));
    watches.reduce(Result::or).transpose()?;
    thread::Builder::new().name(name.into()).spawn(move || {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        while let Ok(event) = reader.next() {
            if event.file_name().is_some_and(|found| found.to_bytes() == name.as_bytes()) {
                notify();
            }
        }
    })?;
    Ok(())
}
