//! The shipped manifests and image, on two real kubelets that have no CNI plugin and no service proxy.

use std::{collections::BTreeSet, env, io, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Daemon, Host, Lab, Namespace, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp, Subnet};
use serde_json::json;

use super::bed::{
    control_plane::ControlPlane,
    http_get,
    kubelet::{build_images, start_kubelet},
};
use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Caller, at, fails_with},
    flow_log::has_words,
    load::Load,
};

pub fn tests() -> Vec<Test> {
    super::list![the_manifest_gives_a_cluster_its_network_and_rolls_under_load[
        "root",
        "/sys/fs/cgroup/memory",
        "/bin/busybox",
        "containerd",
        "runc",
        "kubelet",
        "kube-controller-manager",
        "kube-scheduler",
        "nft"
    ]]
}

fn the_manifest_gives_a_cluster_its_network_and_rolls_under_load(env: TestEnv) -> Result<()> {
    let mut lab = Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4])?;
    let api = ControlPlane::start(lab.server(), "10.96.0.0/16")?;
    let client = lab.add_host("client")?;
    let nodes = [lab.add_host("node0")?, lab.add_host("node1")?];
    start_controllers(&api)?;
    let images = build_images(&api.host)?;
    let _kubelets = [start_kubelet(&api, &nodes[0], &images)?, start_kubelet(&api, &nodes[1], &images)?];
    let kubectl = |line: &str| {
        let pods = || api.kubectl("get pods,events --all-namespaces -o wide", "").unwrap_or_default();
        api.kubectl(line, "").with_context(pods)
    };
    let await_agents = || kubectl("-n kube-system rollout status daemonset/selvedge --timeout 240s");

    eventually(|| api.kubectl("get nodes node0 node1", ""))?;
    kubectl("apply -f deploy/kubernetes.yaml")?;
    kubectl("wait --for condition=Ready nodes node0 node1 --timeout 240s")?;
    await_agents()?;
    eventually(|| kubectl("apply -f crates/selvedge/tests/cluster/kubernetes/bed/shop.yaml"))?;
    admit_gateways(&api, &nodes)?;
    kubectl("rollout status deployment/web --timeout 240s")?;
    kubectl("wait --for condition=Ready pod/caller --timeout 240s")?;

    let (web, near) = (SocketAddr::from(([10, 96, 1, 1], 80)), SocketAddr::from(([10, 96, 1, 2], 80)));
    let pods_on = |selector: &str| {
        let listed = kubectl(&format!("get pods -l app=web -o name {selector}"))?;
        Ok::<BTreeSet<_>, anyhow::Error>(
            listed.lines().map(|name| name.trim_start_matches("pod/").to_owned()).collect(),
        )
    };
    for node in &nodes {
        let own = pods_on(&format!("--field-selector spec.nodeName={}", node.name))?;
        await_responders(node, web, &pods_on("")?)?;
        await_responders(node, near, &own)?;
        await_responders(&client, at(&node.addresses, 30_003), &own)?;
    }
    assert_eq!(get(&client.namespace, at(&nodes[0].addresses, 8080), "/")?, "caller");
    assert_eq!(kubectl("exec caller -- busybox wget -q -O - http://127.0.0.1")?, "caller\n");

    let caller = api.get("pods/caller")?["status"].take();
    assert!(
        caller["conditions"].to_string().contains("selvedge/addresses"),
        "the kubelet has removed the announcement"
    );
    let caller: SocketAddr = format!("{}:80", caller["podIP"].as_str().unwrap_or_default()).parse()?;
    assert!(nodes[1].times_out(Tcp, caller), "default-deny does not hold");

    kubectl("exec caller -- busybox touch /start")?;
    let mut load = Load::default();
    for node in &nodes {
        for (from, to) in [(node, web), (&client, at(&node.addresses, 30_001))] {
            let namespace = from.namespace.clone();
            load = load.client(&from.namespace, to, move || get(&namespace, to, "/").map(drop));
        }
    }

    let old = pods_on("")?;
    kubectl("rollout restart deployment/web")?;
    kubectl("rollout status deployment/web --timeout 240s")?;
    eventually(|| pods_on("")?.is_disjoint(&old).then_some(()).context("the old pods are still there"))?;
    load.await_calls(10)?;

    // A load balancer needs at least two failures in a row to mark a node down, so one retry is allowed.
    for to in nodes.iter().flat_map(|node| [10256, 32_000].map(|port| at(&node.addresses, port))) {
        let from = client.namespace.clone();
        load = load.client(&client.namespace, to, move || {
            get(&from, to, "/healthz").or_else(|_| get(&from, to, "/healthz")).map(drop)
        });
    }
    let agents = || {
        kubectl("-n kube-system get pods -o name")
            .map(|names| BTreeSet::from_iter(names.lines().map(String::from)))
    };
    let old = agents()?;
    kubectl("-n kube-system create configmap selvedge --from-literal SELVEDGE_ROUTING=direct")?;
    kubectl("-n kube-system rollout restart daemonset/selvedge")?;
    await_agents()?;
    eventually(|| agents()?.is_disjoint(&old).then_some(()).context("the old agents are still there"))?;
    for agent in agents()? {
        eventually(|| {
            let output = kubectl(&format!("-n kube-system exec {agent} -- selvedge status"))?;
            let expected = ["1 peer (1 direct)", "https://198.18.0.1:6443", "none reported"];
            ensure!(expected.iter().all(|words| output.contains(words)), "{output}");
            Ok(())
        })?;
    }
    has_words(&get(&client.namespace, at(&nodes[0].addresses, 7476), "/metrics")?, &["selvedge_healthy 1"])?;
    let in_agent =
        |line: &str| kubectl(&format!("-n kube-system exec daemonset/selvedge -- selvedge {line}"));
    eventually(|| {
        has_words(
            &in_agent("flows --cluster --workload caller")?,
            &["default/caller default/web-", "forwarded"],
        )
    })?;
    kubectl("scale deployment/web --replicas 3")?;
    kubectl("rollout status deployment/web --timeout 240s")?;
    load.finish()?;
    let calls = kubectl("logs caller")?;
    ensure!(
        calls.lines().count() > 20 && calls.lines().all(|line| line.starts_with("web-")),
        "the pod's calls:\n{calls}"
    );
    let restarts = kubectl(
        "get pods --all-namespaces -o jsonpath={.items[*].status.containerStatuses[*].restartCount}",
    )?;
    assert!(restarts.split(' ').all(|count| count == "0"), "{restarts}");

    // containerd 2 asks the plugin for its STATUS whenever the kubelet asks containerd, which is every 5 seconds.
    if env::var_os("SELVEDGE_TEST_CNI_STATUS").is_some() {
        kubectl("-n kube-system delete daemonset selvedge --cascade=foreground")?;
        let not_ready = kubectl("wait --for condition=Ready=false node/node0 --timeout 30s");
        fails_with(not_ready, "timed out")?;
        get(&nodes[1].namespace, web, "/")?;
    }

    kubectl("apply -f deploy/kubernetes-uninstall.yaml")?;
    await_agents()?;
    kubectl("delete -f deploy/kubernetes-uninstall.yaml")?;
    for node in &nodes {
        assert_eq!(
            node.shell("nft list tables; ip -brief link | cut -d' ' -f1 | cut -d@ -f1")?,
            "lo\neth0\n"
        );
        assert!(!node.shell("ip route")?.contains("10."));
        let left = api.get(&format!("nodes/{}", node.name))?;
        assert!(
            !format!("{} {}", left["metadata"]["annotations"], left["status"]["conditions"])
                .contains("elvedge")
        );
    }
    ensure!(
        !kubectl("get validatingadmissionpolicies,clusterroles,clusterrolebindings,daemonsets,serviceaccounts -A -o name")?
            .contains("selvedge")
    );
    Ok(())
}

