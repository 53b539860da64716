//! Settings from a service's labels, and cluster-wide defaults from a config's labels.

use std::{collections::BTreeSet, io::ErrorKind::ConnectionRefused};

use anyhow::{Result, ensure};
use selvedge_beds::swarm::{await_port, await_tasks, request};
use selvedge_lab::eventually;

use super::{WEB, swarm};
use crate::{Test, TestEnv, bed::localhost};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; each_label_has_its_effect_and_overrides_the_clusters]
}

fn each_label_has_its_effect_and_overrides_the_clusters(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    let settings = "--label selvedge.outside=local --label selvedge.range=10.200.0.0/16";
    swarm.nodes[0].run(&format!("echo settings | docker config create {settings} selvedge -"))?;
    swarm.docker("network create -d overlay shop")?;
    swarm.create("web", "--mode global --network shop -p 8080:80")?;
    swarm.start_agents("")?;
    let client = &swarm.client;
    let worker = &swarm.nodes[1];
    let port = worker.port(8080);
    let caller = worker.container("web")?;
    let by_name = || worker.request_from(&caller, "web.shop");
    let label = |label: &str| swarm.update("web", &format!("--label-add selvedge.{label}"));

    await_port(client, port, &WEB[1..])?;
    await_tasks(&WEB, by_name)?;
    worker.await_status("with 10.200.")?;
    label("outside=cluster")?;
    await_port(client, port, &WEB)?;

    // A newer config replaces the older one's settings. The range is kept unless the newer config names another.
    swarm.nodes[0]
        .run("echo settings | docker config create --label selvedge.client-ip=preserve selvedge.2 -")?;
    await_tasks(&[&client.addresses[0].to_string()], || Ok(request(&client.namespace, port)?.1))?;
    swarm.docker("config rm selvedge selvedge.2")?;
    eventually(|| {
        ensure!(
            request(&client.namespace, port)?.1 != client.addresses[0].to_string(),
            "the default is still there"
        );
        Ok(())
    })?;
    worker.await_status("with 10.200.")?;
    let routes = worker.run("ip route show proto 74")?;
    ensure!(
        routes.lines().all(|route| route.contains("/24")),
        "more than the nodes' subnets is routed:\n{routes}"
    );
    label("inside=local")?;
    await_tasks(&WEB[1..], by_name)?;

    label("inside=near")?;
    worker.await_status("label selvedge.inside is ignored: \"near\" is neither local nor cluster")?;
    await_tasks(&WEB, by_name)?;

    label("affinity=1h")?;
    let from_outside = || Ok(request(&client.namespace, port)?.0);
    for request in [&from_outside as &dyn Fn() -> Result<String>, &by_name] {
        eventually(|| {
            let found = (0..24).map(|_| request()).collect::<Result<BTreeSet<_>>>()?;
            ensure!(found.len() == 1, "one client is given {found:?}");
            Ok(())
        })?;
    }
    label("affinity=none")?;

    let await_refusal = |from, to| {
        eventually(|| {
            let answer = request(from, to);
            ensure!(
                answer.as_ref().is_err_and(|error| error.kind() == ConnectionRefused),
                "{to}: {answer:?}"
            );
            Ok(())
        })
    };
    label("publish-address=127.0.0.1")?;
    await_refusal(&client.namespace, port)?;
    await_port(worker.host(), localhost(8080), &WEB)?;
    label(&format!("publish-address={}", port.ip()))?;
    await_port(client, port, &WEB)?;
    await_refusal(&worker.host().namespace, localhost(8080))?;
    await_refusal(&client.namespace, swarm.nodes[0].port(8080))?;
    label(&format!("publish-address={}", ipnet::IpNet::new(port.ip(), 16)?.trunc()))?;
    swarm.await_everywhere(8080, &WEB)?;
    await_refusal(&worker.host().namespace, localhost(8080))
}
