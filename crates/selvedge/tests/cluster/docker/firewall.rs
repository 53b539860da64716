//! The operator's rules for Docker's bridges, and Docker's nftables backend.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result, ensure};
use selvedge_beds::{
    Node,
    standalone::await_agent,
    swarm::{await_port, request},
};
use selvedge_lab::{Responder, eventually};
use selvedge_model::Protocol::Tcp;

use super::{apply, await_state, hosts, serve};
use crate::{
    Test, TestEnv,
    bed::{Caller, PORTS, at},
};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        status_names_the_rules_that_a_moved_container_escapes,
        the_cluster_works_beside_the_rules_of_dockers_nftables_backend
    ]
}

/// The rules of `DOCKER-USER`, and the numbers of those that must be named. docker0 has 172.17.0.0/16, and its one container
/// has 172.17.0.2. A network that was removed had 172.30.0.0/16.
const CASES: &[(&[&str], &[usize])] = &[
    (&["-i docker0 -d 192.0.2.1 -j ACCEPT", "-i docker0 -d 192.0.2.0/24 -j DROP"], &[1, 2]),
    (&["-i eth0 -o br-+ -p tcp --dport 22 -j DROP", "-i br-0123456789ab -d 192.0.2.1 -j DROP"], &[1, 2]),
    (&["-s 172.17.0.0/16 -d 192.0.2.1 -j DROP", "-d 172.16.0.0/12 -p udp -j DROP"], &[1, 2]),
    (&["-s 172.30.0.0/16 -d 192.0.2.1 -j DROP", "-s 172.29.0.0/16 -d 192.0.2.1 -j DROP"], &[1]),
    (&["-d 172.17.0.2 -j DROP", "-d 172.17.0.3 -j DROP"], &[2]),
    (&["! -i docker0 -d 192.0.2.1 -j DROP", "-i docker0 -o docker0 -j DROP"], &[1, 2]),
    (
        &["-i docker0 -j DOCKER-MINE", "-i docker0 -j LOG", "-i br-lan -j DROP", "-i eth0 -p udp -j DROP"],
        &[1],
    ),
    (&["-i docker0 -d 192.0.2.1 -j RETURN", "-i docker0 -j DROP", "-i slv-+ -j DROP"], &[1]),
    (&["-i docker0 -j DOCKER-MINE", "-s 10.32.0.0/12 -j DOCKER-MINE", "-o docker0 -j ACCEPT"], &[]),
    (&["-i docker0 -d 192.0.2.1 -j DROP", "-d 192.0.2.0/24 -j DROP", "! -s 10.0.0.0/8 -p udp -j DROP"], &[]),
    (
        &[
            "-s 10.0.0.0/8 -j RETURN",
            "-s 172.16.0.0/12 -j RETURN",
            "-d 10.0.0.0/8 -j DROP",
            "-d 172.16.0.0/12 -j DROP",
        ],
        &[],
    ),
];

fn warnings(node: &Node) -> Result<Vec<String>> {
    let problems = node.status()?["problems"].take();
    let messages =
        problems.as_array().into_iter().flatten().filter_map(|problem| problem["message"].as_str());
    Ok(messages.map(String::from).collect())
}

fn await_warnings(node: &Node, count: usize) -> Result<Vec<String>> {
    eventually(|| {
        let found = warnings(node)?;
        ensure!(found.len() == count, "{} warns of {found:#?}", node.host().name);
        Ok(found)
    })
}

