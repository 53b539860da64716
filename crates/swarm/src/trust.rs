//! Mutual TLS with the certificates that Swarm gave its nodes. They are read for every connection, because Swarm
//! replaces them: when they age, when its authority is rotated, and when a node changes its role.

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

/// Only a manager's certificate has this name, and has it as its unit too.
pub const MANAGER: &str = "swarm-manager";

const AUTHORITY: &str = "swarm-root-ca.crt";
const CERTIFICATE: &str = "swarm-node.crt";
const KEY: &str = "swarm-node.key";

#[derive(Clone)]
pub struct Trust {
    directory: PathBuf,
    /// With autolock: the key as it is on disk, and as it is used.
    unlocked: Arc<Mutex<Option<(String, PrivatePkcs8KeyDer<'static>)>>>,
}

impl Trust {
    pub fn new(docker_root: &Path) -> Self {
        Self { directory: docker_root.join("swarm/certificates"), unlocked: Arc::default() }
    }

    /// Call this often. It asks Docker only when the key on disk is locked, and new.
    pub async fn unlock(&self, engine: &Engine) -> Result<()> {
        let text = self.key_text()?;
        if is_locked(&text) && self.unlocked(&text).is_none() {
            let key = autolock::unlock(engine, &text).await.context("cannot unlock this node's key")?;
            *self.unlocked.lock().expect("a panic ends the process") = Some((text, key));
        }
        Ok(())
    }

    /// This node and whether it is a manager, as Swarm's certificate has it. None if it has left its Swarm.
    pub fn role(&self) -> Option<(NodeName, bool)> {
        subject(certificates(&self.directory.join(CERTIFICATE)).ok()?.first()?)
    }

    pub fn client(&self) -> Result<ClientConfig> {
        let (chain, key) = self.own()?;
        Ok(with_http2(self.verifying()?.with_client_auth_cert(chain, key)?))
    }

    /// For a socket that only root can open.
    pub fn anonymous_client(&self) -> Result<ClientConfig> {
        Ok(with_http2(self.verifying()?.with_no_client_auth()))
    }

    pub fn server(&self) -> Result<ServerConfig> {
        let (chain, key) = self.own()?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::new(self.roots()?), provider()).build()?;
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)?;
        config.alpn_protocols = vec![HTTP2.into()];
        Ok(config)
    }

    fn verifying(&self) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(builder.with_root_certificates(self.roots()?))
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        certificates(&self.directory.join(AUTHORITY))?.into_iter().try_for_each(|root| roots.add(root))?;
        Ok(roots)
    }

    fn own(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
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

    /// Without the PEM's headers, in which Swarm keeps notes of its own.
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

/// The node that a certificate names, and whether as a manager. It does not verify it.
pub fn subject(certificate: &[u8]) -> Option<(NodeName, bool)> {
    let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
    let name = certificate.subject().iter_common_name().next()?.as_str().ok()?;
    let is_manager =
        certificate.subject().iter_organizational_unit().any(|unit| unit.as_str() == Ok(MANAGER));
    Some((NodeName::new(name), is_manager))
}
