//! The fast path. Each test first shows that its flow goes fast, by the kernel's own count of forwarded packets.

mod capture;
mod coexistence;
mod differential;
pub mod flow;
mod guards;
mod life;
mod routes;
mod streams;
pub mod timeouts;
pub mod uplinks;

use anyhow::{Result, ensure};
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::Family;
use serde_json::Value;

use self::flow::{Datagrams, PORT, Stream};
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, Setup, status},
};

const DIRECT: Setup = Setup { agent: &["--routing", "direct"], ..DUAL };
const OVER_IPV6: Setup = Setup { underlay: &[Family::V6, Family::V4], ..DUAL };
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

pub fn tests() -> Vec<Test> {
    let lists = [
        differential::tests(),
        streams::tests(),
        guards::tests(),
        coexistence::tests(),
        timeouts::tests(),
        routes::tests(),
        uplinks::tests(),
        life::tests(),
    ];
    lists.into_iter().flatten().collect()
}

/// A caller on the first node, and a service whose one backend is on the second. It is published on the same port.
pub struct Pair {
    pub bed: Bed,
    pub caller: Workload,
    pub web: Workload,
}

impl Pair {
    pub fn new(env: TestEnv, setup: Setup) -> Result<Self> {
        Self::on(Bed::new(env, setup)?)
    }

    pub fn on(bed: Bed) -> Result<Self> {
        let (caller, web) = (bed.workload(0, "caller")?, bed.workload(1, "web")?);
        let pair = Self { bed, caller, web };
        pair.declare("")?;
        pair.await_attached()?;
        Ok(pair)
    }

    /// Waits until every workload's link has the programs. Without tcx, a link drops packets as it gets them.
    fn await_attached(&self) -> Result<()> {
        self.bed.nodes.iter().try_for_each(|node| {
            eventually(|| {
                let status = status(node)?;
                ensure!(status["fast_path"]["workload_links"] == status["workloads"], "{status}");
                Ok(())
            })
        })
    }

    /// `more` is YAML for further keys of the service.
    fn declare(&self, more: &str) -> Result<()> {
        self.bed.apply(&format!(r#"web: {{ports: ["{PORT}:{PORT}", "{PORT}:{PORT}/udp"], {more}}}"#))
    }

    /// A UDP flow from the caller to the service that goes fast on both nodes.
    pub fn datagrams(&self, family: Family) -> Result<Datagrams> {
        let flow = Datagrams::open(&self.caller, self.bed.virtual_address("web", family)?, &self.web)?;
        await_fast(&self.bed.nodes, || flow.round_trip())?;
        Ok(flow)
    }

    /// The same for TCP.
    pub fn stream(&self, family: Family) -> Result<Stream> {
        let flow = Stream::open(&self.caller, self.bed.virtual_address("web", family)?, &self.web)?;
        await_fast(&self.bed.nodes, || flow.round_trip())?;
        Ok(flow)
    }
}

/// Waits until no link is still to get the programs, whether or not the fast path can run.
pub fn await_settled(node: &Host) -> Result<()> {
    eventually(|| {
        let status = status(node)?;
        let fast = &status["fast_path"];
        let is_off = fast["on"] == false && fast["off_because"] != "it is starting";
        ensure!(is_off || fast["workload_links"] == status["workloads"], "{status}");
        Ok(())
    })
}

/// The packets that the nodes' IP layers have forwarded, which are those that took the slow path.
fn forwarded(nodes: &[Host]) -> Result<u64> {
    let of_node = |node: &Host| {
        let ipv6 = node.proc_net("snmp6")?;
        let ipv6 = ipv6.lines().find_map(|line| line.strip_prefix("Ip6OutForwDatagrams")).unwrap_or("0");
        Ok(node.counter("Ip", "ForwDatagrams")? + ipv6.trim().parse::<u64>()?)
    };
    nodes.iter().map(of_node).sum()
}

const ROUND_TRIPS: u64 = 40;

fn count_slow(nodes: &[Host], mut round_trip: impl FnMut() -> Result<()>) -> Result<u64> {
    let before = forwarded(nodes)?;
    (0..ROUND_TRIPS).try_for_each(|_| round_trip())?;
    Ok(forwarded(nodes)? - before)
}

/// Waits until both directions go fast on all of `nodes`. No round trip may fail meanwhile.
pub fn await_fast(nodes: &[Host], mut round_trip: impl FnMut() -> Result<()>) -> Result<()> {
    let is_fast = eventually(|| match count_slow(nodes, &mut round_trip) {
        Ok(slow) if slow > ROUND_TRIPS / 4 => {
            let states = nodes.iter().map(|node| fast_path(node).unwrap_or_default().to_string());
            anyhow::bail!("{slow} packets took the slow path: {:?}", Vec::from_iter(states))
        }
        result => Ok(result),
    });
    is_fast?.map(drop)
}

/// Waits until both directions take the slow path on `node`.
fn await_slow(node: &Host, mut round_trip: impl FnMut() -> Result<()>) -> Result<()> {
    let is_slow = eventually(|| match count_slow(std::slice::from_ref(node), &mut round_trip) {
        Ok(slow) if slow < 2 * ROUND_TRIPS => anyhow::bail!("only {slow} packets took the slow path"),
        result => Ok(result),
    });
    is_slow?.map(drop)
}

fn fast_path(node: &Host) -> Result<Value> {
    Ok(status(node)?["fast_path"].take())
}

/// Waits until a line of `selvedge status` contains `words`.
fn await_status(node: &Host, words: &str) -> Result<()> {
    eventually(|| {
        let text = node.selvedge(["status"], b"")?;
        ensure!(text.contains(words), "{words:?} is not in:\n{text}");
        Ok(())
    })
}

/// The name of the node's end of a workload's link.
fn link_of(workload: &Workload) -> Result<String> {
    let route = workload.plugin.node.shell(&format!("ip route get {}", workload.addresses[0]))?;
    Ok(route.split_whitespace().skip_while(|&word| word != "dev").nth(1).unwrap_or_default().into())
}
