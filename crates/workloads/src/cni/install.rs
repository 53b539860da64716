//! Puts the plugin and its configuration where runtimes look for them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::json;

use super::output::VERSIONS;

const PLUGIN: &str = "selvedge";
const CONFIGURATION: &str = "10-selvedge.conflist";
/// Still leads to this program after an upgrade has replaced its file.
const THIS_PROGRAM: &str = "/proc/self/exe";

pub fn install_binary(bin_dir: &Path) -> Result<()> {
    let target = bin_dir.join(PLUGIN);
    let stamp = |path: &Path| fs::metadata(path).and_then(|file| Ok((file.len(), file.modified()?)));
    let own = stamp(THIS_PROGRAM.as_ref()).context(THIS_PROGRAM)?;
    if stamp(&target).is_ok_and(|installed| installed == own) {
        return Ok(());
    }
    selvedge_files::create_directory(bin_dir, 0o755)?;
    selvedge_files::replace(&target, &fs::read(THIS_PROGRAM)?, 0o755)?;
    Ok(File::open(&target)?.set_modified(own.1)?)
}

/// A runtime reloads when the file is written, so one that is already right is left alone.
pub fn install_configuration(conf_dir: &Path, socket: &Path) -> Result<()> {
    let socket = std::path::absolute(socket)?;
    let socket =
        socket.to_str().with_context(|| format!("{} cannot be written in JSON", socket.display()))?;
    let content = serde_json::to_vec_pretty(&json!({
        // A runtime that knows 1.1.0 takes the newest of the list.
        "cniVersion": "1.0.0",
        "cniVersions": VERSIONS,
        "name": "selvedge",
        "plugins": [{ "type": PLUGIN, "socket": socket, "capabilities": { "portMappings": true } }],
    }))?;
    let path = conf_dir.join(CONFIGURATION);
    if selvedge_files::read(&path)?.as_ref() != Some(&content) {
        selvedge_files::create_directory(conf_dir, 0o755)?;
        selvedge_files::replace(&path, &content, 0o644)?;
    }
    Ok(())
}

/// The files that [`install_binary`] and [`install_configuration`] write.
pub fn installed_files(conf_dir: &Path, bin_dir: &Path) -> [PathBuf; 2] {
    [conf_dir.join(CONFIGURATION), bin_dir.join(PLUGIN)]
}
