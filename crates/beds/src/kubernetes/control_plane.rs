//! etcd and kube-apiserver on a lab host, and an administrator's client for them.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, ensure};
use hyper::Request;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustix::process::Signal;
use selvedge_kubernetes::Access;
use selvedge_lab::{Daemon, Host, eventually};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use super::objects;
use crate::shell;

/// kube-apiserver's static token file. The tokens `admin` and `agent` also name the kubeconfig files.
const USERS: &str = "admin,admin,1,system:masters\nagent,system:serviceaccount:kube-system:selvedge,2\n";

pub struct ControlPlane {
    pub host: Host,
    service_ranges: String,
    /// The runtime's worker thread is in the host's network namespace.
    runtime: Runtime,
    client: kube::Client,
    api_server: Option<Daemon>,
}

impl ControlPlane {
    pub fn start(host: &Host, service_ranges: &str) -> Result<Self> {
        write_credentials(host)?;
        let mut etcd = host.command("etcd");
        etcd.arg("--data-dir").arg(host.path("etcd")).args([
            "--unsafe-no-fsync",
            "--logger=zap",
            "--log-level=error",
        ]);
        etcd.args([
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
        ]);
        etcd.arg("--listen-peer-urls=http://127.0.0.1:2380");
        Daemon::start(host, &mut etcd, "etcd.log")?;

        let runtime =
            host.namespace.enter(|| Builder::new_multi_thread().worker_threads(1).enable_all().build())?;
        let access = Access { kubeconfig: Some(host.path("admin.kubeconfig")), server: None };
        let (client, _) = runtime.block_on(selvedge_kubernetes::connect(&access))?;
        let mut plane = Self {
            host: host.clone(),
            service_ranges: service_ranges.into(),
            runtime,
            client,
            api_server: None,
        };
        plane.start_api_server()?;
        Ok(plane)
    }

    pub fn start_api_server(&mut self) -> Result<()> {
        let host = &self.host;
        let file = |name: &str| host.path(name).display().to_string();
        let mut command = host.command("kube-apiserver");
        command.args([
            "--etcd-servers=http://127.0.0.1:2379".into(),
            format!("--advertise-address={}", host.addresses[0]),
            "--bind-address=::".into(),
            format!("--service-cluster-ip-range={}", self.service_ranges),
            format!("--cert-dir={}", file("")),
            format!("--tls-cert-file={}", file("server.crt")),
            format!("--tls-private-key-file={}", file("server.key")),
            format!("--token-auth-file={}", file("users.csv")),
            format!("--service-account-key-file={}", file("accounts.pub")),
            format!("--service-account-signing-key-file={}", file("accounts.key")),
        ]);
        command
            .args(["--service-account-issuer=https://kubernetes.default.svc", "--authorization-mode=RBAC"]);
        command.args(["--allow-privileged", "--kubelet-preferred-address-types=InternalIP"]);
        let mut daemon = Daemon::start(host, &mut command, "apiserver.log")?;
        let is_ready =
            || self.call("GET", "/readyz", "", &Value::Null).and_then(|_| self.get("namespaces/kube-system"));
        // On an emulated machine the API server takes minutes to start, which is longer than one deadline.
        (0..4).any(|_| daemon.await_ready(|_| is_ready().map(|_| Ok(()))).is_ok());
        is_ready().context("the API server did not start")?;
        self.api_server = Some(daemon);
        Ok(())
    }

    pub fn kill_api_server(&mut self) -> Result<()> {
        let mut daemon = self.api_server.take().context("the API server is not running")?;
        daemon.signal(Signal::KILL)?;
        daemon.await_end().map(drop)
    }

