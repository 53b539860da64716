//! Notices that iptables-legacy has run. The kernel announces none of its changes, but each command closes the lock file.

use std::{io, path::Path, sync::mpsc::SyncSender};

use selvedge_files::WatchFlags;

/// The second is the host's `/run` as the agent's pod sees it. The lock file is not there until a command has run.
const DIRECTORIES: [&str; 2] = ["/run", "/proc/1/root/run"];

pub fn watch(wake: SyncSender<()>) -> io::Result<()> {
    selvedge_files::watch(&DIRECTORIES.map(Path::new), "xtables.lock", WatchFlags::CLOSE, move || {
        _ = wake.try_send(())
    })
}
