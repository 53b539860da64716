//! Makes sure that only one agent has a node. Two would each take the other's table for drift, for ever.

use std::{
    fs::File,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    thread,
};

use anyhow::{Context, Result, ensure};
use selvedge_workloads::socket;

use crate::Directories;

/// Another agent has the node. This says how it shows.
#[derive(Debug, thiserror::Error)]
#[error("a Selvedge agent is running {0}; stop it first")]
pub struct Taken(String);

/// The locks on the directories last as long as the result, and that on the namespace as the process.
pub fn claim(directories: &Directories) -> Result<Vec<File>> {
    let mut paths = Vec::new();
    for directory in [&directories.state, &directories.run] {
        selvedge_files::create_directory(directory, 0o700).context("the agent needs root")?;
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

/// An abstract socket's name is unique within a network namespace. Anyone can take one, though, so it only
/// counts if its holder could be an agent.
fn claim_namespace() -> Result<()> {
    let address = SocketAddr::from_abstract_name("selvedge-agent")?;
    match UnixListener::bind_addr(&address) {
        Ok(listener) => drop(
            thread::Builder::new().name("sole".into()).spawn(move || listener.incoming().for_each(drop))?,
        ),
        Err(_) => {
            let is_agent =
                UnixStream::connect_addr(&address).is_ok_and(|holder| socket::peer_is_trusted(&holder));
            ensure!(!is_agent, Taken("in this network namespace".into()));
        }
    }
    Ok(())
}
