//! DNS names, as resolved by the C libraries of real containers.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use selvedge_beds::{Node, shell, standalone::await_agent};
use selvedge_lab::eventually;

use super::{CREATE_NETWORK, NAME_SERVER, apply, await_state, hosts, serve};
use crate::{Test, TestEnv, bed::fails_with};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; glibc_and_musl_resolve_cluster_names, two_projects_each_have_a_db, names_follow_the_containers_networks, labels_cannot_shadow_an_external_name]
}

fn look_up(node: &Node, container: &str, library: &str, name: &str) -> Result<String> {
    node.run(&format!("{} exec {container} lookup-{library} {name}", node.program))
}

fn glibc_and_musl_resolve_cluster_names(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker", "podman-cni"])?;
    let many = Vec::from_iter((1..=150).map(|number| format!("198.51.100.{number}"))).join(", ");
    apply(
        &hosts,
        &format!(
            "web: {{addresses: [10.48.0.80], ports: [80]}}\n  many: {{ports: [80], backends: [{many}]}}"
        ),
    )?;
    serve(&hosts.nodes[0], "first", "-l selvedge.service=web")?;
    serve(&hosts.nodes[1], "second", "")?;
    let [first, second] = ["first", "second"].map(|name| await_state(&hosts, name, "ready"));
    let first = first?.to_string();
    let second = second?.to_string();

    for (node, container) in hosts.nodes.iter().zip(["first", "second"]) {
        // dnsmasq stands in for systemd-resolved's stub listener.
        node.run(
            "dnsmasq -C /dev/null -R -z -a 127.0.0.53 --local=/#/ --host-record=outside.example,203.0.113.9",
        )?;
        // A container's own short name is in its /etc/hosts, so the other container's is looked up.
        let other = if container == "first" { ("second", &*second) } else { ("first", &*first) };
        for library in ["glibc", "musl"] {
            let expected = [
                ("web", "10.48.0.80"),
                ("WEB.selvedge.internal.", "10.48.0.80"),
                ("tasks.web", &first),
                ("first.selvedge.internal", &first),
                ("second.selvedge.internal", &second),
                other,
                ("outside.example", "203.0.113.9"),
            ];
            for (name, address) in expected {
                assert_eq!(
                    look_up(node, container, library, name)?,
                    address,
                    "{name} by {library} in {container}"
                );
            }
            fails_with(look_up(node, container, library, "nobody.selvedge.internal."), "no such name")?;
        }
        assert_eq!(look_up(node, container, "glibc", "tasks.many")?.lines().count(), 150);
        // musl may not retry over TCP, so it may see only the truncated response.
        assert!(look_up(node, container, "musl", "tasks.many")?.lines().count() >= 20);
    }
    Ok(())
}

