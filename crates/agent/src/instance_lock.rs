//! Ensures that only one agent runs on a node. Two would keep replacing each other's table.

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

/// The name of an abstract socket, which is unique within a network namespace.
const NAME: &str = "selvedge-agent";
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Another agent is running. The text says where it was found.
#[derive(Debug, thiserror::Error)]
#[error("a Selvedge agent is running {0}; stop it first")]
pub struct AlreadyRunning(String);

/// The directories stay locked until the result is dropped, and the network namespace until the process exits.
pub fn acquire(state_dir: &Path, run_dir: &Path) -> Result<Vec<File>> {
    let mut paths = Vec::new();
    for directory in [state_dir, run_dir] {
        selvedge_files::create_directory(directory, 0o700).context("the agent needs root")?;
        close_to_other_users(directory);
        paths.push(directory.canonicalize()?);
    }
    paths.dedup();
    let lock = |path: &std::path::PathBuf| {
        anyhow::Ok(
            selvedge_files::lock(path)?.ok_or_else(|| AlreadyRunning(format!("with {}", path.display())))?,
        )
    };
    let locks = paths.iter().map(lock).collect::<Result<_>>()?;
    lock_namespace()?;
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

/// Any user can take an abstract socket's name, so it only counts if its holder could be an agent. If another user has
/// the name, this agent starts anyway and takes the name once it is free.
fn lock_namespace() -> Result<()> {
    let address = SocketAddr::from_abstract_name(NAME)?;
    let mut listener = UnixListener::bind_addr(&address);
    let is_agent = || socket::listener_named(NAME).is_ok_and(|holder| is_trusted(holder.user));
    ensure!(listener.is_ok() || !is_agent(), AlreadyRunning("in this network namespace".into()));
    thread::Builder::new().name("instance-lock".into()).spawn(move || {
        loop {
            while listener.as_ref().is_ok_and(|listener| listener.accept().is_ok()) {}
            thread::sleep(RETRY_INTERVAL);
            listener = listener.or_else(|_| UnixListener::bind_addr(&address));
        }
    })?;
    Ok(())
}
