//! The diagnostic commands on a Swarm. The cases that need IPVS are in `routing_mesh`.

use anyhow::{Result, ensure};
use selvedge_beds::swarm::request;
use selvedge_lab::eventually;

use super::{WEB, swarm};
use crate::{
    Test, TestEnv,
    diagnosis::CommandOutput,
    flow_log::{has_words, summarize},
};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; both_overlays_are_examined_and_what_is_saved_has_no_secret]
}

fn both_overlays_are_examined_and_what_is_saved_has_no_secret(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("network create -d overlay --label key=hush shop")?;
    swarm.create("web", "--mode global -p 8080:80 --network shop -e KEY=hush -l key=hush")?;
    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &WEB)?;
    let expect = |node: usize, line: &str, code, words: &[&str]| {
        eventually(|| {
            CommandOutput::with_shell(|line| swarm.nodes[node].run(line), line)?.expect(code, words)
        })
    };

    expect(1, "selvedge mesh", 0, &["every pair works", "Unchecked Swarm's own overlay networks"])?;
    expect(
        1,
        &format!("selvedge trace {} --connect", swarm.nodes[1].port(8080)),
        0,
        &["of service \"web\"", "ready, weight 1/2 by selvedge0"],
    )?;
    let address = swarm.virtual_address("web", "shop")?;
    expect(
        1,
        &format!("selvedge trace {address}:80 --connect"),
        0,
        &["every port of", "/netns/lb_", "weight 1/2", "Result reachable"],
    )?;

    let run = |line: &str| swarm.nodes[1].run(&format!("selvedge {line}"));
    has_words(&run("get services")?, &[&format!("web {address} - 8080/tcp 2 ready")])?;
    has_words(&run("get nodes")?, &["node0 ready", "node1 ready"])?;
    has_words(&run("get workloads")?, &["web.", " node0 "])?;
    expect(1, "selvedge trace web:80", 0, &["on node1, from", " web.", " on node0: ready"])?;
    expect(1, "selvedge mesh", 0, &["node0", "node1"])?;
    has_words(&run("status")?, &["Node node1, selvedge"])?;
    request(&swarm.nodes[1].inside("web")?, (address, 80).into())?;
    let seen = summarize(&run("flows --cluster --service web -o json")?)?;
    let outsider = swarm.client.addresses[0].to_string();
    for client in [&outsider, "web."] {
        ensure!(seen.iter().any(|flow| flow.starts_with(client) && flow.contains(" > web.")), "{seen:?}");
    }

    let saved = |node: usize| swarm.client.path(&format!("saved/node{node}"));
    for node in 0..2 {
        let line = format!("rm -rf {0}; selvedge doctor --watch 0s --save {0}", saved(node).display());
        expect(
            node,
            &line,
            0,
            &["one owner for an address", "forwarding entries", "Swarm's overlays", "healthy"],
        )?;
    }
    let both = format!("{} {}", saved(0).display(), saved(1).display());
    let kept = swarm.nodes[0].run(&format!("grep -r '' {both}"))?;
    ensure!(kept.contains("ingress-endpoint") && !kept.contains("hush"), "{kept}");
    let compared = expect(0, &format!("selvedge doctor {both} -o json"), 0, &[])?.json()?;
    ensure!(compared["unread"] == serde_json::json!([]) && compared["read"]["task"] == 2, "{compared}");
    let bundle = format!("{}.json", saved(1).display());
    run(&format!("doctor --watch 0s --save - >{bundle}"))?;
    let mixed =
        expect(0, &format!("selvedge doctor {} {bundle} -o json", saved(0).display()), 0, &[])?.json()?;
    assert_eq!([&mixed["read"], &mixed["checked"]], [&compared["read"], &compared["checked"]]);
    let listings = "docker service ls; docker service ps web; docker service ps --no-trunc web; docker network inspect -v ingress shop docker_gwbridge";
    let pasted = expect(0, &format!("({listings}) | selvedge doctor - -o json"), 0, &[])?.json()?;
    ensure!(pasted["unread"] == serde_json::json!([]) && pasted["read"]["task"] == 4, "{pasted}");

    // One forwarding entry of Swarm's ingress network leads to the wrong node.
    let worker = &swarm.nodes[1];
    let id = swarm.docker("network inspect -f '{{.Id}}' ingress")?;
    let inside = format!("nsenter --net=$(echo /run/docker/netns/*-{}*)", &id[..8]);
    worker.run(&format!("{inside} bridge fdb | grep dst | while read mac _ device _; do {inside} bridge fdb replace $mac dev $device dst 198.18.9.9 self permanent; done"))?;
    let doctor = "selvedge doctor --watch 0s";
    expect(1, doctor, 1, &["is sent to 198.18.9.9", "network ingress does not reach"])?;
    expect(1, &format!("{doctor} -o json"), 1, &[])?.run_fixes(|line| worker.run(line))?;
    expect(1, doctor, 0, &["healthy"])?;

    swarm.update("web", "--label-add selvedge.publish-address=127.0.0.1")?;
    expect(
        1,
        "selvedge trace web:8080",
        1,
        &["selvedge.publish-address publishes the port only at 127.0.0.1"],
    )?;
    has_words(&run("get policies")?, &["service web web allow anyone at 8080/tcp of 127.0.0.1"])
}
