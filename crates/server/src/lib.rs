//! The server of a standalone cluster. It gives out subnets, addresses and ports by compare-and-swap, keeps
//! what nodes report, and feeds every node the same records. No packet of a workload passes through it.

mod admin;
mod authority;
mod backups;
mod claims;
mod clients;
mod colleagues;
mod control;
mod cursors;
mod drains;
mod founding;
mod labels;
mod metrics;
mod nodes;
mod presence;
mod revocations;
mod services;
mod state_files;
mod store;
mod tokens;
mod transaction;
mod watch;
mod workloads;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::Result;
use rustls::pki_types::CertificateDer;
use selvedge_model::Network;
use selvedge_protocol::{
    ServerAddress,
    call::{JoinToken, ShowToken},
    listener,
    wire::control_server::ControlServer,
};
use tokio::net::TcpListener;

use crate::{
    authority::Authority,
    clients::{Peer, Quotas},
    presence::Presence,
    revocations::Revocations,
    state_files::StateFiles,
    store::Store,
    watch::Snapshots,
};
pub use crate::{
    backups::{Restored, restore},
    control::Control,
    founding::NetworkOptions,
    store::{Etcd, Location},
    tokens::TOKEN_LIFETIME,
};

pub struct Options {
    pub state_dir: PathBuf,
    pub store: Location,
    /// None for the default port at every address.
    pub listen: Option<SocketAddr>,
    pub network: NetworkOptions,
    /// Of a new cluster's token. None for no end.
    pub token_lifetime: Option<Duration>,
}

pub struct Server {
    state: Arc<State>,
    listener: TcpListener,
}

/// What every call and every watch shares.
struct State {
    store: Arc<Store>,
    directory: PathBuf,
    network: Network,
    authority: Authority,
    presence: Presence,
    snapshots: Snapshots,
    quotas: Quotas,
    revocations: Mutex<Revocations>,
    files: StateFiles,
    /// That the server listens on.
    port: u16,
}

impl State {
    fn new(store: Arc<Store>, directory: &Path, network: Network, authority: Authority, port: u16) -> Self {
        let revocations = Mutex::new(Revocations::none(authority.fingerprint()));
        let (directory, (presence, snapshots, quotas, files)) = (directory.into(), Default::default());
        Self { store, directory, network, authority, presence, snapshots, quotas, revocations, files, port }
    }

    /// All that this server has ever known to be revoked.
    fn revocations(&self) -> MutexGuard<'_, Revocations> {
        store::lock(&self.revocations)
    }
}

impl Server {
    /// Founds a cluster if the store is new. It must be called within a Tokio runtime.
    pub fn open(options: &Options) -> Result<Self> {
        let listener = listener::bind(options.listen)?;

        let Control(state) = Control::open(options, listener.local_addr()?.port())?;
        Ok(Self { state, listener })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    pub fn network(&self) -> &Network {
        &self.state.network
    }

    /// What makes a page for Prometheus. It may wait for the disk.
    pub fn metrics(&self) -> impl Fn() -> Result<String> + use<> {
        let state = self.state.clone();
        move || metrics::page(&state)
    }

    /// Leaves the token and an administrator's credentials, which name `servers`, in the state directory. What a full disk
    /// cannot take is written once there is room.
    pub fn write_credentials(&self, servers: Vec<ServerAddress>) -> Result<JoinToken> {
        self.state.files.name_servers(servers);
        state_files::update(&self.state);
        Ok(tokens::show(&self.state, ShowToken::default())?)
    }

    /// Serves until it is dropped. Everything that it has acknowledged is on disk by then. Other servers of the same
    /// store call it at `own`.
    pub async fn serve(self, own: SocketAddr) -> Result<()> {
        let (tls, state) = (self.state.authority.server_config()?, self.state.clone());
        let is_revoked = {
            let state = state.clone();
            move |certificate: &CertificateDer<'_>| Peer::of(certificate).standing(&state).is_none()
        };
        let control = ControlServer::new(Control(self.state));
        tokio::select! {
            end = listener::serve_with_revocation(self.listener, || Ok(tls.clone()), is_revoked, control) => end,
            never = colleagues::follow(state.clone(), own), if state.store.is_shared() => match never {},
            never = state_files::keep_current(state.clone()) => match never {},
        }
    }
}
