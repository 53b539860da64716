//! Podman 4 by CNI, and Podman 5 by netavark.

use anyhow::Result;
use selvedge_beds::swarm::{await_port, request};
use selvedge_lab::eventually;
use selvedge_model::Protocol::Tcp;

use super::{await_state, example::first_block, get, hosts, isolation::server_on, serve};
use crate::{
    Test, TestEnv,
    bed::{Caller, fails_with},
};

const MANUAL: &str = include_str!("../../../../../docs/networks.md");

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; podman_works_with_cni_and_with_netavark]
}

fn podman_works_with_cni_and_with_netavark(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["podman-cni", "podman-netavark"])?;
    let client = &hosts.client;
    let names = ["cni", "netavark"];
    for (node, name) in hosts.nodes.iter().zip(names) {
        let labels = "-l selvedge.service=web -l selvedge.ports=8000:80";
        let check = "--health-cmd '[ -e /well ]' --health-interval disable";
        serve(node, name, &format!("{labels} {check} -p 9000:80 --network-alias {name}-alias"))?;
        await_state(&hosts, name, "down")?;
        node.run(&format!("podman exec {name} busybox touch /well && podman healthcheck run {name}"))?;
        await_state(&hosts, name, "ready")?;
        assert_eq!(request(&client.namespace, node.port(9000))?.0, name);
    }
    for (node, [own, other]) in hosts.nodes.iter().zip([names, ["netavark", "cni"]]) {
        await_port(client, node.port(8000), &names)?;
        for name in [other.into(), format!("{other}-alias")] {
            assert_eq!(node.request_from(own, &name)?, other);
        }
    }
    for (node, name) in hosts.nodes.iter().zip(names) {
        let before = server_on(node, name, "selvedge")?;
        node.run(&format!("podman network reload {name}"))?;
        assert_eq!(server_on(node, name, "selvedge")?, before);
        await_port(client, node.port(9000), &[name])?;
    }
    await_port(client, hosts.nodes[0].port(8000), &names)?;

    let [cni, netavark] = &hosts.nodes[..] else { unreachable!() };
    std::fs::write(cni.file("/etc/cni/net.d/back.conflist")?, first_block(MANUAL, "json")?)?;
    netavark
        .run("podman network create -d selvedge --internal back; podman network create -d selvedge front")?;
    let chosen = cni.status()?["subnets"][0].as_str().unwrap_or_default().replace("0/24", "77");
    cni.run(&format!("podman run -d --network back --ip {chosen} --name db --hostname db busybox serve"))?;
    netavark.run(
        "podman run -d --network back,front,selvedge -p 9001:80 --name app --hostname app busybox serve",
    )?;
    let db = server_on(cni, "db", "back")?;
    assert_eq!(db.ip().to_string(), chosen);
    assert_eq!(eventually(|| netavark.run("podman exec app lookup-musl db"))?, chosen);
    let on_back = server_on(netavark, "app", "back")?.ip().to_string();
    assert_eq!(eventually(|| cni.run("podman exec db lookup-musl app"))?, on_back);
    for (node, command) in [(netavark, "netavark lookup-musl db"), (cni, "db lookup-musl cni")] {
        fails_with(node.run(&format!("podman exec {command}.selvedge.internal.")), "no such name")?;
    }
    for leaving in ["selvedge", "front"] {
        await_port(client, netavark.port(9001), &["app"])?;
        netavark.run(&format!("podman network disconnect {leaving} app"))?;
        assert_eq!(request(&netavark.namespace_of("app")?, db)?.0, "db");
    }
    assert!(netavark.namespace_of("netavark")?.times_out(Tcp, db));
    assert!(request(&cni.namespace_of("db")?, netavark.port(9000)).is_err());
    cni.run("podman rm -f -t 0 db")?;
    netavark.run("podman rm -f -t 0 app")?;

    for (node, name) in hosts.nodes.iter().zip(names) {
        node.run(&format!("podman rm -f -t 0 {name}"))?;
        assert_eq!(node.status()?["workloads"], 0);
    }
    eventually(|| fails_with(get(&hosts, "services web"), "there is no service"))
}
