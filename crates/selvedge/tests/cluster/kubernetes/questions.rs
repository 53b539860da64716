//! What an operator asks and is told on Kubernetes: `get`, `trace`, `flows`, Events and the chart.

use anyhow::{Context, Result, ensure};
use selvedge_beds::kubernetes::{
    control_plane::repository,
    policy::{app, pod},
};
use selvedge_lab::{Workload, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bed::{
    Cluster, SINGLE, await_report,
    objects::{cluster_ip, service, slices},
};
use crate::{
    Test, TestEnv,
    bed::{Caller, PORTS, at, fails_with},
    diagnosis::CommandOutput,
    flow_log::{flows, has_words},
};

pub fn tests() -> Vec<Test> {
    let mut tests = super::list![
        objects_and_flows_have_names_and_the_suggested_policy_fits,
        a_tenants_mistake_is_one_event
    ];
    tests.extend(crate::list![the_chart_checks_its_values_and_gives_the_manifest["helm", "promtool"]]);
    tests
}

fn start(cluster: &Cluster, node: usize, name: &str, labels: Value) -> Result<Workload> {
    let (namespace, name) = name.split_once('/').context("it has no namespace")?;
    let object = pod(namespace, name, &cluster.nodes[node].name, labels, 80);
    let pod = Workload::start(cluster.api.schedule(&object, cluster.plugin(node, name)?)?, &PORTS)?;
    cluster.api.report_pod(namespace, name, "Running", &pod.addresses).map(|()| pod)
}

fn objects_and_flows_have_names_and_the_suggested_policy_fits(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    ["default", "shop"].into_iter().try_for_each(|name| cluster.api.add_namespace(name, json!({})))?;
    let web =
        start(&cluster, 0, "shop/web-1", json!({ "app": "web", "pod-template-hash": "1", "on": "true" }))?;
    let debug = start(&cluster, 0, "shop/debug", json!({ "app": "web", "on": "true", "debug": "007" }))?;
    let db = start(&cluster, 1, "default/db-0", json!({ "app": "db" }))?;
    let node_port = service("db", 1, SINGLE, json!({ "spec": { "type": "NodePort" } }));
    cluster.apply([node_port].into_iter().chain(slices("db", &[&db])))?;
    let (nodes, database, published) =
        (&cluster.nodes, (cluster_ip(1, V4), 80), at(&cluster.nodes[0].addresses, 30_001));
    let run = |node: usize, line: &str| nodes[node].selvedge(line.split_whitespace(), b"");

    has_words(
        &run(0, "get services")?,
        &["default/db 10.96.1.1 53/udp, 80/tcp 30001/tcp, 31001/udp 1 ready"],
    )?;
    has_words(
        &run(0, "get nodes")?,
        &[&format!("node1 ready {} 10.244.1.0/24 vxlan", nodes[1].addresses[0])],
    )?;
    has_words(
        &run(0, "get workloads")?,
        &[&format!("default/db-0 node1 {} default/db", db.addresses[0]), "shop/web-1"],
    )?;
    fails_with(run(0, "get workloads shop/db-0"), "there is no workload")?;
    has_words(&run(0, "trace db:80 --from shop/web-1")?, &["default/db-0 on node1: ready"])?;

    // No node follows the Pods yet.
    let seen = || web.tcp(database).and(cluster.client.tcp(published));
    seen()?;
    debug.tcp(at(&web.addresses, 81))?;
    assert_eq!(
        flows(&nodes[0], "--workload db -n default")?[1..],
        ["shop/web-1 > default/db-0:80 default/db forwarded 1"]
    );
    assert_eq!(flows(&nodes[1], "-n shop")?, ["shop/web-1 > default/db-0:80 - forwarded 1"]);

    let policies = run(1, "flows --suggest-policy")?;
    cluster.api.kubectl("apply -f -", &policies).context(policies.clone())?;
    eventually(|| {
        (debug.times_out(Tcp, database) && db.times_out(Tcp, at(&web.addresses, 80)))
            .then_some(())
            .context(policies.clone())
    })?;
    eventually(seen).and(debug.tcp(at(&web.addresses, 81))).context(policies.clone())?;
    let successor =
        start(&cluster, 1, "shop/web-2", json!({ "app": "web", "pod-template-hash": "2", "on": "true" }))?;
    successor.tcp(database)?;
    ensure!(
        web.times_out(Tcp, at(&db.addresses, 81)) && debug.times_out(Tcp, at(&web.addresses, 80)),
        "{policies}"
    );
    ensure!(cluster.api.host.times_out(Tcp, published), "{policies}");
    // The first denial of this may have been the backend's node's, before the client's node had its policy.
    ensure!(debug.times_out(Tcp, database), "{policies}");
    has_words(
        &run(0, "get policies default/allow-seen-db")?,
        &["app=db in default", "app=web,!debug,on=true in namespaces"],
    )?;
    has_words(
        &run(0, "flows --denied")?,
        &[
            "shop/debug default/db-0 80/tcp default/db:80",
            "denied: egress: it is isolated by NetworkPolicy shop/allow-seen-web",
        ],
    )?;

    let deny = json!({ "podSelector": app("db"), "policyTypes": ["Ingress"] });
    cluster.api.kubectl("delete networkpolicies --all --all-namespaces", "")?;
    cluster.restrict("closed", deny)?;
    eventually(|| {
        CommandOutput::on(&nodes[0], "selvedge trace default/db-0:80 --from shop/web-1")?
            .expect(1, &["NetworkPolicy default/closed"])
    })
    .map(drop)
}

fn a_tenants_mistake_is_one_event(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let claim =
        |name, number| service(name, number, SINGLE, json!({ "spec": { "externalIPs": ["203.0.113.7"] } }));
    cluster.apply([claim("first", 1)])?;
    cluster.apply([claim("second", 2)])?;
    for node in &cluster.nodes {
        await_report(node, "default/second")?;
        await_report(node, " healthy, up to date")?;
    }
    eventually(|| {
        has_words(
            &cluster.api.kubectl("describe service second", "")?,
            &["Warning NotServedAsDeclared", "default/first"],
        )
    })?;
    // Both nodes write at the same time, if they do.
    cluster.await_sync()?;
    let events = cluster.api.kubectl("get events --field-selector source=selvedge -o name", "")?;
    ensure!(events.lines().count() == 1, "{events}");
    Ok(())
}

fn the_chart_checks_its_values_and_gives_the_manifest(env: TestEnv) -> Result<()> {
    let lab = selvedge_lab::Lab::new(env.sandbox, env.layout, crate::PROGRAM.as_ref(), SINGLE)?;
    let host = lab.server();
    let shell = |line: &str, input: &str| {
        let mut command = host.command("sh");
        host.namespace.run(
            command.args(["-ec", line]).current_dir(repository()).env("HOME", host.path("")),
            input.as_bytes(),
        )
    };
    shell("helm lint deploy/chart; scripts/render-manifest | diff deploy/kubernetes.yaml - >&2", "")?;
    let render = |values: &str| -> Result<Vec<Value>> {
        let yaml =
            shell("helm template selvedge deploy/chart -n net -a monitoring.coreos.com/v1 -f -", values)?;
        Ok(serde_saphyr::from_multiple(&yaml)?)
    };
    for (values, words) in [
        ("settings: {encription: wireguard}", "encription"),
        ("settings: {routing: bgp}", "routing"),
        ("imag: x", "imag"),
    ] {
        fails_with(render(values), words)?;
    }

    let objects = render(
        "settings: {vni: 16000000, fast-path: off, encryption: wireguard, no-masquerade: [10.0.0.0/8, 192.0.2.0/24]}",
    )?;
    let find = |kind: &str, name: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
            .context(kind.to_owned())
    };
    let expected = json!({
        "SELVEDGE_VNI": "16000000", "SELVEDGE_FAST_PATH": "off", "SELVEDGE_ENCRYPTION": "wireguard",
        "SELVEDGE_NO_MASQUERADE": "10.0.0.0/8,192.0.2.0/24",
    });
    assert_eq!(find("ConfigMap", "selvedge-values")?["data"], expected);
    ensure!(find("PodMonitor", "selvedge").is_ok() && !json!(objects).to_string().contains("kube-system"));
    let schema: Value = serde_json::from_str(&shell("cat deploy/chart/values.schema.json", "")?)?;
    let help = host.selvedge(["agent", "--help"], b"")?;
    for flag in
        schema["properties"]["settings"]["properties"].as_object().context("it has no settings")?.keys()
    {
        ensure!(help.split_whitespace().any(|word| word == format!("--{flag}")), "the agent has no --{flag}");
    }

    // Prometheus checks the dashboard's queries as recording rules.
    let dashboard = String::deserialize(&find("ConfigMap", "selvedge-dashboard")?["data"]["selvedge.json"])?;
    let dashboard: Value = serde_json::from_str(&dashboard.replace("$__rate_interval", "5m"))?;
    let queries = dashboard["panels"].as_array().context("it has no panels")?.iter().enumerate();
    let rules = queries.map(
        |(index, panel)| json!({ "record": format!("panel{index}"), "expr": panel["targets"][0]["expr"] }),
    );
    for file in [
        &json!({ "groups": [{ "name": "dashboard", "rules": Value::from_iter(rules) }] }),
        &find("PrometheusRule", "selvedge")?["spec"],
    ] {
        has_words(
            &shell("promtool check rules /dev/stdin", &file.to_string())?,
            &["SUCCESS: 12 rules found"],
        )?;
    }
    Ok(())
}
