//! Docker's containers on several networks.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use selvedge_beds::{
    Node,
    standalone::await_agent,
    swarm::{await_port, request},
};
use selvedge_model::Protocol::Tcp;

use super::{CREATE_NETWORK, bare_hosts, get};
use crate::{
    Test, TestEnv,
    bed::{Caller, fails_with},
};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; a_container_is_on_exactly_the_networks_that_docker_connects]
}

/// A container's web server on one of its networks.
pub fn server_on(node: &Node, container: &str, network: &str) -> Result<SocketAddr> {
    let template = format!("{{{{.NetworkSettings.Networks.{network}.IPAddress}}}}");
    let address: IpAddr =
        node.run(&format!("{} inspect -f '{template}' {container}", node.program))?.parse()?;
    Ok((address, 80).into())
}

/// Starts a container that has all of `networks` from the start.
pub fn start(node: &Node, name: &str, networks: &[&str], rest: &str) -> Result<String> {
    node.run(&format!("docker create --name {name} --hostname {name} --network {} {rest}", networks[0]))?;
    for network in &networks[1..] {
        node.run(&format!("docker network connect {network} {name}"))?;
    }
    node.run(&format!("docker start {name}"))
}

fn a_container_is_on_exactly_the_networks_that_docker_connects(env: TestEnv) -> Result<()> {
    let mut hosts = bare_hosts(env, &[], &["docker", "docker"])?;
    for node in &hosts.nodes {
        node.run(&format!(
            "{CREATE_NETWORK} --subnet 10.32.0.0/12 front; {CREATE_NETWORK} --internal back; {CREATE_NETWORK} another"
        ))?;
    }
    let [one, two] = &hosts.nodes[..] else { unreachable!() };
    for (flags, error) in [
        ("--subnet 172.28.0.0/16", "give the cluster's range, 10.32.0.0/12"),
        ("--subnet 10.32.0.0/12 --gateway 10.32.0.9", "leave --gateway"),
        ("--subnet 10.32.0.0/12 --ip-range 10.32.0.0/25", "leave --ip-range out"),
    ] {
        fails_with(one.run(&format!("{CREATE_NETWORK} {flags} odd")), error)?;
    }
    fails_with(
        start(one, "astray", &["front"], "--ip 10.32.9.9 busybox serve"),
        "not among this node's addresses",
    )?;

    let chosen = two.status()?["subnets"][0].as_str().unwrap_or_default().replace("0/24", "77");
    start(two, "proxy", &["front"], &format!("--ip {chosen} busybox serve"))?;
    start(two, "db", &["back"], "-p 9001:80 busybox serve")?;
    let web = "-p 9000:80 -l selvedge.service=app -l selvedge.ports=8000:80";
    start(one, "app", &["front", "back", "another"], &format!("{web} busybox serve"))?;
    let (proxy, db) = (server_on(two, "proxy", "front")?, server_on(two, "db", "back")?);
    assert_eq!(proxy.ip().to_string(), chosen);
    for port in [one.port(8000), two.port(8000), one.port(9000)] {
        await_port(&hosts.client, port, &["app"])?;
    }
    let workloads = get(&hosts, "workloads app")?.to_string();
    assert_eq!(workloads.matches(r#""services":["app"]"#).count(), 1, "{workloads}");
    let [in_app, in_proxy, in_db] =
        [one.namespace_of("app")?, two.namespace_of("proxy")?, two.namespace_of("db")?];
    assert_eq!(request(&in_app, proxy)?.0, "proxy");
    assert_eq!(request(&in_app, db)?.0, "db");
    assert_eq!(request(&in_proxy, server_on(one, "app", "front")?)?.0, "app");
    assert_eq!(request(&in_db, server_on(one, "app", "back")?)?.0, "app");
    assert_eq!(request(&in_proxy, one.port(9000))?.0, "app");
    assert!(
        in_proxy.times_out(Tcp, db) && in_db.times_out(Tcp, proxy) && in_db.times_out(Tcp, one.port(9000))
    );
    assert!(hosts.client.is_refused(Tcp, two.port(9001)));

    // A container's first act finds its networks and its labels in place. Another driver's network keeps the default route.
    let first_request = |name: &str, networks: &[&str], flags: &str, seconds: u8| {
        let script = format!(
            "busybox timeout {seconds} wget -qO- {db}/cgi-bin/who; busybox grep ^Tcp: /proc/net/snmp | busybox cut -d\" \" -f13; busybox ip route"
        );
        start(one, name, networks, &format!("{flags} busybox sh -c '{script}'"))?;
        one.run(&format!("docker wait {name} >/dev/null; docker logs {name}"))
    };
    for (name, networks) in [("alone", &["back"][..]), ("mixed", &["back", "bridge", "front"])] {
        let printed = first_request(name, networks, "", 10)?;
        assert!(printed.starts_with("db ") && printed.contains("RetransSegs\n0\n"), "{printed}");
    }
    let printed = first_request("bridged", &["back", "bridge"], "", 10)?;
    assert!(printed.starts_with("db ") && printed.contains("default via 172."), "{printed}");
    assert!(!first_request("denied", &["back"], "-l selvedge.allow-to=none", 1)?.starts_with("db "));

    let two = &mut hosts.nodes[1];
    two.stop_agent("KILL")?;
    two.start_agent("")?;
    await_agent(two)?;
    let [one, two] = &hosts.nodes[..] else { unreachable!() };
    two.run("docker network connect back proxy")?;
    assert_eq!(request(&in_proxy, db)?.0, "db");
    assert_eq!(request(&in_db, server_on(two, "proxy", "back")?)?.0, "proxy");
    two.run("docker network disconnect back proxy")?;
    assert!(in_proxy.times_out(Tcp, db));
    assert_eq!(request(&in_proxy, one.port(9000))?.0, "app");

    for network in ["another", "front"] {
        await_port(&hosts.client, one.port(9000), &["app"])?;
        one.run(&format!("docker network disconnect {network} app"))?;
        assert_eq!(request(&in_app, db)?.0, "db");
    }
    assert!(in_app.times_out(Tcp, proxy));
    await_port(&hosts.client, two.port(8000), &["app"])?;
    one.run("docker network connect front app")?;
    await_port(&hosts.client, one.port(9000), &["app"])?;
    one.run("selvedge drain app --wait --allow-last")?;

    two.run(&format!(
        "docker network rm another; {CREATE_NETWORK} --internal another; docker network connect another db"
    ))?;
    one.run("docker network connect another app")?;
    one.await_status("is internal on some nodes only")
}
