//! How the server resolves labels that conflict with each other or with a services file. The tests send reports on
//! behalf of a node whose agent is stopped, so they need no container runtime. `docker::labels` uses real containers.

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_files::Stored;
use selvedge_lab::{Host, Workload};
use selvedge_model::{Family, Protocol::Tcp, ServiceName};
use selvedge_protocol::{
    Client, Credentials,
    call::{Declaration, Report},
};
use serde_json::{Value, json};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, at, fails_with, localhost},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        the_stricter_of_two_declarations_holds,
        labels_never_shadow_another_service,
        a_file_overrides_labels_and_a_deleted_service_stays_deleted,
        labels_never_shadow_a_host_port,
    ]
}

/// One running node with a backend each for `web` and `other`, and one node whose agent is stopped.
pub(super) struct Labelled {
    pub bed: Bed,
    node: Host,
    stopped_node: Host,
    _backends: [Workload; 2],
}

impl Labelled {
    pub fn new(env: TestEnv) -> Result<Self> {
        let mut bed = Bed::new(env, DUAL)?;
        let (node, stopped_node) = (bed.nodes[0].clone(), bed.nodes[1].clone());
        let _backends = [bed.workload(0, "web")?, bed.workload(0, "other")?];
        bed.stop(&stopped_node, Signal::TERM)?;
        Ok(Self { bed, node, stopped_node, _backends })
    }

    /// Replaces all declarations of the stopped node's containers, which are named `c0`, `c1` and so on.
    pub fn declare(&self, services: &[(&str, Value)]) -> Result<()> {
        let mut declarations = Vec::new();
        for (index, (service, spec)) in services.iter().enumerate() {
            let service = ServiceName::new(*service);
            let spec = serde_json::from_value(spec.clone())?;
            declarations.push(Declaration { container: format!("c{index}"), service, spec });
        }
        let report = Report { declarations: [("docker".into(), declarations)].into(), ..Report::default() };
        let credentials =
            Credentials::load(&self.stopped_node.path("state/node.json"))?.context("it has not joined")?;
        self.stopped_node.namespace.enter(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async { anyhow::Ok(Client::connect(&credentials).await?.call(report).await?) })
        })?;
        self.apply("{}").map(drop)
    }

    /// Applies a services file, and returns the output including warnings.
    pub fn apply(&self, services: &str) -> Result<String> {
        let server = &self.bed.server;
        let mut command = server.command(server.program());
        command.args(["apply", "-f", "-", "--wait", "--allow-absent"]);
        let output = server.namespace.output(&mut command, format!("services: {services}").as_bytes())?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        anyhow::ensure!(output.status.success(), "{printed}");
        Ok(printed)
    }

    pub fn has(&self, service: &str) -> Result<bool> {
        Ok(self.bed.get("services")?["services"].get(service).is_some())
    }

    /// The backend that answers the client at each of the node's addresses, IPv4 first. `-` means no reply.
    pub fn responders(&self, port: u16) -> String {
        let ask = |&address| {
            let call = || selvedge_lab::call(Tcp, (address, port).into(), crate::bed::NO_REPLY_TIMEOUT);
            self.bed.client.namespace.enter(call).map_or("-".into(), |answer| answer.name)
        };
        Vec::from_iter(self.node.addresses.iter().map(ask)).join(" ")
    }
}

fn ports(list: &[&str]) -> Value {
    json!({ "ports": list })
}

fn the_stricter_of_two_declarations_holds(env: TestEnv) -> Result<()> {
    let labelled = Labelled::new(env)?;
    let open = ports(&["8000:80"]);
    let client = &labelled.bed.client;
    let from = |ranges: Value| json!({ "ports": ["8000:80"], "source_ranges": ranges });
    let only_ipv6 = from(json!([client.address(Family::V6), "192.0.2.0/24"]));
    for (older, younger, expected) in [
        (&open, &ports(&["8001:80"]), "web web"),
        (&open, &only_ipv6, "- web"),
        (&only_ipv6, &open, "- web"),
        (&from(json!(["0.0.0.0/0"])), &only_ipv6, "- -"),
        (&open, &ports(&["0.0.0.0:8000:80"]), "web -"),
        (&open, &ports(&["80"]), "- -"),
        // Invalid labels are reported as a declaration with only their restrictions.
        (&open, &json!({ "source_ranges": ["0.0.0.0/0"] }), "web -"),
        (&open, &ports(&["127.0.0.1:8000:80"]), "- -"),
    ] {
        labelled.declare(&[("web", older.clone())])?;
        labelled.declare(&[("web", older.clone()), ("web", younger.clone())])?;
        assert_eq!(labelled.responders(8000), expected, "{older} and then {younger}");
    }
    assert_eq!(labelled.node.tcp(localhost(8000))?.name, "web");

    // Ranges that no client can match still close the port.
    let unmatchable = json!({ "ports": ["0.0.0.0:8000:80"], "source_ranges": ["::/0"] });
    labelled.declare(&[("web", open.clone()), ("web", unmatchable)])?;
    assert_eq!(labelled.responders(8000), "- -");

    labelled.declare(&[("web", open)])?;
    assert_eq!(labelled.responders(8000), "web web");
    Ok(())
}