    /// `user` is `admin` or `agent`.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.host.path(&format!("{user}.kubeconfig"))
    }

    /// Starts an agent without waiting for it.
    pub fn spawn_agent(&self, node: &Host, flags: &[&str]) -> Result<Daemon> {
        let mut command = node.command(node.program());
        command.args(["agent", "--kubernetes", "--kubeconfig"]).arg(self.kubeconfig("agent")).args(flags);
        Daemon::start(node, &mut command, "log")
    }

    /// Creates the Node object. The node's default route points at the control plane's host, which forwards nothing.
    pub fn register(&self, node: &Host, subnets: &[String]) -> Result<()> {
        for router in &self.host.addresses {
            shell(&node.namespace, &format!("ip route add default via {router}"))?;
        }
        self.put(&objects::node(node, subnets))
    }

    pub fn kubectl(&self, line: &str, input: &str) -> Result<String> {
        let mut kubectl = self.host.command("kubectl");
        kubectl.env("HOME", self.host.path("")).env("KUBECONFIG", self.kubeconfig("admin"));
        kubectl.current_dir(repository()).args(line.split_whitespace());
        self.host.namespace.run(&mut kubectl, input.as_bytes()).with_context(|| format!("kubectl {line}"))
    }

    /// Creates or replaces an object. Its status is set too, if it has one.
    pub fn put(&self, object: &Value) -> Result<()> {
        let (_, resource) = names(object)?;
        if self.get(&resource).is_ok() {
            self.replace(object)?;
        } else {
            self.create(object)?;
        }
        match object.get("status") {
            Some(status) => self.patch(&format!("{resource}/status"), json!({ "status": status })),
            None => Ok(()),
        }
    }

    /// Returns the object as the server has stored it.
    pub fn create(&self, object: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.call("POST", &path(&names(object)?.0), "application/json", object)?)?)
    }

    /// Replaces an object with a single request, so that benchmarks can time it.
    pub fn replace(&self, object: &Value) -> Result<()> {
        self.call("PUT", &path(&names(object)?.1), "application/json", object).map(drop)
    }

    /// Lists all objects of a kind in pages, as an agent does, and discards them.
    pub fn read_all(&self, plural: &str) -> Result<()> {
        let mut rest = String::new();
        loop {
            let page =
                self.call("GET", &format!("{}?limit=500&continue={rest}", path(plural)), "", &Value::Null)?;
            let head = page.split_once("\"items\"").context("the response is not a list")?.0;
            match head.split_once("\"continue\":\"").and_then(|(_, token)| token.split_once('"')) {
                Some((token, _)) => rest = token.into(),
                None => return Ok(()),
            }
        }
    }

    pub fn put_all(&self, objects: &[Value]) -> Result<()> {
        thread::scope(|scope| {
            let put = |part: &'_ [Value]| part.iter().try_for_each(|object| self.put(object));
            let parts = objects.chunks(objects.len().div_ceil(4).max(1));
            let threads: Vec<_> = parts.map(|part| scope.spawn(move || put(part))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    }

    /// `resource` has the form `nodes/node0`. A namespaced object is in the default namespace, unless it has the form
    /// `namespaces/shop/pods/web`.
    pub fn get(&self, resource: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.call("GET", &path(resource), "", &Value::Null)?)?)
    }

    pub fn patch(&self, resource: &str, patch: Value) -> Result<()> {
        self.call("PATCH", &path(resource), "application/merge-patch+json", &patch).map(drop)
    }

    pub fn delete(&self, resource: &str) -> Result<()> {
        self.call("DELETE", &path(resource), "", &Value::Null).map(drop)
    }

    /// Waits until a Node's NetworkUnavailable condition has this reason, and returns it.
    pub fn await_condition(&self, node: &str, reason: &str) -> Result<Value> {
        eventually(|| {
            let conditions = self.get(&format!("nodes/{node}"))?["status"]["conditions"].take();
            let found = conditions
                .as_array()
                .into_iter()
                .flatten()
                .find(|condition| condition["type"] == "NetworkUnavailable");
            ensure!(
                found.is_some_and(|found| found["reason"] == reason),
                "{node} has {found:?}, not {reason}"
            );
            Ok(found.cloned().unwrap_or_default())
        })
    }

    fn call(&self, method: &str, url: &str, content_type: &str, body: &Value) -> Result<String> {
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request =
            Request::builder().method(method).uri(url).header("Content-Type", content_type).body(body)?;
        let client = self.client.clone();
        let response = self.runtime.spawn(async move { client.request_text(request).await });
        self.runtime.block_on(response)?.with_context(|| format!("{method} {url}"))
    }
}

pub fn repository() -> &'static Path {
    concat!(env!("CARGO_MANIFEST_DIR"), "/../..").as_ref()
}

/// Returns the object's collection and its resource path, such as `nodes` and `nodes/node0`.
fn names(object: &Value) -> Result<(String, String)> {
    let kind = object["kind"].as_str().context("the object has no kind")?.to_lowercase();
    let plural = kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"));
    let namespace = object["metadata"]["namespace"].as_str();
    let collection = namespace.map_or(plural.clone(), |namespace| format!("namespaces/{namespace}/{plural}"));
    let resource =
        format!("{collection}/{}", object["metadata"]["name"].as_str().context("the object has no name")?);
    Ok((collection, resource))
}

fn path(resource: &str) -> String {
    let (namespace, resource) = (resource.strip_prefix("namespaces/").and_then(|rest| rest.split_once('/')))
        .unwrap_or(("default", resource));
    let group = match resource.split('/').next().unwrap_or_default() {
        "nodes" | "namespaces" => "api/v1".into(),
        "servicecidrs" => "apis/networking.k8s.io/v1".into(),
        "customresourcedefinitions" => "apis/apiextensions.k8s.io/v1".into(),
        "clusternetworkpolicies" => "apis/policy.networking.k8s.io/v1alpha2".into(),
        "endpointslices" => format!("apis/discovery.k8s.io/v1/namespaces/{namespace}"),
        "networkpolicies" => format!("apis/networking.k8s.io/v1/namespaces/{namespace}"),
        _ => format!("api/v1/namespaces/{namespace}"),
    };
    format!("/{group}/{resource}")
}

fn write_credentials(host: &Host) -> Result<()> {
    let write = |name: &str, text: &str| fs::write(host.path(name), text);
    let mut authority = CertificateParams::default();
    let authority_key = KeyPair::generate()?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    write("ca.crt", &authority.self_signed(&authority_key)?.pem())?;

    let names: Vec<_> = host.addresses.iter().map(IpAddr::to_string).chain(["10.96.0.1".into()]).collect();
    let (server_key, accounts) = (KeyPair::generate()?, KeyPair::generate()?);
    let server =
        CertificateParams::new(names)?.signed_by(&server_key, &Issuer::new(authority, authority_key))?;
    write("server.crt", &server.pem())?;
    write("server.key", &server_key.serialize_pem())?;
    write("accounts.key", &accounts.serialize_pem())?;
    write("accounts.pub", &accounts.public_key_pem())?;
    write("users.csv", USERS)?;

    let server = format!("https://{}", SocketAddr::new(host.addresses[0], 6443));
    for user in ["admin", "agent"] {
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "lab", "cluster": { "server": server, "certificate-authority": host.path("ca.crt") } }],
            "users": [{ "name": user, "user": { "token": user } }],
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": user } }],
            "current-context": "lab",
        });
        write(&format!("{user}.kubeconfig"), &kubeconfig.to_string())?;
    }
    Ok(())
}
