//! The server of a standalone cluster. It gives out subnets, addresses and ports by compare-and-swap, keeps
//! what nodes report, and feeds every node the same records. No packet of a workload passes through it.

mod admin;
mod apply;
mod authority;
mod backups;
mod bootstrap;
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
        lock(&self.state.files).servers = servers;
        state_files::update(&self.state);
        Ok(tokens::show(&self.state, ShowToken::default())?)
    }

    /// Serves until it is dropped. Everything that it has acknowledged is on disk by then. Other servers of the same
    /// store call it at `own`.
    pub async fn serve(self, own: SocketAddr) -> Result<()> {
        let (tls, state) = (self.state.authority.server_config()?, self.state.clone());
        let is_revoked = {
            let state = state.clone();
            move |certificate: &CertificateDer<'_>| {
                Peer::of(certificate).standing(&state.revocations()).is_none()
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
