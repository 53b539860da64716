//! Installs the CNI plugin and its configuration where runtimes look for them. If the disk is full, the write is
//! retried until there is room, and runtimes keep using the existing files in the meantime.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::io::Errno;
use selvedge_files::deferred::write_or_defer;

use super::loopback;

pub(crate) const PLUGIN: &str = "selvedge";

/// This path still refers to the running program after an upgrade has replaced its file.
const THIS_PROGRAM: &str = "/proc/self/exe";

/// Runtimes order CNI configurations by file name. This selects where Selvedge's file sorts.
#[derive(Clone, Copy, PartialEq)]
pub enum Precedence {
    Usual,
    /// For runtimes that use only the first configuration. It sorts before those of flannel, Calico and Antrea.
    First,
}

impl Precedence {
    pub(super) fn file(self) -> &'static str {
        if self == Self::First { "05-selvedge.conflist" } else { "10-selvedge.conflist" }
    }
}

/// Returns the name of a configuration that sorts before [`Precedence::First`], and would therefore be used instead.
pub fn preceding_configuration(conf_dir: &Path) -> Option<String> {
    let names =
        fs::read_dir(conf_dir).ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let is_configuration =
        |name: &String| [".conf", ".conflist", ".json"].iter().any(|end| name.ends_with(end));
    names.filter(is_configuration).min().filter(|first| first.as_str() < Precedence::First.file())
}

/// Installs this program as the `loopback` plugin, unless the node already has one.
pub fn install_loopback(bin_dir: &Path) -> Result<()> {
    let link = bin_dir.join(loopback::PLUGIN);
    let bin_dir = bin_dir.to_owned();
    write_or_defer(&link.clone(), move || {
        selvedge_files::create_directory(&bin_dir, 0o755)?;
        match symlink(PLUGIN, &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result.with_context(|| format!("cannot write in {}", bin_dir.display())),
        }
    })
}

pub fn install_binary(bin_dir: &Path) -> Result<()> {
    let bin_dir = bin_dir.to_owned();
    write_or_defer(&bin_dir.join(PLUGIN), move || copy_binary(&bin_dir))
}

fn copy_binary(bin_dir: &Path) -> Result<()> {
    let target = bin_dir.join(PLUGIN);
    let stamp = |path: &Path| fs::metadata(path).and_then(|file| Ok((file.len(), file.modified()?)));
    let own = stamp(THIS_PROGRAM.as_ref()).context(THIS_PROGRAM)?;
    if stamp(&target).is_ok_and(|installed| installed == own) {
        return Ok(());
    }
    selvedge_files::create_directory(bin_dir, 0o755)?;
    // A copy that cannot fit would take the last free blocks from other programs at every retry.
    // A file system without a size, such as ramfs, reports no blocks at all.
    if rustix::fs::statvfs(bin_dir)
        .is_ok_and(|disk| disk.f_blocks > 0 && disk.f_bfree.saturating_mul(disk.f_frsize) < own.0)
    {
        return Err(io::Error::from(Errno::NOSPC))
            .with_context(|| format!("cannot write {}", target.display()));
    }
    selvedge_files::replace(&target, &fs::read(THIS_PROGRAM)?, 0o755)?;
    Ok(File::open(&target)?.set_modified(own.1)?)
}

/// Runtimes then fall back to the next configuration in the directory.
pub fn remove_configuration(conf_dir: &Path, precedence: Precedence) -> Result<bool> {
    selvedge_files::remove(&conf_dir.join(precedence.file()))
}

/// The files that this module may have written.
pub fn installed_files(conf_dir: &Path, bin_dir: &Path) -> Vec<PathBuf> {
    let configurations =
        [Precedence::Usual, Precedence::First].map(|precedence| conf_dir.join(precedence.file()));
    let is_our_link = |path: &PathBuf| fs::read_link(path).is_ok_and(|target| target == Path::new(PLUGIN));
    let loopback_link = Some(bin_dir.join(loopback::PLUGIN)).filter(is_our_link);
    configurations.into_iter().chain(loopback_link).chain([bin_dir.join(PLUGIN)]).collect()
}
