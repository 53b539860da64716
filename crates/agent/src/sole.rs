//! Makes sure that only one agent has a node. Two would each take the other's table for drift, for ever.

use std::{
    fs::{self, File},
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::PermissionsExt,
            net::{SocketAddr, UnixListener},
        },
    },
    path::Path,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use selvedge_listener::bind::is_trusted;
use selvedge_workloads::socket;

use crate::Directories;

/// The name of an abstract socket, which is unique within a network namespace.
const NAME: &str = "selvedge-agent";
const RETRY: Duration = Duration::from_secs(1);

/// Another agent has the node. This says how it shows.
#[derive(Debug, thiserror::Error)]
#[error("a Selvedge agent is running {0}; stop it first")]
pub struct Taken(String);

/// The locks on the directories last as long as the result, and that on the namespace as the process.
pub fn claim(directories: &Directories) -> Result<Vec<File>> {
    let mut paths = Vec::new();
    for directory in [&directories.state, &directories.run] {
        selvedge_files::create_directory(directory, 0o700).context("the agent needs root")?;
        close_to_other_users(directory);
        paths.push(directory.canonicalize()?);
    }
    paths.dedup();
    let lock = |path: &std::path::PathBuf| {
        anyhow::Ok(selvedge_files::lock(path)?.ok_or_else(|| Taken(format!("with {}", path.display())))?)
    };
    let locks = paths.iter().map(lock).collect::<Result<_>>()?;
    claim_namespace()?;
    Ok(locks)
}

/// Whether another process is the agent that uses `run_dir`.
pub fn another_agent_runs(run_dir: &Path) -> bool {
    socket::listener_at(&socket::path(run_dir)).is_ok_and(|listener| listener.process != std::process::id())
}

/// Whoever can read a directory can lock it, and so keep every agent from starting. The kubelet creates ours readable
/// by all. A directory with another name may be shared with other programs, and is left as it is.
fn close_to_other_users(directory: &Path) {
    const OTHERS_READ: u32 = 0o004;
    if directory.ends_with("selvedge")
        && let Ok(mode) = fs::metadata(directory).map(|metadata| metadata.permissions().mode())
        && mode & OTHERS_READ != 0
        && let Err(error) = fs::set_permissions(directory, fs::Permissions::from_mode(mode & !OTHERS_READ))
    {
        tracing::debug!("cannot close {} to other users: {error}", directory.display());
    }
}

/// Any user can take an abstract socket's name, so it only counts if its holder could be an agent. From any other holder
/// it is taken over when it is free.
fn claim_namespace() -> Result<()> {
    let address = SocketAddr::from_abstract_name(NAME)?;
    let mut listener = UnixListener::bind_addr(&address);
    let is_agent = || socket::listener_named(NAME).is_ok_and(|holder| is_trusted(holder.user));
    ensure!(listener.is_ok() || !is_agent(), Taken("in this network namespace".into()));
    thread::Builder::new().name("sole".into()).spawn(move || {
        loop {
            while listener.as_ref().is_ok_and(|listener| listener.accept().is_ok()) {}
            thread::sleep(RETRY);
            listener = listener.or_else(|_| UnixListener::bind_addr(&address));
        }
    })?;
    Ok(())
}
