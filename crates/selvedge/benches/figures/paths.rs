//! Compares packets' speed with that between two bare hosts, and with flannel's layout and kube-proxy.

use std::{net::IpAddr, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_beds::{
    kubernetes::{
        flannel,
        objects::{self, cluster_ip, with},
        policy::{app, network_policy},
    },
    shell,
};
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::Family::V4;
use serde_json::json;

use crate::{
    cni,
    kubernetes::{Kubernetes, Proxy},
    policy::start_pod,
    report::{Report, Sample, figure, heading},
    traffic::{Ends, Flows, WORKS, Work},
};

const ROUNDS: usize = 31;
/// The share of two bare hosts' speed that every path aims for.
const GOAL: f64 = 0.8;

/// flannel's layout comes first, because it needs the first two subnets. A pair cannot reach the other pairs, so its
/// agents do not probe.
const LAYOUTS: [(&str, Proxy); 4] = [
    ("flannel", Proxy::KubeProxy("iptables")),
    ("VXLAN, fast path off", Proxy::Selvedge(&["--probe-rate", "0", "--fast-path", "off"])),
    ("VXLAN", Proxy::Selvedge(&["--probe-rate", "0"])),
    ("direct", Proxy::Selvedge(&["--probe-rate", "0", "--routing", "direct"])),
];

/// The pods on two nodes.
struct Pods {
    client: Workload,
    /// On the client's node.
    near: Workload,
    far: Workload,
}

pub fn compare(bed: &mut Kubernetes, report: &mut Report) -> Result<()> {
    bed.api.add_namespace("paths", json!({}))?;
    let [bare_client, bare_server] = add_pair(bed, "bare", 0)?;
    let mut nodes = Vec::new();
    for number in 1..=LAYOUTS.len() {
        for node in add_pair(bed, "node", number as u8)? {
            bed.register(&node)?;
            nodes.push(node);
        }
    }
    flannel::install(&nodes[..2], &[V4])?;
    let start = |(index, node): (usize, _)| bed.start(LAYOUTS[index / 2].1, node);
    let daemons = nodes.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    let pods = nodes.chunks(2).map(|pair| Pods::start(bed, pair)).collect::<Result<Vec<_>>>()?;

    let to_bare = (bare_server.addresses[0], 9000).into();
    let mut paths = vec![(
        "bare hosts".into(),
        Ends::connect(&bare_client.namespace, to_bare, &bare_server.namespace, 9000)?,
    )];
    let mut number = 9000;
    let mut add = |name: String, layout: usize, case: Case| {
        number += 1;
        let ends =
            case.connect(bed, &nodes[2 * layout], &pods[layout], number).with_context(|| name.clone())?;
        paths.push((name, ends));
        anyhow::Ok(())
    };
    for (layout, (name, _)) in LAYOUTS.iter().enumerate() {
        add(name.to_string(), layout, Case::TwoNodes)?;
    }
    for (case, words) in [(Case::OneNode, "on one node"), (Case::NodePort, "through a node port")] {
        add(format!("flannel, {words}"), 0, case)?;
        add(format!("VXLAN, {words}"), 2, case)?;
    }
    // Attempts made before kube-proxy wrote its rules leave untranslated conntrack entries, which would break a later
    // connection from the same source port.
    shell(&nodes[0].namespace, "conntrack -D -p tcp --state SYN_SENT || true")?;

    let times = measure("From a client to a service", &paths)?;
    heading("Against flannel", &["work", "Selvedge", "flannel", "ratio", "target"]);
    for (path, (routing, _)) in LAYOUTS.iter().enumerate().skip(2) {
        for (times, ((work, _), target)) in times.iter().zip(WORKS.iter().zip([2.0, 2.0, 1.15, 1.0, 1.75])) {
            report.compare(
                &format!("{routing}: {work}"),
                "µs",
                &[times[1 + path].clone(), times[1].clone()],
                target,
            );
            report.limit(
                &format!("{routing}: {work}, against bare hosts"),
                times[1 + path].median() / times[0].median(),
                1.0 / GOAL,
            );
        }
    }

    many_flows([&bare_client, &bare_server], &nodes, &pods)?;
    for node in &nodes[..6] {
        shell(&node.namespace, "conntrack -D -p udp --orig-dst 10.244.0.0/16 >/dev/null")?;
    }

    let policy = json!({
        "podSelector": {},
        "ingress": [{ "from": [{ "podSelector": app("client") }] }],
        "egress": [{ "to": [{ "podSelector": app("server") }] }],
    });
    bed.api.put_all(&[network_policy("paths", "both-ends", policy)])?;
    await_policy(&nodes[4..6])?;
    let with_policy = [paths.remove(0), ("VXLAN, with policy".into(), paths.remove(2).1)];
    measure("With a network policy at both ends", &with_policy)?;
    bed.api.kubectl("delete networkpolicies,pods --all --namespace paths --force", "")?;

    cni::compare(bed, &nodes[4], &nodes[0], report)?;
    nodes.iter().zip(daemons).try_for_each(|(node, daemon)| bed.remove_node(node, daemon))
}

/// Two hosts that a cable joins back to back, so that no switch's work counts. Their first link still leads to the switch.
fn add_pair(bed: &mut Kubernetes, kind: &str, number: u8) -> Result<[Host; 2]> {
    let mut pair =
        [bed.lab.add_host(&format!("{kind}{number}a"))?, bed.lab.add_host(&format!("{kind}{number}b"))?];
    for host in &pair {
        shell(&host.namespace, "ip link set eth0 down; ip link set eth0 name lan up")?;
    }
    let other = pair[1].namespace.path().display();
    shell(&pair[0].namespace, &format!("ip link add eth0 type veth peer name eth0 netns {other}"))?;
    for (end, host) in (1..).zip(&mut pair) {
        let address = IpAddr::from([198, 18, 200 + number, end]);
        shell(&host.namespace, &format!("ip address add {address}/24 dev eth0; ip link set eth0 up"))?;
        host.addresses.insert(0, address);
    }
    Ok(pair)
}

impl Pods {
    fn start(bed: &Kubernetes, nodes: &[Host]) -> Result<Self> {
        let start =
            |node: &Host, role, app| start_pod(bed, node, "paths", &format!("{role}-{}", node.name), app);
        Ok(Self {
            client: start(&nodes[0], "client", "client")?,
            near: start(&nodes[0], "near", "server")?,
            far: start(&nodes[1], "far", "server")?,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Case {
    TwoNodes,
    OneNode,
    /// From a host on the switch, through the first node to a pod on the second.
    NodePort,
}

impl Case {
    /// `number` is the Service's number and its port.
    fn connect(self, bed: &Kubernetes, node: &Host, pods: &Pods, number: u16) -> Result<Ends> {
        let server = if self == Self::OneNode { &pods.near } else { &pods.far };
        let node_port = (self == Self::NodePort).then_some(21_000 + number);
        let ports = ["TCP", "UDP"]
            .map(|protocol| json!({ "name": protocol.to_lowercase(), "protocol": protocol, "port": number }));
        let spec = json!({
            "type": if node_port.is_some() { "NodePort" } else { "ClusterIP" },
            "ports": ports.clone().map(|port| with(port, json!({ "nodePort": node_port }))),
        });
        let slice = objects::slice(&format!("s{number}-0"), V4, [objects::endpoint(server, V4)]);
        bed.api.put_all(&[
            objects::service(&format!("s{number}"), number, &[V4], json!({ "spec": spec })),
            with(slice, json!({ "ports": ports })),
        ])?;
        let (client, to) = match node_port {
            Some(port) => (&bed.lab.server().namespace, (node.addresses[1], port)),
            None => (pods.client.namespace(), (cluster_ip(number, V4), number)),
        };
        Ends::connect(client, to.into(), server.namespace(), number)
    }
}

/// Prints each path's speed as a share of the first one's. Returns the times by work and then by path.
pub fn measure(title: &str, paths: &[(String, Ends)]) -> Result<Vec<Vec<Sample>>> {
    let of_work = |(work, run): &Work| {
        Sample::take_in_turn(ROUNDS, paths, |(name, ends)| {
            run(ends).with_context(|| format!("{work}, {name}"))
        })
    };
    let times = WORKS.iter().map(of_work).collect::<Result<Vec<_>>>()?;
    print_shares(title, &WORKS.map(|(work, _)| work), paths.iter().map(|(name, _)| name.as_str()), &times);
    Ok(times)
}

fn print_shares<'a>(
    title: &str,
    works: &[&str],
    paths: impl Iterator<Item = &'a str>,
    times: &[Vec<Sample>],
) {
    heading(&format!("{title}: share of the first path's speed (µs)"), &[&["path"], works].concat());
    for (index, name) in paths.enumerate() {
        let cell = |times: &Vec<Sample>| {
            format!(" {:.2} ({}) |", times[0].median() / times[index].median(), figure(times[index].median()))
        };
        println!("| {name} |{}", times.iter().map(cell).collect::<String>());
    }
}

fn await_policy(nodes: &[Host]) -> Result<()> {
    for node in nodes {
        eventually(|| {
            let status = selvedge_api::client::status(&node.path("run"))?;
            status.policy.filter(|policy| policy.isolated_addresses > 0).context("no pod is isolated")
        })?;
    }
    thread::sleep(Duration::from_secs(1));
    Ok(())
}

/// More flows than the cache has room for. Each is visited too seldom to be found there, except within its burst.
fn many_flows(bare: [&Host; 2], nodes: &[Host], pods: &[Pods]) -> Result<()> {
    let mut paths =
        vec![("bare hosts", Flows::open(&bare[0].namespace, &bare[1].namespace, bare[1].addresses[0])?)];
    for ((name, _), (pair, Pods { client, far, .. })) in LAYOUTS.iter().zip(nodes.chunks(2).zip(pods)).take(3)
    {
        for node in pair {
            shell(&node.namespace, "cd /proc/sys/net/netfilter; echo 600 | tee nf_conntrack_udp_timeout*")?;
        }
        paths.push((name, Flows::open(client.namespace(), far.namespace(), far.addresses[0])?));
    }
    let of_burst =
        |burst| Sample::take_in_turn(ROUNDS, &paths, |(_, flows)| flows.round_trip(2000 / burst, burst));
    let times = [1, 10, 100].into_iter().map(of_burst).collect::<Result<Vec<_>>>()?;
    let works = ["1 round trip at a time", "10", "100"];
    print_shares(
        "100,000 UDP flows between two pods, in turn",
        &works,
        paths.iter().map(|(name, _)| *name),
        &times,
    );
    Ok(())
}
