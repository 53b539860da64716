//! Beside Swarm's own mesh, which works only on a kernel with IPVS.

use anyhow::{Result, ensure};
use selvedge_lab::eventually;

use super::{
    WEB,
    bed::{Swarm, ask, await_port},
};
use crate::Ground;

const IN_INGRESS: &str = "nsenter --net=/run/docker/netns/ingress_sbox";
const LEASE: &str = "--lease 40s";

/// Swarm's mesh shows the tasks an address of its ingress network, and ours does not.
fn await_served_by_swarm(swarm: &Swarm, expected: bool) -> Result<()> {
    swarm.nodes.iter().try_for_each(|node| {
        eventually(|| {
            let (_, seen) = ask(&swarm.client.namespace, node.port(8080))?;
            ensure!(
                seen.starts_with("10.0.0.") == expected,
                "through {}, a task sees {seen}",
                node.host().name
            );
            Ok(())
        })
    })
}

pub fn take_over(ground: Ground) -> Result<()> {
    let mut swarm = Swarm::new(ground, 2, "nft")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    // Docker counts on inheriting this from the machine's first namespace, where it usually runs.
    for node in &swarm.nodes {
        eventually(|| node.run(&format!("{IN_INGRESS} sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'")))?;
    }
    swarm.nodes.iter().try_for_each(|node| await_port(&swarm.client, node.port(8080), &WEB))?;
    await_served_by_swarm(&swarm, true)?;

    let load = swarm.load(8080);
    swarm.nodes.iter_mut().try_for_each(|node| node.start_agent(LEASE))?;
    await_served_by_swarm(&swarm, false)?;
    swarm.nodes.iter_mut().try_for_each(|node| node.stop_agent("KILL"))?;
    await_served_by_swarm(&swarm, true)?;
    swarm.nodes.iter_mut().try_for_each(|node| node.start_agent(LEASE))?;
    await_served_by_swarm(&swarm, false)?;
    swarm.nodes[1].stop_agent("TERM")?;
    swarm.nodes[1].run("selvedge uninstall")?;
    await_served_by_swarm(&swarm, true)?;
    load.finish()?;

    // A stale second owner of the port, whose mark leads nowhere.
    let stale = "iptables -w -t mangle -A PREROUTING -p tcp --dport 8080 -j MARK --set-mark 9999";
    swarm.nodes[1].run(&format!("{IN_INGRESS} {stale}"))?;
    let port = swarm.nodes[1].port(8080);
    ensure!(ask(&swarm.client.namespace, port).is_err(), "the stale rule does not break Swarm's mesh");
    swarm.nodes[1].start_agent(LEASE)?;
    await_port(&swarm.client, port, &WEB)
}
