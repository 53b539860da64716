//! Compares Selvedge with flannel's layout and kube-proxy: traffic from a pod to a service on another node, and CNI
//! ADD.

use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::fs::symlink,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    thread::{UnshareFlags, unshare_unsafe},
};
use selvedge_beds::{
    kubernetes::{
        flannel,
        objects::{self, cluster_ip, with},
    },
    shell,
};
use selvedge_lab::{Host, Namespace, Plugin, Workload, eventually};
use selvedge_model::Family::V4;
use serde_json::json;

use crate::{
    farm::{PORT, time_connection},
    kubernetes::{Kubernetes, Proxy, service},
    report::{Report, Sample, heading, milliseconds},
};

/// flannel's layout comes first, because it needs the first two subnets.
const LAYOUTS: [Proxy; 3] =
    [Proxy::KubeProxy("iptables"), Proxy::Selvedge(&[]), Proxy::Selvedge(&["--routing", "direct"])];

/// Two pods on two nodes.
struct Path {
    client: Workload,
    _server: Workload,
    listener: TcpListener,
    service: SocketAddr,
}

pub fn compare(bed: &mut Kubernetes, report: &mut Report) -> Result<()> {
    let nodes = (0..2 * LAYOUTS.len()).map(|_| bed.add_node()).collect::<Result<Vec<_>>>()?;
    flannel::install(&nodes[..2], &[V4])?;
    let start = |(index, node)| bed.start(LAYOUTS[index / 2], node);
    let daemons = nodes.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    let paths = (9001..).zip(nodes.chunks(2)).map(|(number, pair)| Path::new(bed, pair, number));
    let paths = paths.collect::<Result<Vec<_>>>()?;

    heading("From a pod to a service on another node", &["work", "Selvedge", "flannel", "ratio", "target"]);
    let works = [
        ("request and response", "µs", Path::exchange as fn(&Path) -> _, 401, [1.15, 1.5]),
        ("new connection", "µs", Path::connection, 101, [1.15, 1.5]),
        ("bulk", "ms a GiB", Path::bulk, 101, [1.0, 1.0]),
    ];
    for (work, unit, run, rounds, targets) in works {
        let times = Sample::take_in_turn(rounds, &paths, |path| {
            path.client.namespace().enter(|| run(path)).with_context(|| format!("{work} to {}", path.service))
        })?;
        for (index, routing) in ["VXLAN", "direct"].into_iter().enumerate() {
            let costs = [times[1 + index].clone(), times[0].clone()];
            report.compare(&format!("{routing}: {work}"), unit, &costs, targets[index]);
        }
    }

    // The bridge plugin's wrapper script is removed, so that both plugins are timed without one.
    fs::remove_file(nodes[0].path("bin/bridge"))?;
    for plugin in ["bridge", "host-local"] {
        symlink(format!("/usr/lib/cni/{plugin}"), nodes[0].path("bin").join(plugin))?;
    }
    // The pods are not deleted, so that the nodes fill up as real ones do.
    let mut pods = Vec::new();
    let times = Sample::take_in_turn(61, &[&nodes[2], &nodes[0]], |node| {
        let pod = Plugin::new(bed.lab.sandbox(), node, &format!("pod{}", pods.len()))?;
        pods.push(pod.clone());
        attach(pod)
    })?;
    report.compare("CNI ADD", "ms", &times, 2.0);
    nodes.iter().zip(daemons).try_for_each(|(node, daemon)| bed.remove_node(node, daemon))
}

/// Returns the time of a CNI ADD in milliseconds.
fn attach(mut plugin: Plugin) -> Result<f64> {
    let descriptor =
        plugin.namespace.path().file_name().context("the namespace has no descriptor")?.to_owned();
    // `bridge` looks up its own process in `/proc`, so both plugins get a `/proc` of the sandbox's PID namespace.
    let timed = move || {
        // SAFETY: the file descriptor table is not unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount("proc", "/proc", "proc", MountFlags::empty(), None)?;
        plugin.namespace = Namespace::open(std::path::Path::new("/proc/1/fd").join(descriptor))?;
        let start = Instant::now();
        plugin.run("ADD").map(|_| milliseconds(start))
    };
    thread::spawn(timed).join().expect("the thread panicked")
}

impl Path {
    fn new(bed: &Kubernetes, nodes: &[Host], number: u16) -> Result<Self> {
        let pod = |node| eventually(|| Workload::start(Plugin::new(bed.lab.sandbox(), node, "pod")?, &[]));
        let (client, server) = (pod(&nodes[0])?, pod(&nodes[1])?);
        let listener = server.namespace().enter(|| TcpListener::bind(("0.0.0.0", PORT)))?;
        let slice = objects::slice(&format!("s{number}-0"), V4, [objects::endpoint(&server, V4)]);
        let slice = with(slice, json!({ "ports": [{ "name": format!("p{PORT}"), "port": PORT }] }));
        bed.api.put_all(&[service(number, &[PORT]), slice])?;

        let service = (cluster_ip(number, V4), PORT).into();
        let timeout = Duration::from_millis(100);
        eventually(|| Ok(client.namespace().enter(|| TcpStream::connect_timeout(&service, timeout))?))?;
        listener.accept()?;
        // Attempts made before kube-proxy wrote its rules leave untranslated conntrack entries, which would break a
        // later connection from the same source port.
        shell(&nodes[0].namespace, "conntrack --flush")?;
        Ok(Self { client, _server: server, listener, service })
    }

    fn open(&self) -> Result<[TcpStream; 2]> {
        let ends = [TcpStream::connect(self.service)?, self.listener.accept()?.0];
        for end in &ends {
            end.set_nodelay(true)?;
        }
        Ok(ends)
    }

    /// One thread drives both ends, so that the time does not include the scheduler's latency.
    fn exchange(&self) -> Result<f64> {
        const COUNT: u32 = 250;
        let [client, server] = self.open()?;
        let start = Instant::now();
        for _ in 0..COUNT {
            for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                from.write_all(&[0])?;
                to.read_exact(&mut [0])?;
            }
        }
        Ok(milliseconds(start) * 1e3 / f64::from(COUNT))
    }

    fn connection(&self) -> Result<f64> {
        time_connection(&self.listener, self.service)
    }

    fn bulk(&self) -> Result<f64> {
        const CHUNK: usize = 1 << 17;
        const CHUNKS: usize = 1024;
        let [mut client, mut server] = self.open()?;
        let start = Instant::now();
        let receiver = thread::spawn(move || -> io::Result<()> {
            let mut buffer = vec![0; CHUNK];
            (0..CHUNKS).try_for_each(|_| server.read_exact(&mut buffer))
        });
        let chunk = vec![0; CHUNK];
        for _ in 0..CHUNKS {
            client.write_all(&chunk)?;
        }
        receiver.join().expect("the thread panicked")?;
        Ok(milliseconds(start) * ((1 << 30) / (CHUNK * CHUNKS)) as f64)
    }
}