fn two_projects_each_have_a_db(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker", "docker"])?;
    let up = |node: &Node, project: &str, service: &str, more: &str| {
        let file = format!(
            "services:
  {service}: {{image: busybox, command: serve, {more}}}
networks: {{default: {{name: selvedge, external: true}}}}"
        );
        fs::write(node.file("/opt/compose.yaml")?, file)?;
        node.run(&format!("docker compose -f /opt/compose.yaml -p {project} up -d"))?;
        await_state(&hosts, &format!("{project}-{service}-1"), "ready").map(|address| address.to_string())
    };
    let [one, two] = &hosts.nodes[..] else { unreachable!() };
    // Each project's web runs on the host of the other project's db.
    let (shop, blog) = (up(two, "shop", "db", "")?, up(one, "blog", "db", "")?);
    let settings = "dns: 10.48.0.1, dns_search: selvedge.internal, dns_opt: [ndots:1]";
    for (node, project, own, more) in [(one, "shop", &shop, settings), (two, "blog", &blog, "")] {
        up(node, project, "web", more)?;
        for library in ["glibc", "musl"] {
            let container = format!("{project}-web-1");
            assert_eq!(look_up(node, &container, library, "db")?, *own);
            assert_eq!(look_up(node, &container, library, "db.shop")?, shop);
        }
    }
    assert_eq!(one.status()?["problems"], serde_json::json!([]));

    // Even a container's very first query is resolved within its project.
    let labels = "-l com.docker.compose.project=blog -l com.docker.compose.service=job";
    assert_eq!(
        two.run(&format!("docker run --rm --network selvedge {labels} busybox lookup-musl db"))?,
        blog
    );

    // With the agent killed, Docker still answers for the other network, but not with shop's db.
    two.run("docker network create side && docker network connect side blog-web-1")?;
    let on_side = |node: &Node, name: &str| {
        let labels = format!("-l com.docker.compose.project=blog -l com.docker.compose.service={name}");
        node.run(&format!(
            "docker run -d --name side-{name} --network side --network-alias {name} {labels} busybox serve"
        ))?;
        node.run(&format!("docker inspect -f '{{{{.NetworkSettings.Networks.side.IPAddress}}}}' side-{name}"))
    };
    let cache = on_side(two, "cache-with-a-long-name")?;
    let web = two.namespace_of("blog-web-1")?;
    // The rule ends with the name's last letters.
    eventually(|| shell(&web, "nft list chain inet selvedge_dns to_docker | grep 2d6e616d6500"))?;
    hosts.nodes[1].stop_agent("KILL")?;
    for library in ["musl", "glibc"] {
        let started = Instant::now();
        assert_eq!(look_up(&hosts.nodes[1], "blog-web-1", library, "db")?, blog);
        assert!(started.elapsed() < Duration::from_secs(5), "{library} took {:?}", started.elapsed());
    }
    for (name, address) in [("cache-with-a-long-name", &cache), ("db", &blog)] {
        assert_eq!(shell(&web, &format!("dig @127.0.0.11 -b 127.0.0.1#5300 +short {name}"))?.trim(), address);
    }
    hosts.nodes[1].start_agent("")?;
    await_agent(&hosts.nodes[1])?;

    hosts.nodes[0].run("docker kill blog-db-1")?;
    eventually(|| fails_with(look_up(&hosts.nodes[1], "blog-web-1", "glibc", "db"), "no such name"))?;
    let two = &hosts.nodes[1];
    fails_with(look_up(two, "blog-web-1", "musl", "db"), "no such name")?;

    // Nor does another project's db on the other network answer for it.
    let labels = "-l com.docker.compose.project=wiki -l com.docker.compose.service=db";
    two.run(&format!(
        "docker run -d --name wiki-db --network side --network-alias db {labels} busybox serve"
    ))?;
    two.run("docker kill shop-db-1")?;
    fails_with(look_up(two, "blog-web-1", "musl", "db"), "no such name")?;
    two.run("docker rm -f wiki-db && docker start shop-db-1")?;

    // Docker prefers the first network by name, so shop's db hides this one from it.
    let local = on_side(two, "db")?;
    assert_eq!(eventually(|| look_up(two, "blog-web-1", "musl", "db"))?, local);
    Ok(())
}

