//! DNS names, as resolved by the C libraries of real containers.

use std::fs;

use anyhow::Result;
use selvedge_beds::Node;
use selvedge_lab::eventually;

use super::{NAME_SERVER, apply, await_state, hosts, serve};
use crate::{Test, TestEnv, bed::fails_with};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; glibc_and_musl_resolve_cluster_names, two_projects_each_have_a_db, labels_cannot_shadow_an_external_name]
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
    serve(&hosts.nodes[0], "first", &format!("{NAME_SERVER} -l selvedge.service=web"))?;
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
    let hosts = hosts(env, &["docker", "docker"])?;
    let up = |node: &Node, project: &str, service: &str, more: &str| {
        let file = format!(
            "services:
  {service}: {{image: busybox, command: serve, dns: 10.48.0.1, {more}}}
networks: {{default: {{name: selvedge, external: true}}}}"
        );
        fs::write(node.file("/opt/compose.yaml")?, file)?;
        node.run(&format!("docker compose -f /opt/compose.yaml -p {project} up -d"))?;
        await_state(&hosts, &format!("{project}-{service}-1"), "ready").map(|address| address.to_string())
    };
    let ([one, two], search) = (&hosts.nodes[..], "dns_search: selvedge.internal, dns_opt: [ndots:1]") else {
        unreachable!()
    };
    // Each project's web runs on the host of the other project's db.
    let (shop, blog) = (up(two, "shop", "db", search)?, up(one, "blog", "db", search)?);
    for (node, project, own) in [(one, "shop", &shop), (two, "blog", &blog)] {
        up(node, project, "web", search)?;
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
        two.run(&format!(
            "docker run --rm --network selvedge {NAME_SERVER} {labels} busybox lookup-musl db"
        ))?,
        blog
    );

    up(one, "shop", "careless", "")?;
    one.await_status("project \"shop\" may get project \"blog\"'s \"db\" from Docker's resolver")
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
