//! What a container's start and a connection cost among many networks, and in one. Two nodes are real. The workloads of
//! the others are only records.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use selvedge_lab::{DEADLINE, Host, Lab, Plugin, Workload, call};
use selvedge_model::{Membership, NetworkName, NodeName, Protocol::Tcp, WorkloadId};
use selvedge_protocol::{
    Client, Credentials,
    call::{Read, Report},
};

use crate::{Admin, simulated};

const PER_NETWORK: usize = 20;
const PER_SIMULATED_NODE: usize = 250;
/// The layouts take turns, so that a drift in the machine's speed does not favour one.
const PASSES: usize = 3;
const STARTS: usize = 15;
const CONNECTIONS: usize = 200;

/// The number of networks over which the workloads are spread. With 0, all are on the default network.
#[derive(Clone, Copy)]
struct Spread(usize);

impl Spread {
    fn network(self, workload: usize) -> NetworkName {
        workload
            .checked_rem(self.0)
            .map(|number| NetworkName::new(format!("network{number}")))
            .unwrap_or_default()
    }
}

#[derive(Default)]
struct Times {
    starts: Vec<Duration>,
    connections: Vec<Duration>,
}

pub fn run(lab: &mut Lab, admin: &Admin, size: usize) -> Result<()> {
    let nodes = [lab.add_host("one")?, lab.add_host("two")?];
    for node in &nodes {
        // The simulated nodes would not answer.
        lab.start_agent(node, &["--probe-rate", "0"])?;
        lab.await_agent(node)?;
    }
    let members = simulated::join(lab, admin, size.div_ceil(PER_SIMULATED_NODE))?;
    let measure = |spread, times: &mut Times| {
        report(admin, &members, size, spread)?;
        measure(lab, admin, &nodes, size / 100, spread, times)
    };

    // Policy's rules stay in the kernel for a while after the last named network, so the default network goes first.
    let spreads = [0, 1, size / PER_NETWORK].map(Spread);
    let mut times: [Times; 3] = Default::default();
    measure(spreads[0], &mut times[0])?;
    for _ in 0..PASSES {
        measure(spreads[1], &mut times[1])?;
        measure(spreads[2], &mut times[2])?;
    }

    let medians = times.map(|times| [times.starts, times.connections].map(median));
    println!("{size} workloads on      start (ratio)    connection (ratio)");
    for (Spread(networks), own) in spreads.into_iter().zip(medians) {
        let layout = if networks == 0 { "the default network".into() } else { format!("{networks} named") };
        let ratio = |index: usize| own[index].div_duration_f64(medians[1][index]);
        println!("{layout:20} {:>9.1?} ({:.2})  {:>12.1?} ({:.2})", own[0], ratio(0), own[1], ratio(1));
    }
    Ok(())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn report(admin: &Admin, members: &[Credentials], size: usize, spread: Spread) -> Result<()> {
    let nodes = admin.call(Read { services: Some(Vec::new()) })?.nodes;
    for (number, member) in members.iter().enumerate() {
        let subnet = nodes[&NodeName::new(format!("node{number}"))].node.subnets[0];
        let workload = |index: usize| {
            let workload = selvedge_model::Workload {
                name: format!("simulated{index}"),
                created: SystemTime::now().into(),
                addresses: vec![subnet.host((index % PER_SIMULATED_NODE) as u64)],
                network: Membership { name: spread.network(index), is_internal: false },
                ..Default::default()
            };
            (WorkloadId::new(format!("{index}:eth0")), workload)
        };
        let indices = (number * PER_SIMULATED_NODE..size).take(PER_SIMULATED_NODE);
        let report = Report { workloads: indices.map(workload).collect(), ..Report::default() };
        let member = member.clone();
        let send = async move { Client::connect(&member).await?.call(report).await };
        admin.runtime.block_on(admin.runtime.spawn(send))??;
    }
    Ok(())
}

/// Each real node first gets `residents` workloads, on as many networks as there are.
fn measure(
    lab: &Lab,
    admin: &Admin,
    nodes: &[Host; 2],
    residents: usize,
    spread: Spread,
    times: &mut Times,
) -> Result<()> {
    let plugin = |node: &Host, name: &str, index| -> Result<Plugin> {
        let mut plugin = Plugin::new(lab.sandbox(), node, &format!("{name}{index}"))?;
        plugin.configuration["network"] = spread.network(index).as_str().into();
        Ok(plugin)
    };
    let settle = || admin.await_nodes(admin.apply(Vec::new())?, nodes.len());
    let mut running = Vec::new();
    for node in nodes {
        for index in 0..residents {
            running.push(Workload::start(plugin(node, &node.name, index)?, &[(Tcp, 80)])?);
        }
    }

    for index in (0..residents).cycle().take(STARTS) {
        let (plugin, server) = (plugin(&nodes[1], "new", index)?, (running[index].addresses[0], 80).into());
        settle()?;
        let start = Instant::now();
        plugin.run("ADD")?;
        plugin.namespace.enter(|| call(Tcp, server, DEADLINE))?;
        times.starts.push(start.elapsed());
        settle()?;
        plugin.namespace.enter(|| {
            for _ in 0..CONNECTIONS {
                let start = Instant::now();
                call(Tcp, server, DEADLINE)?;
                times.connections.push(start.elapsed());
            }
            anyhow::Ok(())
        })?;
        plugin.run("DEL")?;
    }
    running.into_iter().try_for_each(Workload::stop)
}
