//! Docker's network and its addresses.

use std::{collections::HashSet, thread};

use anyhow::{Result, ensure};
use selvedge_beds::{
    Node,
    swarm::{await_port, request},
};
use selvedge_lab::eventually;
use selvedge_model::Protocol::Tcp;

use super::{CREATE_NETWORK, await_state, bare_hosts, get, hosts, serve};
use crate::{
    Test, TestEnv,
    bed::{Caller, fails_with, localhost},
    fast_path::{await_fast, flow::Stream},
};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        containers_share_the_default_network_and_publish_ports,
        a_container_gets_both_families,
        two_hundred_containers_share_no_address_and_leak_none
    ]
}

fn containers_share_the_default_network_and_publish_ports(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker", "docker"])?;
    let [one, two] = &hosts.nodes[..] else { unreachable!() };
    serve(one, "first", "-p 8000:80 -p 80")?;
    serve(two, "second", "")?;
    let [first, second] = ["first", "second"].map(|name| await_state(&hosts, name, "ready"));
    let first = first?;
    let second = second?;
    assert_eq!(
        request(&two.namespace_of("second")?, (first, 80).into())?,
        ("first".into(), second.to_string())
    );

    let stream = Stream::open(&two.namespace_of("second")?, first, &one.namespace_of("first")?)?;
    await_fast(&[one.host().clone(), two.host().clone()], || stream.round_trip())?;
    drop(stream);

    let client = &hosts.client;
    assert_eq!(
        request(&client.namespace, one.port(8000))?,
        ("first".into(), client.addresses[0].to_string())
    );
    assert_eq!(request(&one.host().namespace, localhost(8000))?.0, "first");
    assert_eq!(request(&client.namespace, one.port(61000))?.0, "first");
    assert!(client.is_refused(Tcp, two.port(8000)));
    fails_with(serve(one, "rival", "-p 8000:80"), "already mapped to workload \"first\"")?;
    serve(two, "third", "-p 8000:80")?;
    await_port(client, two.port(8000), &["third"])?;
    serve(two, "ranged", "-p 80 --expose 10000-10999/udp -P")?;
    assert_eq!(request(&client.namespace, two.port(61000))?.0, "ranged");

    // Docker's default bridge stays isolated, and a container can be on both networks.
    one.run("docker run -d --name both --hostname both -l selvedge.service=both -l selvedge.ports=8001:80 busybox serve")?;
    let bridged = one.run("docker inspect -f '{{.NetworkSettings.Networks.bridge.IPAddress}}' both")?;
    assert!(one.namespace_of("first")?.times_out(Tcp, (bridged.parse::<std::net::IpAddr>()?, 80)));
    one.run("docker network connect selvedge both")?;
    for node in &hosts.nodes {
        await_port(client, node.port(8001), &["both"])?;
    }

    one.run("docker rm -f first rival both && docker network rm selvedge")?;
    let on_loopback = "-o com.docker.network.bridge.host_binding_ipv4=127.0.0.1";
    fails_with(one.run(&format!("{CREATE_NETWORK} {on_loopback} again")), "would have no effect")?;
    one.run(&format!("{CREATE_NETWORK} again"))?;
    assert!(client.is_refused(Tcp, one.port(8000)));

    hosts.nodes[0].stop_agent("TERM")?;
    let left = hosts.nodes[0].run("selvedge uninstall >&2 && { iptables-save; ip link; ls /run/docker/plugins /usr/local/libexec/netavark; }")?;
    assert!(!left.to_lowercase().contains("selvedge"), "{left}");
    Ok(())
}

