//! The same generated Services go to the real kube-proxy and to Selvedge. From a pod, a node and outside, both
//! must reach the same backends, which must see the same sources, or both must serve nothing.
//!
//! `DIFFERENTIAL_SEED` generates different Services. The manual lists the differences that this test allows.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, io,
    net::{IpAddr, SocketAddr},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use selvedge_lab::{Namespace, Responder, Workload, call};
use selvedge_model::{
    Family,
    Protocol::{self, Tcp, Udp},
};
use serde_json::{Value, json};

use super::bed::{
    Cluster, DUAL, flannel,
    kube_proxy::KubeProxy,
    objects::{
        cluster_ip, endpoint, gateway, ingress, public_ip, service, slice, terminating, unready, with,
    },
};
use crate::{
    Test, TestEnv,
    bed::{Caller, IO_TIMEOUT, PORTS},
};

const SERVICES: u8 = 24;
/// With this many calls, one of four equal backends is missed once in 10⁹ frontends.
const CALLS: usize = 76;
/// How long the first call waits before it counts as dropped. This covers two SYN retransmissions.
const NO_REPLY_TIMEOUT: Duration = Duration::from_millis(3500);

pub fn tests() -> Vec<Test> {
    super::list![
        selvedge_matches_kube_proxy_with_iptables["kube-proxy", "iptables-legacy", "conntrack", "/usr/lib/cni/bridge"],
        selvedge_matches_kube_proxy_with_nftables["kube-proxy", "nft", "conntrack", "/usr/lib/cni/bridge"],
    ]
}

fn selvedge_matches_kube_proxy_with_iptables(env: TestEnv) -> Result<()> {
    compare(env, "iptables", 1)
}

fn selvedge_matches_kube_proxy_with_nftables(env: TestEnv) -> Result<()> {
    compare(env, "nftables", 2)
}

