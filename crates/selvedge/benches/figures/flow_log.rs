//! Measures what recording flows adds to a new connection.

use std::{thread::sleep, time::Duration};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::{Plugin, Workload};

use crate::{
    report::{Report, Sample},
    standalone::Standalone,
    traffic::{Ends, WORKS},
};

const ROUNDS: usize = 61;
const GOAL: f64 = 1.05;
/// Keeps a client below the rate at which its connections are sampled.
const PAUSE: Duration = Duration::from_millis(150);

/// Both ends are on one node, where a connection costs least and so the share is largest.
pub fn compare(Standalone { lab, .. }: &mut Standalone, report: &mut Report) -> Result<()> {
    let (mut nodes, mut workloads, mut paths) = (Vec::new(), Vec::new(), Vec::new());
    for setting in ["off", "on"] {
        let node = lab.add_host(&format!("flows-{setting}"))?;
        lab.start_agent(&node, &["--flows", setting])?;
        lab.await_agent(&node)?;
        let start =
            |role| Workload::start(Plugin::new(lab.sandbox(), &node, &format!("{role}-{setting}"))?, &[]);
        let (client, server) = (start("client")?, start("server")?);
        paths.push(Ends::connect(
            client.namespace(),
            (server.addresses[0], 9000).into(),
            server.namespace(),
            9000,
        )?);
        workloads.extend([client, server]);
        nodes.push(node);
    }
    for (work, run) in &WORKS[2..4] {
        for (pace, pause) in [("all recorded", PAUSE), ("in a flood", Duration::ZERO)] {
            let times = Sample::take_in_turn(ROUNDS, &paths, |ends| {
                sleep(pause);
                run(ends)
            })?;
            report.limit(
                &format!("flows: {work}, {pace}, against --flows off"),
                times[1].median() / times[0].median(),
                GOAL,
            );
        }
    }
    nodes.iter().try_for_each(|node| lab.signal(node, Signal::TERM))
}
