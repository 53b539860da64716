//! `selvedge agent --swarm`, on real dockerds.

mod diagnosis;
mod labels;
mod managers;
mod ports;
mod restarts;
mod restrictions;
mod routing_mesh;
mod safe_takeover;
mod stack;
mod tasks;
mod upgrade;

use anyhow::Result;
use selvedge_beds::swarm::{Swarm, request};
use selvedge_lab::Lab;
use selvedge_model::Family::V4;

use crate::{PROGRAM, Test, TestEnv, load::Load};

const NEEDS: &[&str] =
    &["root", "/sys/fs/cgroup/memory", "/bin/busybox", "dockerd", "docker", "nsenter", "nft"];
const WEB: [&str; 2] = ["web.node0", "web.node1"];
/// What `status` says once the lease has run out.
const FELL_BACK_TO_SWARM: &str = "new connections use Swarm's routing mesh";
const IN_INGRESS: &str = "nsenter --net=/run/docker/netns/ingress_sbox";

pub fn tests() -> Vec<Test> {
    let modules = [
        managers::tests,
        stack::tests,
        tasks::tests,
        ports::tests,
        labels::tests,
        restrictions::tests,
        restarts::tests,
        safe_takeover::tests,
        diagnosis::tests,
        routing_mesh::tests,
        upgrade::tests,
    ];
    modules.into_iter().flat_map(|tests| tests()).collect()
}

fn swarm(env: TestEnv, size: usize, iptables: &str) -> Result<Swarm> {
    Swarm::new(Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4])?, size, iptables)
}

/// The client keeps calling port 8080 through each of these nodes.
fn load(swarm: &Swarm, nodes: impl IntoIterator<Item = usize>) -> Load {
    nodes.into_iter().map(|node| swarm.nodes[node].port(8080)).fold(Load::default(), |load, to| {
        let from = swarm.client.namespace.clone();
        load.client(&swarm.client.namespace, to, move || request(&from, to).map(drop))
    })
}
