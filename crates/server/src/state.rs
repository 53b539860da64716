//! The state that every call and every watch of a server shares.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use selvedge_model::Network;
use selvedge_protocol::ServerAddress;

use crate::{
    authority::Authority,
    clients::Quotas,
    cursors::Cursors,
    mutex::lock,
    presence::Presence,
    revocations::Revocations,
    snapshots::SnapshotCache,
    store::Store,
    transaction::{Result, failed},
};

pub struct State {
    pub store: Arc<Store>,
    pub directory: PathBuf,
    pub network: Network,
    pub authority: Authority,
    pub presence: Presence,
    pub snapshots: SnapshotCache,
    pub quotas: Quotas,
    revocations: Mutex<Revocations>,
    /// Locked from reading the store until the files are written, so that older content never overwrites newer.
    pub files: Mutex<FileStatus>,
    /// The port that the server listens on.
    pub port: u16,
}

/// What the server remembers between two updates of the files in its state directory.
#[derive(Default)]
pub struct FileStatus {
    /// The servers that `admin.json` should name. Empty until they are known.
    pub servers: Vec<ServerAddress>,
    pub cursors: Option<Cursors>,
    /// Why the last update failed.
    pub failure: Option<String>,
}

impl State {
    pub fn new(
        store: Arc<Store>,
        directory: &Path,
        network: Network,
        authority: Authority,
        port: u16,
    ) -> Self {
        Self {
            store,
            directory: directory.into(),
            network,
            revocations: Mutex::new(Revocations::none(authority.fingerprint())),
            authority,
            presence: Presence::default(),
            snapshots: SnapshotCache::default(),
            quotas: Quotas::default(),
            files: Mutex::default(),
            port,
        }
    }

    /// Every revocation that this server has ever seen, even if the store has since lost it.
    pub fn revocations(&self) -> MutexGuard<'_, Revocations> {
        lock(&self.revocations)
    }
}

/// Runs work that may wait for the disk or for etcd, on a thread that is allowed to block.
pub async fn blocking<T: Send + 'static>(
    state: &Arc<State>,
    work: impl FnOnce(&State) -> Result<T> + Send + 'static,
) -> Result<T> {
    let state = state.clone();
    tokio::task::spawn_blocking(move || work(&state)).await.map_err(|error| failed(error.into()))?
}