fn names_follow_the_containers_networks(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker"])?;
    let node = &hosts.nodes[0];
    let own_server = node.port(53).ip();
    for (address, record) in [("127.0.0.53".into(), "203.0.113.9"), (own_server.to_string(), "203.0.113.7")] {
        node.run(&format!(
            "dnsmasq -C /dev/null -x '' -R -z -a {address} --local=/#/ --host-record=outside.example,{record} --host-record=inside.example,10.32.0.200"
        ))?;
    }
    node.run(&format!(
        "{CREATE_NETWORK} front && {CREATE_NETWORK} --internal back && docker network create side"
    ))?;
    let run =
        |name: &str, flags: &str| node.run(&format!("docker run -d --name {name} {flags} busybox serve"));
    let id = run("db", "--network back --hostname primary")?;
    run("app", "--network front --dns 10.48.0.1")?;
    node.run("docker network connect --alias api --link db:store back app")?;
    run("proxy", &format!("--network front --dns {own_server}"))?;
    run("legacy", "--network side")?;
    let address = |name: &str, network: &str| {
        node.run(&format!("docker inspect -f '{{{{.NetworkSettings.Networks.{network}.IPAddress}}}}' {name}"))
    };
    let (db, legacy) = (address("db", "back")?, address("legacy", "side")?);
    let resolves = |node: &Node, container: &str, name: &str, address: &str| {
        eventually(|| {
            let found = look_up(node, container, "glibc", name)?;
            ensure!(found == address, "{container} resolves {name} to {found}, not {address}");
            Ok(())
        })
    };
    node.run("docker network connect side app")?;
    for (container, name, address) in [
        ("proxy", "app", &*address("app", "front")?),
        ("db", "app", &address("app", "back")?),
        ("db", "api", &address("app", "back")?),
        ("app", "db", &db),
        ("app", "store", &db),
        ("app", "primary", &db),
        ("app", &id[..12], &db),
        ("app", "legacy", &legacy),
        ("app", "legacy.side", &legacy),
        ("app", "outside.example", "203.0.113.9"),
        ("proxy", "outside.example", "203.0.113.7"),
        ("proxy", "inside.example", "10.32.0.200"),
    ] {
        resolves(node, container, name, address)?;
    }
    for (container, name) in [
        ("proxy", "db"),
        ("proxy", "api"),
        ("proxy", "tasks.db.selvedge.internal"),
        ("db", "outside.example"),
    ] {
        fails_with(look_up(node, container, "musl", name), "no such name")?;
    }
    let app = node.namespace_of("app")?;
    for (name, address) in [("db.selvedge.internal", &db), ("legacy", &legacy)] {
        assert_eq!(shell(&app, &format!("dig @127.0.0.11 +tcp +short {name}"))?.trim(), address);
    }

    // The table comes with a container's first Selvedge network, and goes with its last.
    let has_table = |node: &Node, container| -> Result<bool> {
        Ok(shell(&node.namespace_of(container)?, "nft list tables")?.contains("selvedge_dns"))
    };
    node.run("docker network connect back legacy")?;
    resolves(node, "legacy", "db.selvedge.internal", &db)?;
    node.run("docker network disconnect back legacy")?;
    eventually(|| {
        ensure!(!has_table(node, "legacy")?, "it still has the table");
        Ok(())
    })?;
    resolves(node, "legacy", "app", &address("app", "side")?)?;
    // The rule has "legacy" in hexadecimal.
    let inside = node.namespace_of("app")?;
    eventually(|| shell(&inside, "nft list chain inet selvedge_dns to_docker | grep 6c656761637900"))?;

    let node = &mut hosts.nodes[0];
    node.stop_agent("KILL")?;
    assert_eq!(look_up(node, "app", "musl", "legacy")?, legacy);
    let started = Instant::now();
    assert!(look_up(node, "proxy", "glibc", "app").is_err());
    assert!(started.elapsed() < Duration::from_secs(5), "it took {:?}", started.elapsed());
    // A container that an earlier release started has no table.
    shell(&app, "nft delete table inet selvedge_dns")?;
    node.start_agent("")?;
    resolves(node, "app", "db.selvedge.internal", &db)?;

    node.stop_agent("TERM")?;
    node.run("selvedge uninstall")?;
    assert!(!has_table(node, "proxy")? && !has_table(node, "app")?);
    Ok(())
}

fn labels_cannot_shadow_an_external_name(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker"])?;
    let node = &hosts.nodes[0];
    let records = "--host-record=example.com,registry.example.org,203.0.113.9";
    node.run(&format!("dnsmasq -C /dev/null -R -z -a 127.0.0.53 --local=/#/ {records}"))?;
    serve(
        node,
        "compose",
        "-l com.docker.compose.project=com -l selvedge.service=example -l selvedge.ports=80",
    )?;
    serve(node, "plain", "-l selvedge.service=registry.example.org -l selvedge.ports=80")?;
    serve(node, "asker", NAME_SERVER)?;
    for name in ["example.com", "registry.example.org"] {
        node.await_status(&format!("withholds the name \"{name}\""))?;
        eventually(|| node.run(&format!("selvedge get services {name}")))?;
    }
    apply(&hosts, "{}")?;
    for name in ["example.com", "registry.example.org"] {
        assert_eq!(look_up(node, "asker", "glibc", name)?, "203.0.113.9");
        fails_with(look_up(node, "asker", "glibc", &format!("{name}.selvedge.internal.")), "no such name")?;
    }
    Ok(())
}
