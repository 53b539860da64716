//! The connections to etcd's members, and the certificates that they were set up with.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::location::Etcd;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Limits how much of a large response a small one has to wait for: 0.4 seconds' worth at 10 Mbit/s.
const WINDOW_BYTES: u32 = 512 << 10;

/// The contents of the files that an [`Etcd`] names.
#[derive(PartialEq)]
pub struct TlsFiles {
    authority: Option<Vec<u8>>,
    /// The client certificate and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl TlsFiles {
    pub fn read(etcd: &Etcd) -> Result<Self> {
        let read = |path: &Path| {
            selvedge_files::read_at_most(path, 16 << 20)?
                .with_context(|| format!("there is no file {}", path.display()))
        };
        let identity =
            etcd.identity.as_ref().map(|(certificate, key)| anyhow::Ok((read(certificate)?, read(key)?)));
        Ok(Self {
            authority: etcd.authority.as_deref().map(read).transpose()?,
            identity: identity.transpose()?,
        })
    }

    fn config(&self) -> Option<ClientTlsConfig> {
        let config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.authority.as_ref()?));
        Some(match &self.identity {
            Some((certificate, key)) => config.identity(Identity::from_pem(certificate, key)),
            None => config,
        })
    }
}

pub struct Channels {
    /// One for each endpoint. Each connects when it is first used.
    pub all: Vec<Channel>,
    pub files: TlsFiles,
}

impl Channels {
    /// Call this within a Tokio runtime.
    pub fn open(etcd: &Etcd, files: TlsFiles) -> Result<Self> {
        let tls = files.config();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let channel = |host: &String| {
            let endpoint = Endpoint::from_shared(format!("{scheme}://{host}"))
                .with_context(|| format!("{host:?} is not a host and a port"))?
                .connect_timeout(CONNECT_TIMEOUT)
                .initial_connection_window_size(WINDOW_BYTES)
                // etcd disconnects a client that pings more often than every 5 seconds.
                .http2_keep_alive_interval(Duration::from_secs(10))
                .keep_alive_timeout(Duration::from_secs(5));
            let endpoint = tls.clone().into_iter().try_fold(endpoint, Endpoint::tls_config);
            Ok(endpoint.context("the certificates for etcd are not usable")?.connect_lazy())
        };
        Ok(Self { all: etcd.endpoints.iter().map(channel).collect::<Result<_>>()?, files })
    }
}
