//! Measures network policy in a cluster that grows tenfold: how soon a label takes effect, what the agent needs, and what a
//! connection costs.

use std::{
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_beds::kubernetes::policy::{app, network_policy, pod};
use selvedge_lab::{DEADLINE, Daemon, Host, Plugin, Workload, eventually};
use serde_json::{Value, json};

use crate::{
    farm::{PORT, time_connection},
    kubernetes::{Kubernetes, Proxy},
    report::{Report, Sample, figure, heading, milliseconds},
    usage::Usage,
};

const PODS_PER_NAMESPACE: usize = 50;
const POLICIES_PER_NAMESPACE: usize = 10;
const LOCAL_PODS: usize = 100;
/// The numbers of namespaces.
const SIZES: [usize; 2] = [20, 200];

/// A server, and a client on each of two nodes.
struct Pair {
    nodes: [Host; 2],
    agents: [Daemon; 2],
    /// The first is on the server's node.
    clients: [Workload; 2],
    server: Workload,
    listener: TcpListener,
}

pub fn scale(bed: &mut Kubernetes, report: &mut Report) -> Result<()> {
    bed.api.add_namespace("default", json!({ "team": "all" }))?;
    // These agents are stopped before the first policy, so their kernels stay without one.
    let baseline = Pair::new(bed, "baseline")?;
    for agent in &baseline.agents {
        agent.signal(Signal::KILL)?;
    }
    let mut pair = Pair::new(bed, "judged")?;
    let prober = start_pod(bed, &pair.nodes[1], "default", "prober", "prober")?;
    let rules = |key: &str, peer: &str| json!([{ key: [{ "podSelector": app(peer) }] }]);
    bed.api.put_all(&[
        network_policy(
            "default",
            "server",
            json!({ "podSelector": app("server"), "ingress": rules("from", "client") }),
        ),
        network_policy(
            "default",
            "client",
            json!({ "podSelector": app("client"), "egress": rules("to", "server") }),
        ),
    ])?;

    let columns = [
        "pods",
        "policies",
        "API's write, ms",
        "label in effect, ms",
        "start, ms",
        "memory, MiB",
        "connection on one node",
        "between two",
    ];
    let (mut rows, mut local_pods, mut labels) = (Vec::new(), Vec::new(), Vec::new());
    for (from, size) in [0].into_iter().chain(SIZES).zip(SIZES) {
        populate(bed, from..size)?;
        for number in local_pods.len()..LOCAL_PODS {
            let (namespace, app) = (format!("n{}", number % size), format!("a{}", number / size));
            local_pods.push(start_pod(bed, &pair.nodes[0], &namespace, &format!("local{number}"), &app)?);
        }
        let start = pair.restart(bed)?;
        let (write, label) = pair.relabel(bed, &prober)?;
        let memory = Usage::of(&pair.agents[0])?.peak_memory()?;
        let [near, far] = pair.connection_cost(&baseline)?;
        let (pods, policies) = (size * PODS_PER_NAMESPACE, size * POLICIES_PER_NAMESPACE);
        rows.push(format!(
            "| {pods} | {policies} | {write} | {label} | {start:.0} | {} | {near:.3}× | {far:.3}× |",
            figure(memory)
        ));
        report.limit(
            &format!("a label in effect among {pods} pods, against the API's write"),
            label.median() / write.median(),
            3.0,
        );
        report.limit(&format!("the agent among {pods} pods, MiB"), memory, 64.0);
        report.limit(&format!("a new connection with {policies} policies, against none"), near.max(far), 1.1);
        labels.push(label.median());
    }
    heading(&format!("Network policy, with {LOCAL_PODS} pods on the node"), &columns);
    println!("{}", rows.join("\n"));
    report.limit("a label among ten times the pods and policies", labels[1] / labels[0], 2.0);

    // Half of these are for the port that is called, and half for one port each.
    let crowd = Vec::from_iter((0..2000).map(|number| {
        let port = if number % 2 == 0 { PORT } else { 20_000 + number };
        let rule = json!({ "from": [{ "podSelector": app(&format!("absent{number}")) }], "ports": [{ "port": port }] });
        network_policy("default", &format!("crowd{number}"), json!({ "podSelector": app("server"), "ingress": [rule] }))
    }));
    bed.api.put_all(&crowd)?;
    Usage::of(&pair.agents[0])?.await_idle()?;
    let [near, far] = pair.connection_cost(&baseline)?;
    println!(
        "\nWith 2,000 more policies that all select the server, a connection costs {near:.3}× and {far:.3}×."
    );
    report.limit("a new connection to a pod that 2,000 policies select, against none", near.max(far), 1.1);

    for namespace in (0..SIZES[1]).map(|number| format!("n{number}")).chain(["default".into()]) {
        bed.api.delete(&format!("namespaces/{namespace}/networkpolicies"))?;
    }
    [baseline, pair].into_iter().try_for_each(|Pair { nodes, agents, .. }| {
        nodes.iter().zip(agents).try_for_each(|(node, agent)| bed.remove_node(node, agent))
    })
}

/// Each policy selects a tenth of its namespace, and allows every pod of the cluster on one port and a tenth of its own
/// namespace on another.
fn populate(bed: &Kubernetes, namespaces: Range<usize>) -> Result<()> {
    for number in namespaces {
        let namespace = format!("n{number}");
        bed.api.add_namespace(&namespace, json!({ "team": "all" }))?;
        let pods = (0..PODS_PER_NAMESPACE).map(|index| {
            let labels = json!({
                "app": format!("a{}", index % POLICIES_PER_NAMESPACE),
                "app.kubernetes.io/part-of": namespace,
                "app.kubernetes.io/managed-by": "Helm",
                "pod-template-hash": format!("{:010x}", number * 977 + index % POLICIES_PER_NAMESPACE),
            });
            let mut pod =
                pod(&namespace, &format!("p{index}"), &format!("worker{}", number / 2), labels, PORT);
            let address = format!("10.245.{number}.{}", index + 2);
            pod["status"] = json!({ "phase": "Running", "podIP": address, "podIPs": [{ "ip": address }] });
            pod
        });
        let policies = (0..POLICIES_PER_NAMESPACE).map(|index| {
            let rule = |peer: Value, port: usize| json!({ "from": [peer], "ports": [{ "port": port }] });
            let everyone = rule(
                json!({ "namespaceSelector": { "matchLabels": { "team": "all" } } }),
                1000 + number * POLICIES_PER_NAMESPACE + index,
            );
            let neighbours = rule(
                json!({ "podSelector": app(&format!("a{}", (index + 1) % POLICIES_PER_NAMESPACE)) }),
                80,
            );
            let spec = json!({ "podSelector": app(&format!("a{index}")), "ingress": [everyone, neighbours] });
            network_policy(&namespace, &format!("q{index}"), spec)
        });
        bed.api.put_all(&Vec::from_iter(pods.chain(policies)))?;
    }
    Ok(())
}

pub fn start_pod(bed: &Kubernetes, node: &Host, namespace: &str, name: &str, app: &str) -> Result<Workload> {
    let plugin = eventually(|| Plugin::new(bed.lab.sandbox(), node, name))?;
    let plugin = bed.api.schedule(&pod(namespace, name, &node.name, json!({ "app": app }), PORT), plugin)?;
    let workload = Workload::start(plugin, &[])?;
    bed.api.report_pod(namespace, name, "Running", &workload.addresses)?;
    Ok(workload)
}

impl Pair {
    fn new(bed: &mut Kubernetes, name: &str) -> Result<Self> {
        let nodes = [bed.add_node()?, bed.add_node()?];
        let agents =
            [bed.start(Proxy::Selvedge(&[]), &nodes[0])?, bed.start(Proxy::Selvedge(&[]), &nodes[1])?];
        let pod = |node: usize, app: &str| {
            start_pod(bed, &nodes[node], "default", &format!("{name}-{app}{node}"), app)
        };
        let (server, clients) = (pod(0, "server")?, [pod(0, "client")?, pod(1, "client")?]);
        let listener = server.namespace().enter(|| TcpListener::bind(("0.0.0.0", PORT)))?;
        let pair = Self { nodes, agents, clients, server, listener };
        eventually(|| {
            Ok(pair.clients[1].namespace().enter(|| TcpStream::connect_timeout(&pair.address(), DEADLINE))?)
        })?;
        pair.listener.accept()?;
        Ok(pair)
    }

    fn address(&self) -> SocketAddr {
        (self.server.addresses[0], PORT).into()
    }

    /// Restarts the agent of the server's node, and returns the milliseconds until it has programmed the kernel.
    fn restart(&mut self, bed: &Kubernetes) -> Result<f64> {
        self.agents[0].signal(Signal::TERM)?;
        self.agents[0].await_end()?;
        let start = Instant::now();
        self.agents[0] = bed.start(Proxy::Selvedge(&[]), &self.nodes[0])?;
        self.agents[0].await_ready(|log| {
            log.contains(" INFO serving ").then_some(Ok(())).context("it does not serve")
        })?;
        let took = milliseconds(start);
        Usage::of(&self.agents[0])?.await_idle()?;
        Ok(took)
    }

    /// Gives a pod on the other node the label that the server allows. Returns the time of the API's write, and the time
    /// from the start of that write until a datagram gets through.
    fn relabel(&self, bed: &Kubernetes, prober: &Workload) -> Result<(Sample, Sample)> {
        let receiver = self.server.namespace().enter(|| UdpSocket::bind(("0.0.0.0", PORT)))?;
        receiver.set_nonblocking(true)?;
        let (mut writes, mut effects) = (Vec::new(), Vec::new());
        for _ in 0..41 {
            // A new port each time, so that no earlier flow is still open.
            let sender = prober.namespace().enter(|| UdpSocket::bind(("0.0.0.0", 0)))?;
            let passes = || {
                thread::sleep(Duration::from_micros(200));
                sender.send_to(b"?", self.address()).is_ok() && receiver.recv(&mut [0]).is_ok()
            };
            ensure!(!passes() && !passes(), "the server is open before the label is set");
            let start = Instant::now();
            let write = || {
                bed.api
                    .label_pod("default", prober.name(), json!({ "app": "client" }))
                    .map(|()| milliseconds(start))
            };
            thread::scope(|scope| {
                let write = scope.spawn(write);
                while !passes() {
                    ensure!(start.elapsed() < DEADLINE, "the label has no effect");
                }
                effects.push(milliseconds(start));
                writes.push(write.join().expect("the thread panicked")?);
                Ok(())
            })?;
            bed.api.label_pod("default", prober.name(), json!({ "app": "prober" }))?;
            thread::sleep(Duration::from_millis(200));
            while receiver.recv(&mut [0]).is_ok() {}
        }
        Ok((Sample::from_iter(writes), Sample::from_iter(effects)))
    }

    /// The time of a new connection from each client, as a multiple of the baseline's.
    fn connection_cost(&self, baseline: &Self) -> Result<[f64; 2]> {
        let subjects = [(self, 0), (baseline, 0), (self, 1), (baseline, 1)];
        let times = Sample::take_in_turn(101, &subjects, |&(pair, client)| {
            pair.clients[client].namespace().enter(|| time_connection(&pair.listener, pair.address()))
        })?;
        Ok([0, 2].map(|index| times[index].median() / times[index + 1].median()))
    }
}
