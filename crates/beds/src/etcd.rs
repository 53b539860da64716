//! A real etcd cluster that requires TLS and client certificates.

use std::{fs, path::PathBuf, time::SystemTime};

use anyhow::{Context, Result};
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use rustix::process::Signal;
use selvedge_lab::{Daemon, Host, eventually};

pub struct Etcd {
    /// Each host runs one member.
    pub hosts: Vec<Host>,
    flags: Vec<String>,
    members: Vec<Option<Daemon>>,
    authority: Issuer<'static, KeyPair>,
}

impl Etcd {
    /// Starts the cluster and waits until it has a leader.
    pub fn start(hosts: &[Host], flags: &[&str]) -> Result<Self> {
        let mut params = CertificateParams::default();
        let key = KeyPair::generate()?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        fs::write(hosts[0].path("ca.pem"), params.self_signed(&key)?.pem())?;
        let mut etcd = Self {
            hosts: hosts.into(),
            flags: flags.iter().map(|&flag| flag.into()).collect(),
            members: hosts.iter().map(|_| None).collect(),
            authority: Issuer::new(params, key),
        };
        etcd.certify("member-", None)?;
        etcd.renew_client_certificate(None)?;
        for member in 0..hosts.len() {
            etcd.start_member(member)?;
        }
        etcd.await_member(0)?;
        Ok(etcd)
    }

    /// Replaces the certificate and the key that [`store_flags`](Self::store_flags) names.
    pub fn renew_client_certificate(&self, expiry: Option<SystemTime>) -> Result<()> {
        self.certify("", expiry)
    }

    fn certify(&self, prefix: &str, expiry: Option<SystemTime>) -> Result<()> {
        let addresses = self.hosts.iter().map(|host| host.addresses[0].to_string());
        let (mut params, key) = (CertificateParams::new(Vec::from_iter(addresses))?, KeyPair::generate()?);
        params.not_after = expiry.map_or(params.not_after, Into::into);
        fs::write(self.file(&format!("{prefix}cert.pem")), params.signed_by(&key, &self.authority)?.pem())?;
        Ok(fs::write(self.file(&format!("{prefix}key.pem")), key.serialize_pem())?)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.hosts[0].path(name)
    }

    /// The flags for `selvedge server` and `selvedge restore`. The last two are the client certificate and its key.
    pub fn store_flags(&self) -> Vec<String> {
        let hosts = Vec::from_iter(self.hosts.iter().map(|host| host.addresses[0].to_string())).join(",");
        let files = ["ca", "cert", "key"]
            .map(|name| format!("--etcd-{name}={}", self.file(&format!("{name}.pem")).display()));
        [format!("--store=etcd://{hosts}")].into_iter().chain(files).collect()
    }

    pub fn start_member(&mut self, member: usize) -> Result<()> {
        let host = &self.hosts[member];
        let peer = |host: &Host| format!("http://{}:2380", host.addresses[0]);
        let all =
            Vec::from_iter(self.hosts.iter().map(|host| format!("{}={}", host.name, peer(host)))).join(",");
        let client = format!("https://{}:2379", host.addresses[0]);
        let mut command = host.command("etcd");
        command.args([
            "--logger=zap",
            "--log-level=error",
            "--client-cert-auth",
            "--heartbeat-interval=50",
            "--election-timeout=500",
        ]);
        command
            .args(["--name", &host.name, "--initial-cluster", &all])
            .args(&self.flags)
            .arg("--data-dir")
            .arg(host.path("etcd"));
        command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
        command.args(["--listen-peer-urls", &peer(host), "--initial-advertise-peer-urls", &peer(host)]);
        for (flag, name) in [
            ("--trusted-ca-file", "ca.pem"),
            ("--cert-file", "member-cert.pem"),
            ("--key-file", "member-key.pem"),
        ] {
            command.arg(flag).arg(self.file(name));
        }
        self.members[member] = Some(Daemon::start(host, &mut command, "etcd.log")?);
        Ok(())
    }

    /// Waits until the member serves a linearizable read, which needs a quorum.
    pub fn await_member(&self, member: usize) -> Result<()> {
        eventually(|| self.post(member, "kv/range", r#"{"key": "AA=="}"#)).map(drop)
    }

    pub fn kill_member(&mut self, member: usize) -> Result<()> {
        let mut daemon = self.members[member].take().context("the member is not running")?;
        daemon.signal(Signal::KILL)?;
        daemon.await_end().map(drop)
    }

    /// Calls a member's JSON API.
    pub fn post(&self, member: usize, call: &str, body: &str) -> Result<serde_json::Value> {
        let host = &self.hosts[member];
        let mut curl = host.command("curl");
        curl.args([
            "-sSf",
            "--noproxy",
            "*",
            "--max-time",
            "10",
            "-d",
            body,
            &format!("https://{}:2379/v3/{call}", host.addresses[0]),
        ]);
        for (flag, name) in
            [("--cacert", "ca.pem"), ("--cert", "member-cert.pem"), ("--key", "member-key.pem")]
        {
            curl.arg(flag).arg(self.file(name));
        }
        Ok(serde_json::from_str(&host.namespace.run(&mut curl, b"")?)?)
    }
}
