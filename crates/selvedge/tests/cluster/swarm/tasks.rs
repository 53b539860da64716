//! Which tasks are in rotation.

use anyhow::Result;

use super::{WEB, swarm};
use crate::{Test, TestEnv};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; a_jobs_tasks_are_served_until_their_own_stop_signal]
}

/// The job runs before any agent does, so it is found by a list and not by a watch.
fn a_jobs_tasks_are_served_until_their_own_stop_signal(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.create("web", "--mode global-job -p 8080:80 --stop-signal SIGQUIT")?;
    let containers = [swarm.nodes[0].container("web")?, swarm.nodes[1].container("web")?];
    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &WEB)?;

    // The servers ignore both signals, and go on answering.
    swarm.nodes[0].run(&format!("docker kill -s HUP {}", containers[0]))?;
    swarm.nodes[1].run(&format!("docker kill -s QUIT {}", containers[1]))?;
    swarm.await_everywhere(8080, &WEB[..1])
}
