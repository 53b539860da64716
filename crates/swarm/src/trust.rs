//! Mutual TLS with the certificates that Swarm gave its nodes. They are read for every connection, because Swarm
//! replaces them: when they age, when its authority is rotated, and when a node changes its role.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, ServerConfig,
    client::WantsClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use selvedge_model::NodeName;
use selvedge_protocol::tls::{HTTP2, provider};
use x509_parser::prelude::{FromDer, X509Certificate};

/// Only a manager's certificate has this name, and has it as its unit too.
pub const MANAGER: &str = "swarm-manager";

const AUTHORITY: &str = "swarm-root-ca.crt";
const CERTIFICATE: &str = "swarm-node.crt";
const KEY: &str = "swarm-node.key";

#[derive(Clone)]
pub struct Trust {
    /// Swarm's own.
    directory: PathBuf,
    /// With files of the same names, for use in place of those.
    stand_in: Option<PathBuf>,
}

impl Trust {
    pub fn new(docker_root: &Path, stand_in: Option<PathBuf>) -> Self {
        Self { directory: docker_root.join("swarm/certificates"), stand_in }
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
        for directory in [&self.directory].into_iter().chain(&self.stand_in) {
            certificates(&directory.join(AUTHORITY))?.into_iter().try_for_each(|root| roots.add(root))?;
        }
        Ok(roots)
    }

    /// A node that is given only an authority, to trust its locked managers, keeps its own key.
    fn own(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let directory = self.stand_in.as_ref().filter(|it| it.join(KEY).exists()).unwrap_or(&self.directory);
        let path = directory.join(KEY);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        if text.contains("ENCRYPTED") {
            bail!("{} is encrypted, as with autolock; give --swarm-credentials", path.display());
        }
        // Swarm keeps notes of its own in the PEM's headers.
        let bare = Vec::from_iter(text.lines().filter(|line| !line.contains(':'))).join("\n");
        let key = PrivateKeyDer::from_pem_slice(bare.as_bytes())
            .with_context(|| format!("{} is damaged", path.display()))?;
        Ok((certificates(&directory.join(CERTIFICATE))?, key))
    }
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