fn a_container_gets_both_families(env: TestEnv) -> Result<()> {
    let hosts = bare_hosts(env, &["--ip-family", "dual"], &["docker", "docker"])?;
    fails_with(hosts.nodes[0].run(&format!("{CREATE_NETWORK} selvedge")), "give --ipv6")?;
    for (node, name) in hosts.nodes.iter().zip(["first", "second"]) {
        node.run(&format!("{CREATE_NETWORK} --ipv6 selvedge"))?;
        node.run(&format!(
            "docker run -d --network selvedge --name {name} --hostname {name} busybox serve [::]:80"
        ))?;
        await_state(&hosts, name, "ready")?;
        eventually(|| node.request_from(name, "127.0.0.1"))?;
    }
    let addresses: Vec<std::net::IpAddr> =
        serde_json::from_value(get(&hosts, "workloads first")?["workloads"][0]["addresses"].take())?;
    assert_eq!(addresses.len(), 2);
    for address in addresses {
        assert_eq!(request(&hosts.nodes[1].namespace_of("second")?, (address, 80).into())?.0, "first");
    }

    // The gateway and the routes of a second interface outlive the first.
    for (node, name) in hosts.nodes.iter().zip(["first", "second"]) {
        node.run(&format!("{CREATE_NETWORK} --ipv6 other && docker network connect other {name}"))?;
    }
    hosts.nodes[0].run("docker network disconnect selvedge first")?;
    let addresses = hosts.nodes[0].run("docker inspect -f '{{with .NetworkSettings.Networks.other}}{{.IPAddress}} {{.GlobalIPv6Address}}{{end}}' first")?;
    let first = hosts.nodes[0].namespace_of("first")?;
    for address in addresses.split(' ') {
        assert_eq!(
            request(
                &hosts.nodes[1].namespace_of("second")?,
                (address.parse::<std::net::IpAddr>()?, 80).into()
            )?
            .0,
            "first"
        );
    }
    assert_eq!(first.shell("ip -4 route show default; ip -6 route show default")?.matches("eth1").count(), 2);
    Ok(())
}

fn two_hundred_containers_share_no_address_and_leak_none(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker", "docker", "podman-cni"])?;
    let on_each = |work: &(dyn Fn(&Node, usize) -> Result<String> + Sync)| -> Result<Vec<String>> {
        thread::scope(|scope| {
            let all: Vec<_> = hosts
                .nodes
                .iter()
                .zip([90, 90, 20])
                .map(|(node, count)| scope.spawn(move || work(node, count)))
                .collect();
            all.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    };
    let await_count = |count: usize| {
        eventually(|| {
            let all = get(&hosts, "workloads")?["workloads"].take();
            let all = all.as_array().unwrap();
            ensure!(all.len() == count, "there are {} workloads", all.len());
            Ok(all
                .iter()
                .map(|workload| workload["addresses"][0].as_str().unwrap().to_owned())
                .collect::<HashSet<_>>())
        })
    };

    // Each container prints its actual address, while short-lived containers start and stop.
    let printed = on_each(&|node, count| {
        let run = format!("{} run --network selvedge", node.program);
        node.run(&format!(
            "seq 6 | xargs -P 2 -I N {run} --rm busybox hostname >/dev/null &
            seq {count} | xargs -P 10 -I N {run} -d --name cN -v /opt:/opt busybox sh -c \
                'busybox ip -4 -o address show eth0 >/opt/cN; exec sleep 900' >/dev/null && wait $! &&
            for n in $(seq {count}); do timeout 60 sh -c \"until [ -s /opt/c$n ]; do sleep 0.1; done\"; done; cat /opt/c[0-9]*"
        ))
    })?;
    let lines = printed.iter().flat_map(|text| text.lines());
    let held: HashSet<_> = lines
        .map(|line| line.split_whitespace().nth(3).unwrap().split('/').next().unwrap().to_owned())
        .collect();
    assert_eq!(held.len(), 200);
    assert_eq!(await_count(200)?, held);

    on_each(&|node, count| {
        let at_once = if node.program == "podman" { "-t 0" } else { "" };
        node.run(&format!("seq {count} | xargs -P 10 -I N {} rm -f {at_once} cN", node.program))
    })?;
    await_count(0)?;
    for node in &hosts.nodes {
        assert_eq!(node.status()?["workloads"], 0);
        assert_eq!(node.run("ip -o link show type veth | wc -l")?, "1", "only the uplink is left");
    }
    Ok(())
}
