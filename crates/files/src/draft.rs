//! The temporary file that new content is written to before it is renamed into place.
//!
//! Its name is predictable, so that crashes cannot pile up temporary files. Whatever already has that name is
//! therefore removed and never written to: it may be a link, or a file that another user holds open.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    process::geteuid,
};

/// How many times to retry when another process creates the temporary file first.
const ATTEMPTS: usize = 1000;

pub struct Draft<'a> {
    file: File,
    target: &'a Path,
}

pub fn path_for(target: &Path) -> PathBuf {
    target.with_file_name(format!(".{}.new", target.file_name().unwrap_or_default().display()))
}

impl<'a> Draft<'a> {
    pub fn write(target: &'a Path, content: &[u8]) -> io::Result<Self> {
        let path = path_for(target);
        let mut file = create_locked(&path)?;
        // A draft that filled the disk must not keep it full.
        file.write_all(content).inspect_err(|_| _ = fs::remove_file(&path))?;
        Ok(Self { file, target })
    }

    /// Opens the draft that an earlier [`write`](Self::write) left behind.
    pub fn find(target: &'a Path) -> Option<Self> {
        Some(Self { file: open_own(&path_for(target), 0o600)?, target })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn put_in_place(self, mode: u32) -> io::Result<()> {
        let Self { file, target } = &self;
        let path = path_for(target);
        let directory = target.parent().filter(|parent| !parent.as_os_str().is_empty());
        // The draft is removed on failure: the kernel reports a write error only once, so a second `fsync` would seem
        // to succeed.
        file.sync_all()
            .and_then(|()| file.set_permissions(fs::Permissions::from_mode(mode)))
            .and_then(|()| fs::rename(&path, target))
            .inspect_err(|_| _ = fs::remove_file(&path))?;
        drop(self);
        File::open(directory.unwrap_or(Path::new(".")))?.sync_all()
    }
}

/// Creates a file that only its owner can open. It fails if the name exists, even as a symbolic link.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

/// Whether `path` still refers to this open file.
pub fn is_named(file: &File, path: &Path) -> bool {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    matches!((file.metadata().map(identity), fs::metadata(path).map(identity)), (Ok(open), Ok(named)) if open == named)
}

/// The draft is locked, because agents that share a machine install the same files.
fn create_locked(path: &Path) -> io::Result<File> {
    for _ in 0..ATTEMPTS {
        match create_private(path) {
            Ok(file) => {
                file.lock()?;
                // Before the lock was taken, another writer may have removed it as a leftover.
                if is_named(&file, path) {
                    return Ok(file);
                }
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => remove_leftover(path)?,
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other(format!("another process keeps creating {}", path.display())))
}

/// Removes whatever is at `path`. If that is a draft of this user, it first waits for its writer to finish.
fn remove_leftover(path: &Path) -> io::Result<()> {
    let removed = fs::symlink_metadata(path).and_then(|found| {
        if !is_own(&found) {
            return fs::remove_file(path);
        }
        let file = open_without_following(path)?;
        file.lock()?;
        // The previous holder of the lock may have renamed this file into place.
        if is_named(&file, path) { fs::remove_file(path) } else { Ok(()) }
    });
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(io::Error::new(error.kind(), format!("{} is in the way: {error}", path.display())))
        }
        _ => Ok(()),
    }
}

/// Returns None unless `path` is a regular file of this user with this mode.
pub fn open_own(path: &Path, mode: u32) -> Option<File> {
    let file = open_without_following(path).ok()?;
    let found = file.metadata().ok()?;
    (is_own(&found) && found.mode() & 0o777 == mode).then_some(file)
}

/// Whether this is a regular file that no other user can have written.
fn is_own(file: &Metadata) -> bool {
    file.is_file() && file.uid() == geteuid().as_raw() && file.nlink() <= 1 && file.mode() & 0o022 == 0
}

/// Opens `path` without following a symbolic link, and without blocking if it is a FIFO.
fn open_without_following(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}