fn status_names_the_rules_that_a_moved_container_escapes(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker", "docker"])?;
    let _outside = Responder::start(&hosts.client.namespace, "outside", &PORTS)?;
    let outside = at(&hosts.client.addresses, 80);
    let rule = "-i docker0 -p tcp -m multiport --dports 80,443 -j REJECT";
    for node in &hosts.nodes {
        node.run("docker network create --subnet 172.30.0.0/16 removed")?;
        node.run(&format!("iptables -w -I DOCKER-USER {rule}; docker run -d --name stays busybox serve"))?;
    }
    for (node, name) in hosts.nodes.iter().zip(["first", "second"]) {
        assert!(node.namespace_of("stays")?.is_refused(Tcp, outside));
        await_warnings(node, 0)?;
        serve(node, name, "")?;
        let moved = node.namespace_of(name)?;
        moved.tcp(outside)?;

        let warning = await_warnings(node, 1)?.remove(0);
        let [_, quoted, _, copy, _, exception, _] = Vec::from_iter(warning.split('`'))[..] else {
            anyhow::bail!("{warning}")
        };
        assert_eq!(quoted, rule);
        node.run(&format!("iptables -w -I DOCKER-USER {copy} && iptables -w -I DOCKER-USER {exception}"))?;
        await_warnings(node, 0)?;
        assert!(moved.is_refused(Tcp, outside));
        node.run("docker network rm removed")?;
    }
    let second = await_state(&hosts, "second", "ready")?;
    eventually(|| Ok(request(&hosts.nodes[0].namespace_of("first")?, (second, 80).into())?))?;

    for (index, (rules, named)) in CASES.iter().enumerate() {
        // This rule is always named, which shows that the agent has read the others. The padding changes the size of the
        // table, by which the agent notices a change in iptables-legacy.
        let marker = format!("-i docker0 -p sctp -m sctp --dport {} -j DROP", 1000 + index);
        let lines = [marker.as_str()]
            .into_iter()
            .chain(rules.iter().copied())
            .map(|rule| format!("-A DOCKER-USER {rule}\n"));
        let padding = "-A DOCKER-MINE -d 192.0.2.9 -j DROP\n".repeat(10 * index + 1);
        let table =
            format!("*filter\n:DOCKER-USER -\n:DOCKER-MINE -\n{}{padding}COMMIT\n", String::from_iter(lines));
        for node in &hosts.nodes {
            fs::write(node.file("/run/rules")?, &table)?;
            node.run("iptables-restore -w --noflush /run/rules")?;
        }
        for node in &hosts.nodes {
            eventually(|| {
                let found = warnings(node)?;
                let is_read =
                    found.iter().any(|warning| warning.contains(&format!("--dport {}", 1000 + index)));
                let number =
                    |warning: &String| warning.strip_prefix("rule ")?.split(' ').next()?.parse().ok();
                let numbers = found.iter().filter_map(number).skip(1).map(|number: usize| number - 1);
                ensure!(is_read && numbers.eq(named.iter().copied()), "{rules:?} give {found:#?}");
                Ok(())
            })?;
        }
    }

    for (node, name) in hosts.nodes.iter().zip(["first", "second"]) {
        node.run(&format!("docker rm -f {name}"))?;
        await_warnings(node, 0)?;
    }
    Ok(())
}

/// Rules of the kind that Docker 29 writes, for a docker0 with one container whose port 80 is published on 8080.
const NFTABLES_BACKEND: &str = r#"
table ip docker-bridges {
    chain filter-forward-in__docker0 {
        ct state established,related counter accept
        iifname "docker0" counter accept
        ip daddr 172.17.0.2 tcp dport 80 counter accept
        counter drop
    }
    chain filter-forward-out__docker0 { ct state established,related counter accept; counter accept; }
    chain masquerading { oifname != "docker0" ip saddr 172.17.0.0/16 counter masquerade; }
    chain ports { iifname != "docker0" tcp dport 8080 counter dnat to 172.17.0.2:80; }
    map in { type ifname : verdict; elements = { "docker0" : jump filter-forward-in__docker0 }; }
    map out { type ifname : verdict; elements = { "docker0" : jump filter-forward-out__docker0 }; }
    map nat-out { type ifname : verdict; elements = { "docker0" : jump masquerading }; }
    chain filter-FORWARD { type filter hook forward priority 0; oifname vmap @in; iifname vmap @out; }
    chain nat-OUTPUT { type nat hook output priority -100; ip daddr != 127.0.0.0/8 fib daddr type local jump ports; }
    chain nat-PREROUTING { type nat hook prerouting priority -100; fib daddr type local jump ports; }
    chain nat-POSTROUTING { type nat hook postrouting priority 100; iifname vmap @nat-out; }
    chain raw-PREROUTING { type filter hook prerouting priority -300; ip daddr 172.17.0.2 iifname != "docker0" drop; }
}
"#;

