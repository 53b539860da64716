//! Mutual TLS with the certificates that Swarm issues to its nodes. They are read again for every connection, because
//! Swarm replaces them before they expire, when its CA is rotated, and when a node changes role.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, ServerConfig,
    client::WantsClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use selvedge_model::NodeName;
use selvedge_protocol::tls::{HTTP2, provider};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{Engine, autolock};

/// Only a manager's certificate has this DNS name. It is also that certificate's organizational unit.
pub const MANAGER: &str = "swarm-manager";

const AUTHORITY: &str = "swarm-root-ca.crt";
const CERTIFICATE: &str = "swarm-node.crt";
const KEY: &str = "swarm-node.key";

#[derive(Clone)]
pub struct Trust {
    directory: PathBuf,
    /// With autolock, the encrypted key as read from disk, and the decrypted key.
    unlocked: Arc<Mutex<Option<(String, PrivatePkcs8KeyDer<'static>)>>>,
}

impl Trust {
    pub fn new(docker_root: &Path) -> Self {
        Self { directory: docker_root.join("swarm/certificates"), unlocked: Arc::default() }
    }

    /// Decrypts the node's key if autolock has encrypted it. This is cheap to call often, because it asks Docker only
    /// when the encrypted key has changed.
    pub async fn unlock(&self, engine: &Engine) -> Result<()> {
        let text = self.key_text()?;
        if is_locked(&text) && self.unlocked(&text).is_none() {
            let key = autolock::unlock(engine, &text).await.context("cannot unlock this node's key")?;
            *self.unlocked.lock().expect("a panic ends the process") = Some((text, key));
        }
        Ok(())
    }

    /// Returns this node's id and whether it is a manager, according to its certificate. None if the node has left the
    /// Swarm.
    pub fn role(&self) -> Option<(NodeName, bool)> {
        subject(certificates(&self.directory.join(CERTIFICATE)).ok()?.first()?)
    }

    pub fn client(&self) -> Result<ClientConfig> {
        let (chain, key) = self.identity()?;
        Ok(with_http2(self.client_builder()?.with_client_auth_cert(chain, key)?))
    }

    /// A client without a certificate, for a local socket that only root can open.
    pub fn anonymous_client(&self) -> Result<ClientConfig> {
        Ok(with_http2(self.client_builder()?.with_no_client_auth()))
    }

    pub fn server(&self) -> Result<ServerConfig> {
        let (chain, key) = self.identity()?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::new(self.roots()?), provider()).build()?;
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)?;
        config.alpn_protocols = vec![HTTP2.into()];
        Ok(config)
    }

    fn client_builder(&self) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(builder.with_root_certificates(self.roots()?))
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for root in certificates(&self.directory.join(AUTHORITY))? {
            roots.add(root)?;
        }
        Ok(roots)
    }

    fn identity(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let text = self.key_text()?;
        let key = if is_locked(&text) {
            self.unlocked(&text).context("this node's key is locked")?.into()
        } else {
            PrivateKeyDer::from_pem_slice(text.as_bytes()).context("this node's key is damaged")?
        };
        Ok((certificates(&self.directory.join(CERTIFICATE))?, key))
    }

    fn unlocked(&self, text: &str) -> Option<PrivatePkcs8KeyDer<'static>> {
        let unlocked = self.unlocked.lock().expect("a panic ends the process");
        unlocked.as_ref().filter(|(locked, _)| locked == text).map(|(_, key)| key.clone_key())
    }

    /// Reads the key file without its PEM headers, in which Swarm stores metadata.
    fn key_text(&self) -> Result<String> {
        let path = self.directory.join(KEY);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Vec::from_iter(text.lines().filter(|line| !line.is_empty() && !line.contains(':'))).join("\n"))
    }
}

fn is_locked(key: &str) -> bool {
    key.starts_with("-----BEGIN ENCRYPTED")
}

fn with_http2(mut config: ClientConfig) -> ClientConfig {
    config.alpn_protocols = vec![HTTP2.into()];
    config
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    all.with_context(|| format!("cannot read {}", path.display()))
}

/// Returns the node that a certificate names, and whether it is a manager. The certificate is not verified.
pub fn subject(certificate: &[u8]) -> Option<(NodeName, bool)> {
    let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
    let name = certificate.subject().iter_common_name().next()?.as_str().ok()?;
    let is_manager =
        certificate.subject().iter_organizational_unit().any(|unit| unit.as_str() == Ok(MANAGER));
    Some((NodeName::new(name), is_manager))
}
