//! The cluster's certificate authority, and the secret of its join token. Both live in the store, so the
//! store is all that a backup needs.

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKey, PublicKeyData,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject};
use selvedge_model::{NodeName, Timestamp};
use selvedge_protocol::{Credentials, Fingerprint, Role, Token, random, tls};
use serde::{Deserialize, Serialize};

use time::{Duration, OffsetDateTime};

/// The key of the [`Secrets`] record.
pub const SECRETS: &str = "secrets";

const NODE_LIFETIME: Duration = Duration::days(90);

/// The stored form of the CA and the join token. The certificate and the key are PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secrets {
    pub certificate: String,
    key: String,
    pub token_secret: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_expires: Option<Timestamp>,
}

impl Secrets {
    /// The token expires at `token_expires`, if ever.
    pub fn generate(token_expires: Option<Timestamp>) -> Result<Self> {
        let mut params = params("authority", "selvedge");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate()?;
        Ok(Self {
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
            token_secret: Token::new_secret(),
            token_expires,
        })
    }
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
}

/// The public key of a signing request with a valid signature. Everything else in the request is ignored.
pub struct ProvenKey(PublicKey);

impl ProvenKey {
    pub fn from_request(pem: &str) -> Result<Self> {
        Ok(Self(
            CertificateSigningRequestParams::from_pem(pem)
                .context("the signing request is not valid")?
                .public_key,
        ))
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.0.subject_public_key_info())
    }
}

impl Authority {
    pub fn new(Secrets { certificate, key, .. }: Secrets) -> Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(&certificate, KeyPair::from_pem(&key)?)?;
        Ok(Self { issuer, certificate: CertificateDer::from_pem_slice(certificate.as_bytes())? })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.certificate)
    }

    /// Returns PEM.
    pub fn certify_node(&self, name: &NodeName, key: &ProvenKey) -> Result<String> {
        let mut params = params(Role::NODE, name.as_str());
        params.not_after = OffsetDateTime::now_utc() + NODE_LIFETIME;
        Ok(self.issue(params, ExtendedKeyUsagePurpose::ClientAuth, &key.0)?.pem())
    }

    /// Issues administrator's credentials with this admin id. They list no server yet.
    pub fn new_admin(&self, id: &str) -> Result<Credentials> {
        let credentials = Credentials::generate(Vec::new(), self.fingerprint())?;
        let key = KeyPair::from_pem(&credentials.key)?;
        let certificate = self.issue(params(Role::ADMIN, id), ExtendedKeyUsagePurpose::ClientAuth, &key)?;
        Ok(Credentials { certificate: Some(certificate.pem()), ..credentials })
    }

    /// The server's TLS configuration, with a new key that never leaves this process.
    pub fn server_config(&self) -> Result<rustls::ServerConfig> {
        let mut params = params("server", tls::SERVER_NAME);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(tls::SERVER_NAME.try_into()?)];
        let key = KeyPair::generate()?;
        let own = self.issue(params, ExtendedKeyUsagePurpose::ServerAuth, &key)?;
        tls::server(
            self.certificate.clone(),
            own.into(),
            PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        )
    }

    fn issue(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
        key: &impl PublicKeyData,
    ) -> Result<Certificate> {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![purpose];
        Ok(params.signed_by(key, &self.issuer)?)
    }
}

/// Certificates are valid from 1970 and do not expire by default, because a machine that boots with a wrong clock
/// must still get its network.
fn params(unit: &str, name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(random::<16>().to_vec().into());
    params.not_before = OffsetDateTime::UNIX_EPOCH;
    params.not_after = rcgen::date_time_ymd(9999, 12, 31);
    params
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn a_node_renews_with_a_third_of_its_time_left() {
        let authority = Authority::new(Secrets::generate(None).unwrap()).unwrap();
        let mut credentials = Credentials::generate(Vec::new(), authority.fingerprint()).unwrap();
        let name = NodeName::new("n1");
        let key = ProvenKey::from_request(&credentials.signing_request().unwrap()).unwrap();
        credentials.certificate = Some(authority.certify_node(&name, &key).unwrap());

        assert_eq!(credentials.role(), Some(Role::Node(name, key.fingerprint())));
        let due =
            |days: u64| credentials.needs_renewal(SystemTime::now() + Duration::from_secs(days * 86_400));
        assert_eq!([0, 59, 61, 1000].map(due), [false, false, true, true]);
    }
}
