//! Services that containers join or declare through labels.

use anyhow::{Result, ensure};
use selvedge_beds::swarm::{await_port, request};
use selvedge_lab::eventually;
use selvedge_model::Protocol::Tcp;
use serde_json::json;

use super::{apply, await_state, get, hosts, serve};
use crate::{
    Test, TestEnv,
    bed::{Caller, fails_with, localhost},
};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        the_older_declaration_wins_and_the_conflict_is_reported,
        image_labels_and_invalid_labels_declare_nothing,
        labels_still_apply_after_the_image_is_removed,
        a_restriction_holds_against_an_older_container,
    ]
}

fn the_older_declaration_wins_and_the_conflict_is_reported(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker", "docker"])?;
    let ([one, two], client) = (&hosts.nodes[..], &hosts.client) else { unreachable!() };
    serve(one, "old", "-l selvedge.service=web -l selvedge.ports=8000:80")?;
    await_port(client, two.port(8000), &["old"])?;

    serve(two, "young", "-l selvedge.service=web -l selvedge.ports=8001:80")?;
    two.await_status("it is not as the labels of container \"young\" declare it")?;
    await_port(client, two.port(8000), &["old", "young"])?;
    assert!(client.is_refused(Tcp, two.port(8001)));

    serve(two, "thief", "-l selvedge.service=other -l selvedge.ports=8000:80")?;
    two.await_status("container \"thief\"")?;
    fails_with(get(&hosts, "services other"), "there is no service")?;
    await_port(client, two.port(8000), &["old", "young"])?;

    // A stopped container keeps its claim. Once it is removed, the other declarations take effect.
    one.run("docker kill old")?;
    await_port(client, one.port(8000), &["young"])?;
    one.run("docker rm old")?;
    await_port(client, one.port(8001), &["young"])?;
    await_port(client, one.port(8000), &["thief"])?;
    two.run("docker rm -f young thief")?;
    eventually(|| fails_with(get(&hosts, "services web"), "there is no service"))?;

    apply(&hosts, r#"filed: {ports: ["8002:80"]}"#)?;
    serve(one, "joins", "-l selvedge.service=filed")?;
    serve(one, "differs", "-l selvedge.service=filed -l selvedge.ports=8003:80")?;
    one.await_status("container \"differs\"")?;
    await_port(client, two.port(8002), &["differs", "joins"])?;
    assert!(client.is_refused(Tcp, two.port(8003)));
    Ok(())
}

fn a_restriction_holds_against_an_older_container(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker"])?;
    let node = &hosts.nodes[0];
    let client = &hosts.client;
    let server = hosts.lab.server().clone();
    let web = |more: &str| format!("-l selvedge.service=web -l selvedge.ports=8000:80 {more}");
    let await_closed = || {
        eventually(|| {
            ensure!(client.times_out(Tcp, node.port(8000)), "the port is open");
            Ok(())
        })
    };
    serve(node, "old", &web(""))?;
    await_port(client, node.port(8000), &["old"])?;

    serve(node, "typo", &web("-l selvege.source-ranges=192.0.2.0/24"))?;
    node.await_status("the labels of container \"typo\" on node")?;
    await_closed()?;
    node.run("docker rm -f typo")?;
    await_port(client, node.port(8000), &["old"])?;

    // While the server is down the port cannot be restricted, so the container must stay out of the service.
    hosts.lab.signal(&server, rustix::process::Signal::TERM)?;
    hosts.lab.await_end(&server)?;
    serve(node, "strict", &web("-l selvedge.source-ranges=127.0.0.1"))?;
    // Docker reports containers in order, so once the agent reports "later" it has also seen "strict".
    node.run("docker run -d --name later -l selvedge.service=web busybox serve")?;
    node.await_status("container \"later\"")?;
    for _ in 0..30 {
        assert_eq!(request(&client.namespace, node.port(8000))?.0, "old");
    }
    node.run("docker kill old")?;
    hosts.lab.start_server(&[])?;
    await_port(node.host(), localhost(8000), &["strict"])?;
    await_closed()?;
    node.await_status("the labels of container \"strict\" on node")
}

fn image_labels_and_invalid_labels_declare_nothing(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker"])?;
    let node = &hosts.nodes[0];
    node.run("docker commit -c 'LABEL selvedge.service=web selvedge.ports=22:80' $(docker create busybox serve) sly")?;
    node.run("docker run -d --network selvedge --name heir sly")?;
    serve(
        node,
        "typo",
        "-l selvedge.service=web -l selvedge.ports=8000:80 -l selvedge.source-range=10.0.0.0/8",
    )?;
    node.run("docker run -d --name astray -l selvedge.service=web busybox serve")?;

    node.await_status(
        "container \"typo\" is in no service: label \"selvedge.source-range\": there is no such label",
    )?;
    node.await_status("container \"astray\" has Selvedge's labels, but is not on its network")?;
    for name in ["heir", "typo"] {
        await_state(&hosts, name, "ready")?;
        assert_eq!(get(&hosts, &format!("workloads {name}"))?["workloads"][0]["services"], json!([]));
    }
    assert_eq!(get(&hosts, "services")?["services"], json!({}));

    let labels = "-l selvedge.service=db -l selvedge.ports=0.0.0.0:8001:80 -l selvedge.source-ranges=::/0";
    serve(node, "unreachable", labels)?;
    node.await_status("its source ranges are all IPv6")?;
    Ok(())
}

fn labels_still_apply_after_the_image_is_removed(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker"])?;
    let node = &mut hosts.nodes[0];
    serve(node, "web", "-l selvedge.service=web -l selvedge.ports=8000:80")?;
    await_port(&hosts.client, node.port(8000), &["web"])?;
    node.run("docker kill web && docker rmi -f busybox")?;
    node.stop_agent("TERM")?;
    node.start_agent("")?;
    node.run("docker start web")?;
    await_state(&hosts, "web", "ready")?;
    assert_eq!(hosts.nodes[0].status()?["problems"], json!([]));
    await_port(&hosts.client, hosts.nodes[0].port(8000), &["web"])
}
