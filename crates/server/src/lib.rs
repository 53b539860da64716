//! The server of a standalone cluster. It allocates subnets, addresses and ports by compare-and-swap, stores what
//! nodes report, and sends every node the same records. No workload traffic passes through it.

mod admin;
mod allow_lists;
mod apply;
mod authority;
mod backups;
mod bootstrap;
mod caller;
mod candidates;
mod claims;
mod clients;
mod control;
mod cursors;
mod drains;
mod labels;
mod metrics;
mod mutex;
mod nodes;
mod options;
mod peer_servers;
mod presence;
mod prune;
mod revocations;
mod rollback;
mod services;
mod snapshots;
mod state;
mod state_files;
mod store;
mod tokens;
mod transaction;
mod watch;
mod workloads;

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use rustls::pki_types::CertificateDer;
use selvedge_model::Network;
use selvedge_protocol::{
    ServerAddress,
    call::{JoinToken, ShowToken},
    listener,
};
use tokio::net::TcpListener;

pub use crate::{
    backups::{Restored, restore},
    control::Control,
    options::{NetworkOptions, Options},
    store::{Etcd, Location},
    tokens::TOKEN_LIFETIME,
};
use crate::{clients::Peer, mutex::lock, state::State};

pub struct Server {
    state: Arc<State>,
    listener: TcpListener,
}

impl Server {
    /// Opens the port and the store, and bootstraps a cluster if the store is new. Call it within a Tokio runtime.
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

    /// Returns a function that renders the Prometheus page. The function may block on the disk.
    pub fn metrics(&self) -> impl Fn() -> Result<String> + use<> {
        let state = self.state.clone();
        move || metrics::page(&state)
    }

    /// Writes the token and an administrator's credentials, which list `servers`, to the state directory. If the
    /// disk is full, they are written once there is room.
    pub fn write_credentials(&self, servers: Vec<ServerAddress>) -> Result<JoinToken> {
        lock(&self.state.files).servers = servers;
        state_files::update(&self.state);
        Ok(tokens::show(&self.state, ShowToken::default())?)
    }

    /// Serves until the future is dropped. Every acknowledged write is on disk by then. Peer servers reach this one
    /// at `own`.
    pub async fn serve(self, own: SocketAddr) -> Result<()> {
        let tls = self.state.authority.server_config()?;
        let state = self.state.clone();
        let is_revoked = {
            let state = state.clone();
            move |certificate: &CertificateDer<'_>| {
                Peer::of(certificate).valid_role(&state.revocations()).is_none()
            }
        };
        let control = Control(self.state);
        tokio::select! {
            end = listener::serve_with_revocation(self.listener, || Ok(tls.clone()), is_revoked, control) => end,
            never = peer_servers::follow(state.clone(), own), if state.store.is_shared() => match never {},
            never = state_files::keep_current(state.clone()) => match never {},
        }
    }
}
