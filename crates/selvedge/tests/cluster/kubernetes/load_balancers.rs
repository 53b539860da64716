//! Addresses from MetalLB and kube-vip. The tests do to the nodes and the Services what those two do.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use selvedge_lab::{Responder, eventually};
use selvedge_model::Protocol::Tcp;
use serde_json::json;

use super::bed::{
    Cluster, SINGLE, await_report,
    objects::{service, slices},
};
use crate::{
    Test, TestEnv,
    bed::{Caller, status},
};

pub fn tests() -> Vec<Test> {
    super::list![an_address_is_served_by_whichever_node_attracts_it]
}

fn an_address_is_served_by_whichever_node_attracts_it(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let (pod, caller, client) = (cluster.pod(1, "web")?, cluster.pod(0, "caller")?, &cluster.client);
    // MetalLB answers ARP for an address that no link has. kube-vip adds the address to the link.
    for (number, is_assigned) in [(1, false), (2, true)] {
        let (name, address) = (format!("web{number}"), IpAddr::from([198, 18, 0, 240 + number]));
        for (policy, announcing) in [("Cluster", &[0, 1][..]), ("Local", &[1])] {
            // A random one might be the next service's node port.
            let health_port = (policy == "Local").then_some(32_000 + u16::from(number));
            let balanced = json!({
                "spec": { "type": "LoadBalancer", "externalTrafficPolicy": policy, "healthCheckNodePort": health_port },
                "status": { "loadBalancer": { "ingress": [{ "ip": address }] } },
            });
            cluster.apply(
                [service(&name, number.into(), SINGLE, balanced)].into_iter().chain(slices(&name, &[&pod])),
            )?;
            for node in announcing.iter().map(|&index| &cluster.nodes[index]) {
                if is_assigned {
                    node.shell(&format!("ip address add {address}/32 dev eth0"))?;
                }
                // This has the effect of the announcer's gratuitous ARP.
                let mac = node.shell("ip -brief link show eth0 | awk '{ print $3 }'")?;
                client.shell(&format!("ip neighbour replace {address} dev eth0 lladdr {}", mac.trim()))?;
                let seen = eventually(|| client.tcp((address, 80)))?.client;
                ensure!(
                    (seen == client.addresses[0]) == (policy == "Local"),
                    "{address} with {policy} sees {seen}"
                );
                caller.tcp((address, 80)).and(node.tcp((address, 80)))?;
                await_report(node, " healthy")?;
                assert_eq!(status(node)?["address"], json!(node.addresses[0]));
                if is_assigned {
                    node.shell(&format!("ip address del {address}/32 dev eth0"))?;
                }
            }
        }
    }

    // kube-vip's address for the control plane can be a Service's too. Its other ports stay with the host.
    let node = &cluster.nodes[1];
    node.shell("ip address add 198.18.0.242/32 dev eth0")?;
    let _api_server = Responder::start(&node.namespace, "host", &[(Tcp, 6443)])?;
    for (port, name) in [(6443, "host"), (80, "web")] {
        assert_eq!(client.tcp(([198, 18, 0, 242], port))?.name, name);
    }
    Ok(())
}