fn labels_never_shadow_another_service(env: TestEnv) -> Result<()> {
    let labelled = Labelled::new(env)?;
    let [ipv4, ipv6] = [0, 1].map(|index| std::net::SocketAddr::new(labelled.node.addresses[index], 8000));
    let exact = [format!("{ipv4}:80"), format!("{ipv6}:80"), "127.0.0.1:8000:80".into()];

    labelled.apply(r#"{web: {ports: ["8000:80"]}}"#)?;
    for port in &exact {
        labelled.declare(&[("other", ports(&[port]))])?;
        assert!(!labelled.has("other")?, "{port}");
        assert_eq!(labelled.responders(8000), "web web");
    }
    // The labels get the port once the file releases it. Labels cannot take a port from the file.
    labelled.apply(r#"{web: {ports: ["0.0.0.0:8001:80", "127.0.0.1:8002:80"]}}"#)?;
    assert_eq!(labelled.node.tcp(localhost(8000))?.name, "other");
    labelled.declare(&[("other", ports(&["8002:80"])), ("third", ports(&["[::]:8001:80"]))])?;
    assert!(!labelled.has("other")? && labelled.has("third")?);

    // Of two conflicting label declarations the older wins, even if both arrive in one report.
    labelled.declare(&[])?;
    labelled.declare(&[("other", ports(&["8000:80"])), ("third", ports(&[&exact[0]]))])?;
    assert_eq!(labelled.responders(8000), "other other");
    let address = labelled.bed.virtual_address("web", Family::V4)?;
    labelled.declare(&[("other", json!({ "ports": [80], "addresses": [address] }))])?;
    assert_eq!(labelled.node.tcp((address, 80))?.name, "web");
    Ok(())
}

fn a_file_overrides_labels_and_a_deleted_service_stays_deleted(env: TestEnv) -> Result<()> {
    let labelled = Labelled::new(env)?;
    let closed = ("web", json!({ "ports": ["8000:80"], "source_ranges": [] }));
    let other = ("other", ports(&[&format!("{}:8001:80", labelled.node.addresses[0])]));
    labelled.declare(&[closed.clone(), other.clone()])?;
    assert_eq!([8000, 8001].map(|port| labelled.responders(port)), ["- -", "other -"]);

    let file = r#"web: {ports: ["8000:80", "8001:80"]}"#;
    labelled.bed.apply_with(file, "--dry-run")?;
    assert!(labelled.has("other")?);
    let printed = labelled.apply(&format!("{{{file}}}"))?;
    assert!(printed.contains("is open to clients that they kept out"), "{printed}");
    assert!(
        printed.contains(":8001/tcp from service \"other\", which the labels of container \"c1\""),
        "{printed}"
    );
    assert_eq!([8000, 8001].map(|port| labelled.responders(port)), ["web web"; 2]);

    // Labels that arrive later neither close nor open any port of the file's service.
    let open = ("web", ports(&["8002:80"]));
    labelled.declare(&[closed, other.clone(), ("web", json!({ "source_ranges": [] })), open.clone()])?;
    assert_eq!([8000, 8002].map(|port| labelled.responders(port)), ["web web", "- -"]);

    // When the file's service is deleted, the labels that it overrode stay inactive, but a service that only lost a
    // port to it returns.
    labelled.declare(&[other.clone(), open.clone()])?;
    labelled.bed.selvedge("delete service web --wait --allow-absent")?;
    assert_eq!([8001, 8002].map(|port| labelled.responders(port)), ["other -", "- -"]);
    labelled.bed.selvedge("delete service other --wait --allow-absent")?;
    labelled.declare(&[other.clone(), other.clone(), open])?;
    assert_eq!(labelled.bed.get("services")?["services"], json!({}));
    fails_with(labelled.bed.selvedge("delete service other"), "there is no service")?;

    labelled.declare(&[])?;
    labelled.declare(&[other])?;
    let address = labelled.bed.virtual_address("other", Family::V4)?;
    labelled.apply(&format!("{{web: {{ports: [80], addresses: [{address}]}}}}"))?;
    assert_eq!(labelled.node.tcp((address, 80))?.name, "web");
    assert_eq!(labelled.node.tcp((labelled.bed.virtual_address("other", Family::V4)?, 80))?.name, "other");
    Ok(())
}

fn labels_never_shadow_a_host_port(env: TestEnv) -> Result<()> {
    let labelled = Labelled::new(env)?;
    let mut plugin = labelled.bed.plugin(0, "mapped", "")?;
    plugin.configuration["runtimeConfig"] =
        json!({ "portMappings": [{ "hostPort": 8000, "containerPort": 80 }] });
    let mapped = Workload::start(plugin, &crate::bed::PORTS)?;
    let port = at(&labelled.node.addresses, 8000);
    labelled.declare(&[("other", ports(&[&format!("{port}:80")]))])?;
    assert_eq!(labelled.responders(8000), "mapped mapped");
    let printed = labelled.node.selvedge(["status"], b"")?;
    assert!(printed.contains(&format!("service \"other\": {port}/tcp belongs to workload")), "{printed}");

    mapped.stop()?;
    selvedge_lab::eventually(|| labelled.bed.client.tcp(port)).map(|answer| assert_eq!(answer.name, "other"))
}
