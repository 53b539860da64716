//! A client's key and certificate, and the role that the certificate grants.

use std::{
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use selvedge_files::Stored;
use selvedge_model::NodeName;
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{Fingerprint, ServerAddress};

/// A node saves its key before it asks to join, so that it can retry with the same key if the response is lost.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub servers: Vec<ServerAddress>,
    /// The fingerprint of the cluster's CA certificate.
    pub authority: Fingerprint,
    /// PEM.
    pub key: String,
    /// PEM. None until the server has issued one.
    pub certificate: Option<String>,
}

impl Stored for Credentials {
    const FORMAT: u32 = 1;
    const MAX_BYTES: u64 = 1 << 20;
}

impl Credentials {
    pub fn admin_path(state_dir: &Path) -> PathBuf {
        state_dir.join("admin.json")
    }

    pub fn node_path(state_dir: &Path) -> PathBuf {
        state_dir.join("node.json")
    }

    pub fn generate(servers: Vec<ServerAddress>, authority: Fingerprint) -> Result<Self> {
        Ok(Self { servers, authority, key: KeyPair::generate()?.serialize_pem(), certificate: None })
    }

    /// Returns a certificate signing request, as PEM. It only proves that the sender has the key.
    pub fn signing_request(&self) -> Result<String> {
        let key = KeyPair::from_pem(&self.key).context("the private key is damaged")?;
        Ok(CertificateParams::default().serialize_request(&key)?.pem()?)
    }

    pub fn role(&self) -> Option<Role> {
        Role::of(&self.certificate_der()?)
    }

    /// See [`Role::admin_id`].
    pub fn admin_id(&self) -> Option<String> {
        Role::admin_id(&self.certificate_der()?)
    }

    /// Whether the certificate is missing or has less than 30 days left.
    pub fn needs_renewal(&self, now: SystemTime) -> bool {
        const MARGIN_SECONDS: i64 = 30 * 86_400;
        let expiry = |der: CertificateDer<'_>| {
            Some(X509Certificate::from_der(&der).ok()?.1.validity().not_after.timestamp())
        };
        let now = now.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64);
        self.certificate_der().and_then(expiry).is_none_or(|expiry| expiry - now < MARGIN_SECONDS)
    }

    pub(crate) fn certificate_der(&self) -> Option<CertificateDer<'static>> {
        CertificateDer::from_pem_slice(self.certificate.as_ref()?.as_bytes()).ok()
    }
}

/// The role that a certificate grants. The subject's organizational unit is the role, and its common name is the
/// node's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    /// A node's name, and the fingerprint of its public key.
    Node(NodeName, Fingerprint),
}

impl Role {
    pub const ADMIN: &str = "admin";
    pub const NODE: &str = "node";

    /// The common name in an administrator's certificate. A server accepts only the admin id in its store, so
    /// changing the stored id revokes all earlier certificates.
    pub fn admin_id(certificate: &[u8]) -> Option<String> {
        let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
        let subject = certificate.subject();
        let is_admin = subject.iter_organizational_unit().next()?.as_str() == Ok(Self::ADMIN);
        Some(subject.iter_common_name().next()?.as_str().ok()?.into()).filter(|_| is_admin)
    }

    /// Reads a certificate, and does not verify it.
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
        let subject = certificate.subject();
        let name = subject.iter_common_name().next()?.as_str().ok()?;
        match subject.iter_organizational_unit().next()?.as_str().ok()? {
            Self::ADMIN => Some(Self::Admin),
            Self::NODE => {
                Some(Self::Node(NodeName::new(name), Fingerprint::of(certificate.public_key().raw)))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Credentials>("1/admin.json");
        selvedge_files::samples::assert_loads_without_loss::<super::Credentials>("1/node.json");
    }
}
