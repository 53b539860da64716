//! A rollout from the previous release.

use anyhow::Result;

use super::{NEEDS, WEB, load, swarm};
use crate::{
    PROGRAM, Test, TestEnv,
    upgrade::{install, previous},
};

pub fn tests() -> Vec<Test> {
    vec![Test::new("upgrade", "swarm_rolls_under_load", NEEDS, roll)]
}

fn roll(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    install(&swarm.lab, &previous()?)?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &WEB)?;
    let mut load = load(&swarm, 0..2);

    install(&swarm.lab, PROGRAM.as_ref())?;
    for index in 0..2 {
        let node = &mut swarm.nodes[index];
        node.stop_agent("TERM")?;
        node.start_agent("")?;
        node.await_status("1 of 1 port")?;
        load.await_calls(20)?;
        let name = format!("later{index}");
        swarm.create(&name, &format!("--constraint node.hostname==node1 -p 900{index}:80"))?;
        swarm.await_everywhere(9000 + u16::try_from(index)?, &[&format!("{name}.node1")])?;
        swarm.docker(&format!("service rm {name}"))?;
    }
    load.finish()
}