/// Lets the nodes call `web` from their own addresses in the overlay. Those are not known in advance: the controller
/// manager sometimes allocates twice for a node, and so skips a subnet.
fn admit_gateways(api: &ControlPlane, nodes: &[Host]) -> Result<()> {
    let block = |node: &Host| {
        let spec = api.get(&format!("nodes/{}", node.name))?["spec"].take();
        let subnet: Subnet = spec["podCIDR"].as_str().context("the node has no podCIDR")?.parse()?;
        Ok(json!({ "ipBlock": { "cidr": format!("{}/32", subnet.gateway()) } }))
    };
    let gateways = nodes.iter().map(block).collect::<Result<Vec<_>>>()?;
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": "gateways" },
        "spec": { "podSelector": { "matchLabels": { "app": "web" } }, "ingress": [{ "from": gateways }] },
    });
    api.kubectl("apply -f -", &policy.to_string()).map(drop)
}

fn start_controllers(api: &ControlPlane) -> Result<()> {
    let start = |program: &str, flags: &[String]| {
        let mut command = api.host.command(program);
        command
            .arg("--kubeconfig")
            .arg(api.kubeconfig("admin"))
            .args(["--leader-elect=false", "--secure-port=0"]);
        Daemon::start(&api.host, command.args(flags), &format!("{program}.log")).map(drop)
    };
    let file = |name| api.host.path(name).display().to_string();
    start("kube-scheduler", &[])?;
    start(
        "kube-controller-manager",
        &[
            "--allocate-node-cidrs".into(),
            "--cluster-cidr=10.244.0.0/16".into(),
            format!("--root-ca-file={}", file("ca.crt")),
            format!("--flex-volume-plugin-dir={}", file("volume-plugins")),
        ],
    )
}

fn get(from: &Namespace, to: SocketAddr, path: &str) -> io::Result<String> {
    match http_get(from, to, path)? {
        (200, body) => Ok(body.trim().into()),
        (code, body) => Err(io::Error::other(format!("{code}: {body}"))),
    }
}

fn await_responders(from: &Host, to: SocketAddr, expected: &BTreeSet<String>) -> Result<()> {
    eventually(|| {
        let found = (0..40).map(|_| get(&from.namespace, to, "/")).collect::<io::Result<BTreeSet<_>>>()?;
        ensure!(found == *expected && !found.is_empty(), "{to} leads to {found:?}, not {expected:?}");
        Ok(())
    })
    .with_context(|| format!("from {} to {to}", from.name))
}