/// Docker 29 is not packaged for the test machines. An older dockerd is therefore told to leave the firewall and forwarding
/// alone, and the rules are loaded for it.
fn the_cluster_works_beside_the_rules_of_dockers_nftables_backend(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker", "docker"])?;
    // On the first host the agent enables forwarding, and on the second the operator has.
    for (node, forwarding) in hosts.nodes.iter_mut().zip([0, 1]) {
        node.stop_agent("TERM")?;
        node.stop_docker("TERM")?;
        fs::write(node.file("/run/rules")?, NFTABLES_BACKEND)?;
        node.run(&format!(
            "iptables -P FORWARD ACCEPT && for table in filter nat raw; do iptables -t $table -F; iptables -t $table -X; done &&
            nft flush ruleset && nft -f /run/rules && rm -f /run/selvedge/sysctls.json &&
            echo {forwarding} >/proc/sys/net/ipv4/ip_forward && mkdir -p /etc/docker &&
            echo '{{\"iptables\": false, \"ip6tables\": false, \"ip-forward\": false}}' >/etc/docker/daemon.json"
        ))?;
        node.start_agent("")?;
        await_agent(node)?;
        node.start_docker()?;
    }
    let client = &hosts.client;
    let _outside = Responder::start(&client.namespace, "outside", &PORTS)?;
    let outside = at(&client.addresses, 80);
    for (node, name) in hosts.nodes.iter().zip(["first", "second"]) {
        node.run("docker run -d --name bridged --hostname bridged busybox serve")?;
        node.run("docker run -d --name hidden busybox serve")?;
        serve(node, name, &format!("-p 8001:80 -l selvedge.service={name} -l selvedge.ports=80"))?;
    }
    apply(&hosts, r#"second: {ports: ["8000:80"]}"#)?;
    let second = await_state(&hosts, "second", "ready")?;
    let hidden: IpAddr = "172.17.0.3".parse()?;
    let check = |node: &Node, name: &str| {
        let (workload, bridged) = (node.namespace_of(name)?, node.namespace_of("bridged")?);
        await_port(client, node.port(8000), &["second"])?;
        await_port(client, node.port(8001), &[name])?;
        request(&workload, (second, 80).into())?;
        workload.tcp(outside)?;
        assert!(workload.times_out(Tcp, (hidden, 80)) && client.times_out(Tcp, (hidden, 80)));
        anyhow::Ok((workload, bridged))
    };
    for (node, name) in hosts.nodes.iter().zip(["first", "second"]) {
        client.shell(&format!("ip route replace {hidden} via {}", node.host().addresses[0]))?;
        let (workload, bridged) = check(node, name)?;
        await_port(client, node.port(8080), &["bridged"])?;
        assert_eq!(request(&workload, node.port(8080))?.0, "bridged");
        assert_eq!(request(&bridged, node.port(8000))?.0, "second");
        request(&bridged, (hidden, 80).into())?;
        bridged.tcp(outside)?;
        assert_eq!(warnings(node)?, [""; 0]);
        assert!(!node.run("iptables-save")?.contains("SELVEDGE"));
    }

    // The operator's own table takes the place of DOCKER-USER.
    let node = &hosts.nodes[1];
    node.run("nft 'table inet mine { chain f { type filter hook forward priority 0; iifname docker0 udp dport 53 drop; }; }'")?;
    node.await_status(
        "in chain f of table inet mine, `-i docker0 -p udp --dport 53 -j DROP`, was written for",
    )?;
    node.run(
        "nft delete table inet mine; iptables -N DOCKER-USER; iptables -A DOCKER-USER -d 192.0.2.1 -j DROP",
    )?;
    let warning = eventually(|| {
        warnings(node)?.into_iter().find(|text| text.contains("covers no container")).context("none")
    })?;

    // A switch from the iptables backend leaves that jump and the DROP policy. The bridge stays as closed as they make it.
    node.run(warning.rsplit("run: ").next().unwrap_or_default())?;
    node.run("iptables -P FORWARD DROP")?;
    eventually(|| node.run("iptables -C FORWARD -j SELVEDGE-FORWARD"))?;
    check(node, "second")?;
    assert!(client.times_out(Tcp, node.port(8080)));
    await_warnings(node, 0).map(drop)
}
