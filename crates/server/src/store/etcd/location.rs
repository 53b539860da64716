//! The endpoints, key prefix and TLS files of an etcd store.

use std::{fmt, net::SocketAddr, path::PathBuf};

use anyhow::{Result, bail, ensure};
use selvedge_model::words::quoted;

/// `etcd://HOST[:PORT],…[/PREFIX]`.
#[derive(Clone)]
pub struct Etcd {
    pub(super) endpoints: Vec<String>,
    pub(super) prefix: String,
    /// The CA certificate. Without it, TLS is not used.
    pub(super) authority: Option<PathBuf>,
    /// The client certificate and its key.
    pub(super) identity: Option<(PathBuf, PathBuf)>,
}

impl Etcd {
    pub const SCHEME: &str = "etcd://";

    /// `rest` is what follows the scheme. Without an `authority`, every host must be this machine, unless `plaintext`
    /// allows otherwise.
    pub fn new(
        rest: &str,
        authority: Option<PathBuf>,
        identity: Option<(PathBuf, PathBuf)>,
        plaintext: bool,
    ) -> Result<Self> {
        ensure!(!rest.contains('@'), "etcd's passwords are not supported; give --etcd-cert and --etcd-key");
        ensure!(identity.is_none() || authority.is_some(), "--etcd-cert needs --etcd-ca");
        let (hosts, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let endpoint = |host: &str| {
            ensure!(!host.is_empty(), "write etcd://HOST[:PORT], with commas between several");
            let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
            Ok(if has_port { host.into() } else { format!("{host}:2379") })
        };
        let endpoints: Vec<String> = hosts.split(',').map(str::trim).map(endpoint).collect::<Result<_>>()?;
        if authority.is_none()
            && !plaintext
            && let Some(remote) = endpoints.iter().find(|endpoint| !is_loopback(endpoint))
        {
            bail!(
                "the cluster's keys would go to etcd at {} unencrypted; \
                 give --etcd-ca for TLS, or --etcd-plaintext if you trust the network",
                quoted(remote)
            );
        }
        let prefix = Some(prefix.trim_matches('/')).filter(|prefix| !prefix.is_empty()).unwrap_or("selvedge");
        Ok(Self { endpoints, prefix: format!("/{prefix}/"), authority, identity })
    }
}

/// Only the name `localhost` counts as loopback. Other names are not resolved, because their address could change
/// before a later connection.
fn is_loopback(endpoint: &str) -> bool {
    match endpoint.parse::<SocketAddr>() {
        Ok(address) => address.ip().to_canonical().is_loopback(),
        Err(_) => endpoint.rsplit_once(':').is_some_and(|(host, _)| host.eq_ignore_ascii_case("localhost")),
    }
}

impl fmt::Display for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", Self::SCHEME, self.endpoints.join(","), self.prefix.trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_spoken_to_without_tls_by_default() {
        for local in ["127.0.0.1", "[::1]:2380/prefix", "localhost,127.0.0.2:99"] {
            assert!(Etcd::new(local, None, None, false).is_ok(), "{local}");
        }
        for remote in
            ["192.0.2.1", "[2001:db8::1]", "127.0.0.1,etcd", "localhost.example", "127.0.0.1.example"]
        {
            let refusal = Etcd::new(remote, None, None, false).err().unwrap().to_string();
            assert!(refusal.contains("--etcd-plaintext"), "{refusal}");
            assert!(Etcd::new(remote, None, None, true).is_ok());
            assert!(Etcd::new(remote, Some("ca.pem".into()), None, false).is_ok());
        }
    }
}
