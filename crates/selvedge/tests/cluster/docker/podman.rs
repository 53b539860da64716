//! Podman 4 by CNI, and Podman 5 by netavark.

use anyhow::Result;
use selvedge_beds::swarm::{await_port, request};
use selvedge_lab::eventually;

use super::{await_state, get, hosts, serve};
use crate::{Test, TestEnv, bed::fails_with};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; podman_works_with_cni_and_with_netavark]
}

fn podman_works_with_cni_and_with_netavark(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["podman-cni", "podman-netavark"])?;
    fails_with(hosts.nodes[1].run("podman network create -d selvedge second"), "one flat network")?;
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
        node.run(&format!("podman rm -f -t 0 {name}"))?;
        assert_eq!(node.status()?["workloads"], 0);
    }
    eventually(|| fails_with(get(&hosts, "services web"), "there is no service"))
}