/// The caller's name, and the frontend that it calls.
type Probe = (&'static str, Protocol, SocketAddr);
/// Each backend that answered, with its port and the source that it saw.
type Observations = BTreeMap<Probe, BTreeSet<(String, u16, IpAddr)>>;

fn compare(env: TestEnv, mode: &str, seed: u64) -> Result<()> {
    let seed = env::var("DIFFERENTIAL_SEED").map_or(Ok(seed), |text| text.parse())?;
    let mut cluster = Cluster::without_agents(env, DUAL)?;
    let nodes = cluster.nodes.clone();
    for (node, zone) in nodes.iter().zip(ZONES) {
        let labels = json!({ "topology.kubernetes.io/zone": zone });
        cluster.api.patch(&format!("nodes/{}", node.name), json!({ "metadata": { "labels": labels } }))?;
    }
    let _on_hosts =
        [0, 1].map(|index| Responder::start(&nodes[index].namespace, &nodes[index].name, &PORTS).unwrap());
    flannel::install(&cluster.nodes, cluster.families)?;
    let pods = start_pods(&cluster)?;
    let mut generator = Generator {
        state: seed,
        cluster: &cluster,
        pods: &pods,
        objects: Vec::new(),
        frontends: Vec::new(),
        closed: Vec::new(),
    };
    for number in 1..=SERVICES {
        generator.service(number);
    }
    let Generator { objects, frontends, closed, .. } = generator;
    cluster.api.put_all(&objects)?;

    let proxies = nodes
        .iter()
        .map(|node| KubeProxy::start(&cluster.api, cluster.families, node, mode))
        .collect::<Result<Vec<_>>>()?;
    let mut expected = observe(&cluster, &pods[0], &frontends)?;
    let served = expected.values().filter(|answers| !answers.is_empty()).count();
    println!("seed {seed}: kube-proxy serves {served} of {} questions", expected.len());
    ensure!(3 * served > expected.len() && served < expected.len(), "the Services test too little");
    let mut open_only_with_kube_proxy = 0;
    for (_, answers) in expected.iter_mut().filter(|((.., to), _)| closed.contains(&to.ip())) {
        open_only_with_kube_proxy += usize::from(!std::mem::take(answers).is_empty());
    }
    println!("{open_only_with_kube_proxy} of them are closed by source ranges of the other family");
    proxies.into_iter().try_for_each(KubeProxy::stop)?;
    nodes.iter().try_for_each(KubeProxy::clean_up)?;

    let check = |title: &str, expected: &Observations, found: Observations| {
        let differing = expected.iter().filter(|(probe, answers)| found[probe] != **answers);
        let lines: Vec<_> = differing
            .map(|(probe, answers)| {
                format!("{probe:?}\n  kube-proxy {answers:?}\n  selvedge   {:?}", found[probe])
            })
            .collect();
        ensure!(
            lines.is_empty(),
            "{title}, {} differ:\n{}",
            lines.len(),
            lines[..lines.len().min(12)].join("\n")
        );
        Ok(())
    };
    for node in &nodes {
        cluster.start_agent(node, &["--services-only"])?;
    }
    check("under flannel", &expected, observe(&cluster, &pods[0], &frontends)?)?;

    let old_addresses = Vec::from_iter(pods.iter().flat_map(|pod| pod.addresses.clone()));
    pods.into_iter().try_for_each(Workload::stop)?;
    for node in &nodes {
        cluster.stop_agent(node)?;
        flannel::remove_overlay(node, cluster.families)?;
        node.shell("ip link delete cni0")?;
        cluster.start_agent(node, &[])?;
    }
    cluster.await_overlay()?;

    // The slices still list the old pods' addresses, so the new pods get different ones.
    let pods = start_pods(&cluster)?;
    let new_addresses = Vec::from_iter(pods.iter().flat_map(|pod| pod.addresses.clone()));
    // kube-proxy masquerades a pod on its way to another node's `Local` port, and Selvedge's overlay does not.
    let local = objects.iter().filter(|object| object["spec"]["externalTrafficPolicy"] == "Local");
    let ports = local.filter_map(|service| service["spec"]["ports"].as_array()).flatten();
    let local_ports = Vec::from_iter(ports.filter_map(|port| port["nodePort"].as_u64()));
    for ((caller, _, to), answers) in &mut expected {
        if *caller == "pod"
            && nodes[1].addresses.contains(&to.ip())
            && local_ports.contains(&to.port().into())
        {
            let own = Family::of(to.ip()).pick(&old_addresses).unwrap();
            *answers = std::mem::take(answers).into_iter().map(|(name, port, _)| (name, port, own)).collect();
        }
    }
    let mut slices = Vec::from_iter(objects.into_iter().filter(|object| object["kind"] == "EndpointSlice"));
    for endpoint in slices.iter_mut().filter_map(|slice| slice["endpoints"].as_array_mut()).flatten() {
        let address = serde_json::from_value(endpoint["addresses"][0].take())?;
        endpoint["addresses"][0] = json!(renumber(address, &old_addresses, &new_addresses));
    }
    cluster.api.put_all(&slices)?;
    let mut found = observe(&cluster, &pods[0], &frontends)?;
    for answers in found.values_mut() {
        let as_before = |(name, port, source)| (name, port, renumber(source, &new_addresses, &old_addresses));
        *answers = std::mem::take(answers).into_iter().map(as_before).collect();
    }
    check("alone", &expected, found)
}

/// Maps an address of `from` to the address at the same index of `to`. Other addresses are unchanged.
fn renumber(address: IpAddr, from: &[IpAddr], to: &[IpAddr]) -> IpAddr {
    from.iter().position(|&other| other == address).map_or(address, |index| to[index])
}

/// The first pod is both the caller and a backend.
fn start_pods(cluster: &Cluster) -> Result<Vec<Workload>> {
    (0..4).map(|number| cluster.pod(number % 2, &format!("pod{number}"))).collect()
}

fn observe(cluster: &Cluster, pod: &Workload, frontends: &[(Protocol, SocketAddr)]) -> Result<Observations> {
    cluster.await_sync()?;
    for node in &cluster.nodes {
        node.shell("conntrack -F 2>&1")?;
    }
    let clients =
        [("pod", pod.netns()), ("node", cluster.nodes[0].netns()), ("outside", cluster.client.netns())];
    let probes: Vec<_> =
        clients.iter().flat_map(|client| frontends.iter().map(move |frontend| (client, frontend))).collect();

    // Timeouts are slow, so every frontend is first tried once, in parallel. Only those that reply are then sampled.
    let is_served =
        |from: &Namespace, protocol, to| from.enter(|| call(protocol, to, NO_REPLY_TIMEOUT)).is_ok();
    let mut observations = Observations::new();
    for batch in probes.chunks(200) {
        let served: Vec<_> = thread::scope(|scope| {
            let ask = |&(&(_, from), &(protocol, to))| scope.spawn(move || is_served(from, protocol, to));
            Vec::from_iter(batch.iter().map(ask)).into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        for (&(&(name, from), &(protocol, to)), is_served) in batch.iter().zip(served) {
            let ask = |_| {
                let answer = call(protocol, to, IO_TIMEOUT)?;
                Ok((answer.name, answer.reached.port(), normalise_source(answer.client)))
            };
            let answers = from.enter(|| (0..CALLS).filter(|_| is_served).map(ask).collect::<io::Result<_>>());
            observations.insert(
                (name, protocol, to),
                answers.map_err(|error| anyhow::anyhow!("{name} to {to}/{protocol}: {error}"))?,
            );
        }
        for node in &cluster.nodes {
            node.shell("conntrack -F 2>&1")?;
        }
    }
    Ok(observations)
}

/// Normalises a node's source address. With flannel a node has its subnet's first and second address, and with Selvedge
/// only the second.
fn normalise_source(source: IpAddr) -> IpAddr {
    let of_node = |node| {
        let subnet: selvedge_model::Subnet =
            super::bed::objects::subnet(node, Family::of(source)).parse().unwrap();
        (subnet.net().addr() == source).then(|| gateway(node, Family::of(source)))
    };
    of_node(0).or(of_node(1)).unwrap_or(source)
}

const ZONES: [&str; 2] = ["north", "south"];

struct Generator<'a> {
    state: u64,
    cluster: &'a Cluster,
    pods: &'a [Workload],
    objects: Vec<Value>,
    frontends: Vec<(Protocol, SocketAddr)>,
    /// The load balancer addresses whose source ranges are all of the other family. kube-proxy accepts every client
    /// there.
    closed: Vec<IpAddr>,
}

impl Generator<'_> {
    /// SplitMix64, so that a seed gives the same Services on every platform.
    fn below(&mut self, limit: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % limit as u64) as usize
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn service(&mut self, number: u8) {
        let name = format!("s{number}");
        let families = self.pick(&[&DUAL[..1], &DUAL[..1], &DUAL[1..], DUAL]);
        let kind = self.pick(&["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"]);
        let public =
            |offset| Vec::from_iter(families.iter().map(|&family| public_ip(offset + number, family)));
        let external = self.pick(&[Vec::new(), Vec::new(), public(100)]);
        let mut more = json!({ "spec": {
            "type": kind,
            "externalIPs": external,
            "internalTrafficPolicy": self.pick(&["Cluster", "Cluster", "Local"]),
        } });
        if kind != "ClusterIP" || !external.is_empty() {
            more["spec"]["externalTrafficPolicy"] = self.pick(&["Cluster", "Local"]).into();
        }
        let mut addresses =
            [Vec::from_iter(families.iter().map(|&family| cluster_ip(number.into(), family))), external]
                .concat();
        if kind == "LoadBalancer" {
            let ranges = [
                &[][..],
                &["198.18.0.0/16"],
                &["10.244.0.0/24", "2001:db8::/64"],
                &["192.0.2.0/24", "fd00:244::/32"],
            ];
            let ranges = self.pick(&ranges);
            let is_other_family = |address: &IpAddr| {
                !ranges.is_empty() && ranges.iter().all(|range| range.contains(':') != address.is_ipv6())
            };
            self.closed.extend(public(0).into_iter().filter(is_other_family));
            more["spec"]["loadBalancerSourceRanges"] = json!(ranges);
            more["status"] = ingress(public(0), self.pick(&["VIP", "VIP", "VIP", "Proxy"]));
            addresses.extend(public(0));
        }
        // Sets the health check port, because the API server might allocate one that a later service asks for.
        if kind == "LoadBalancer" && more["spec"]["externalTrafficPolicy"] == "Local" {
            more["spec"]["healthCheckNodePort"] = (32_000 + u16::from(number)).into();
        }
        if self.below(12) == 0 {
            more["metadata"] = json!({ "labels": { "service.kubernetes.io/service-proxy-name": "other" } });
        }
        self.objects.push(service(&name, number.into(), families, more));

        // A host-network backend may answer UDP from any of its addresses, whatever the proxy, so only TCP services use
        // hosts.
        let (protocol, port, node_ports) =
            self.pick(&[(Tcp, 80, 30_000), (Tcp, 80, 30_000), (Udp, 53, 31_000)]);
        self.frontends.extend(addresses.into_iter().map(|address| (protocol, (address, port).into())));
        for &family in families {
            let nodes = self.cluster.nodes.iter().filter(|_| kind != "ClusterIP");
            let node_port = node_ports + u16::from(number);
            self.frontends
                .extend(nodes.map(|node| (protocol, (node.address(family).unwrap(), node_port).into())));
            self.slices(&name, family, protocol == Tcp);
        }
    }

    fn slices(&mut self, service: &str, family: Family, may_use_hosts: bool) {
        let of_host = |host: &selvedge_lab::Host, node: Option<&str>| json!({ "addresses": [host.address(family)], "nodeName": node });
        let mut unused = Vec::from_iter(self.pods.iter().map(|pod| endpoint(pod, family)));
        if may_use_hosts {
            unused.extend(self.cluster.nodes.iter().map(|node| of_host(node, Some(&node.name))));
            unused.push(of_host(&self.cluster.api.host, None));
        }
        let hints = self.pick(&["none", "none", "zones", "nodes", "some"]);
        let mut parts = [Vec::new(), Vec::new()];
        for _ in 0..self.pick(&[0, 1, 2, 2, 3, 3, 4, 4]) {
            let index = self.below(unused.len());
            let state = self.pick(&[
                (|ready| ready) as fn(Value) -> Value,
                |ready| ready,
                |ready| ready,
                terminating,
                unready,
            ]);
            let (zone, node) = (self.pick(&ZONES), self.pick(&["node0", "node1"]));
            let hints = match hints {
                "nodes" => json!({ "forZones": [{ "name": zone }], "forNodes": [{ "name": node }] }),
                "zones" => json!({ "forZones": [{ "name": zone }] }),
                "some" if self.below(2) == 0 => json!({ "forZones": [{ "name": zone }] }),
                _ => Value::Null,
            };
            let part = self.below(2);
            parts[part].push(with(state(unused.remove(index)), json!({ "hints": hints })));
        }
        for (index, endpoints) in parts.into_iter().enumerate() {
            let mut slice =
                slice(&format!("{service}-{}-{index}", family.to_string().to_lowercase()), family, endpoints);
            slice["ports"][0]["port"] = self.pick(&[80, 81]).into();
            self.objects.push(slice);
        }
    }
}
