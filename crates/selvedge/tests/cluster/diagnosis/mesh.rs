//! `selvedge mesh`, and the verdict of `selvedge status`.

use std::{fs, io::Write};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::eventually;
use selvedge_model::MESH_PORT;

use super::CommandOutput;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup},
    list,
    peers::drop_at,
};

pub fn tests() -> Vec<Test> {
    list![
        a_broken_pair_and_a_low_path_mtu_are_reported_without_a_server["nft"],
        unchecked_paths_are_reported["nft"],
        status_reports_whether_the_node_is_healthy,
    ]
}

fn a_broken_pair_and_a_low_path_mtu_are_reported_without_a_server(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 4, ..DUAL })?;
    let nodes = bed.nodes.clone();
    let server = bed.server.clone();
    bed.stop(&server, Signal::KILL)?;
    let mesh = |code, words: &[&str]| {
        eventually(|| CommandOutput::on(&nodes[0], "selvedge mesh")?.expect(code, words))
    };
    mesh(0, &["4 nodes; round-trip time: median", "every pair works", "Unchecked the links of workloads"])?;
    let all = CommandOutput::on(&nodes[0], "selvedge mesh -o json")?.json()?;
    let paths = all["nodes"][3]["paths"].as_array().unwrap();
    assert!(
        paths.len() == 6 && paths.iter().all(|path| path["full_size"] == true && path["mtu"] == 1450),
        "{all}"
    );

    // The requesting node is one end of the broken pair, so another node has to relay its request.
    drop_at(&nodes[0], "prerouting", &format!("ip saddr {}", nodes[3].addresses[0]))?;
    // This is below the lowest MTU, so that the agents cannot heal the path by discovering it.
    drop_at(&nodes[1], "prerouting", &format!("ip saddr {} meta length > 600", nodes[2].addresses[0]))?;
    drop_at(
        &nodes[2],
        "output",
        &format!("ip6 daddr {}", all["nodes"][2]["paths"][5]["address"].as_str().unwrap()),
    )?;
    let faults = [
        "node0 ↔ node3 fails Problem",
        "node2 ↔ node3 fails over IPv6",
        "node1 ↔ node2 loses full-size packets",
        "every other pair works",
    ];
    mesh(1, &faults)?;
    let page = nodes[0].path("mesh.html");
    CommandOutput::on(&nodes[0], &format!("selvedge mesh --html {}", page.display()))?
        .expect(1, &["FAIL", "MTU"])?;
    assert!(fs::read_to_string(page)?.contains("<li>node0 ↔ node3 fails</li>"));

    for node in &nodes[..3] {
        node.shell("nft delete table inet wall")?;
    }
    bed.lab.set_connected(&nodes[2], false)?;
    mesh(1, &["no node reaches node2", "the paths from node2"]).map(drop)
}

fn unchecked_paths_are_reported(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 3, ..PLAIN })?;
    let nodes = bed.nodes.clone();
    let workload = bed.workload(0, "web")?;
    let ask = |from: &dyn Fn() -> std::io::Result<std::net::TcpStream>| {
        let mut stream = from()?;
        _ = stream.write_all(b"GET /paths/node1 HTTP/1.0\r\n\r\n");
        anyhow::Ok(std::io::read_to_string(stream).unwrap_or_default())
    };
    let connect = || std::net::TcpStream::connect(("10.32.1.1", MESH_PORT));
    assert!(ask(&|| nodes[0].namespace.enter(connect))?.contains("node2"));
    assert_eq!(ask(&|| workload.namespace().enter(connect))?, "", "a workload is told of the nodes");

    drop_at(&nodes[1], "input", "meta l4proto icmp")?;
    bed.stop(&nodes[2], Signal::TERM)?;
    let words = [
        "every pair that was measured works",
        "the paths from node2: its agent does not answer",
        "full-size packets on 3 paths",
    ];
    eventually(|| CommandOutput::on(&nodes[0], "selvedge mesh")?.expect(2, &words))?;
    CommandOutput::on(&nodes[2], "selvedge mesh")?.expect(2, &["cannot connect to the agent"]).map(drop)
}

fn status_reports_whether_the_node_is_healthy(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..DUAL })?;
    let node = bed.nodes[0].clone();
    let server = bed.server.clone();
    let status =
        |words| eventually(|| CommandOutput::on(&node, "COLUMNS=80 selvedge status")?.expect(0, words));
    status(&[" healthy, up to date"])?;
    let output = CommandOutput::on(&node, "selvedge status -o json")?.json()?;
    assert!(output["well"] == true && output["revisions_behind"] == 0, "{output}");
    bed.stop(&server, Signal::KILL)?;
    status(&["unhealthy, out of sync for"]).map(drop)
}
