//! Runs the examples in the README and in docs/docker.md.

use std::fs;

use anyhow::{Context, Result};
use selvedge_beds::standalone::Hosts;
use selvedge_model::Protocol::Tcp;

use super::{bare_hosts, isolation::server_on};
use crate::{Test, TestEnv, bed::Caller};

const README: &str = include_str!("../../../../../README.md");
const MANUAL: &str = include_str!("../../../../../docs/docker.md");

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; the_readmes_example_runs_as_written, the_manuals_example_runs_as_written]
}

fn the_readmes_example_runs_as_written(env: TestEnv) -> Result<()> {
    let hosts = bare_hosts(env, &[], &["docker", "docker"])?;
    run_example(README, &hosts)?;
    let (one, db) = (&hosts.nodes[0], server_on(&hosts.nodes[0], "shop-db-1", "shop_back")?);
    assert!(one.namespace_of("shop-proxy-1")?.times_out(Tcp, db));
    assert!(one.namespace_of("shop-db-1")?.times_out(Tcp, one.port(8080)));
    Ok(())
}

fn the_manuals_example_runs_as_written(env: TestEnv) -> Result<()> {
    run_example(MANUAL, &bare_hosts(env, &[], &["docker", "docker", "podman-netavark"])?)
}

pub fn first_block<'a>(page: &'a str, language: &str) -> Result<&'a str> {
    let rest = page.split_once(&format!("```{language}\n")).context("there is no such block")?.1;
    Ok(rest.split_once("```").context("the block does not end")?.0)
}

fn run_example(page: &str, hosts: &Hosts) -> Result<()> {
    for node in &hosts.nodes {
        fs::write(node.file("/opt/compose.yaml")?, first_block(page, "yaml")?)?;
    }
    let transcript = format!("\n{}", first_block(page, "console")?);
    let mut compared = 0;
    for step in transcript.split("\nhost").skip(1) {
        let (number, rest) = step.split_once("$ ").context("there is no prompt")?;
        let (line, expected) = rest.split_once('\n').unwrap_or((rest, ""));
        let printed = hosts.nodes[number.parse::<usize>()? - 1].run(&format!("cd /opt; {line}"))?;
        if !expected.is_empty() {
            assert_eq!(printed, expected.trim(), "of `{line}`");
            compared += 1;
        }
    }
    assert!(compared >= if page == MANUAL { 3 } else { 2 });
    hosts.nodes.iter().try_for_each(|node| {
        assert_eq!(node.status()?["problems"], serde_json::json!([]));
        Ok(())
    })
}
