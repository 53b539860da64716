//! Notices that iptables-legacy has run. The kernel announces none of its changes, but each command closes the lock file.

use std::{io, mem::MaybeUninit, sync::mpsc::SyncSender, thread};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// The second is the host's `/run` as the agent's pod sees it. The lock file is not there until a command has run.
const DIRECTORIES: [&str; 2] = ["/run", "/proc/1/root/run"];

pub fn watch(wake: SyncSender<()>) -> io::Result<()> {
    let events = inotify::init(CreateFlags::CLOEXEC)?;
    let [own, of_host] =
        DIRECTORIES.map(|directory| inotify::add_watch(&events, directory, WatchFlags::CLOSE));
    own.or(of_host)?;
    thread::Builder::new().name("xtables-lock".into()).spawn(move || {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        while let Ok(event) = reader.next() {
            if event.file_name() == Some(c"xtables.lock") {
                _ = wake.try_send(());
            }
        }
    })?;
    Ok(())
}
