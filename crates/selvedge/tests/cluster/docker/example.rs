//! Runs the example in docs/docker.md.

use std::fs;

use anyhow::{Context, Result};

use super::bare_hosts;
use crate::{Test, TestEnv};

const MANUAL: &str = include_str!("../../../../../docs/docker.md");

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; the_manuals_example_runs_as_written]
}

fn first_block(language: &str) -> Result<&'static str> {
    let rest = MANUAL.split_once(&format!("```{language}\n")).context("there is no such block")?.1;
    Ok(rest.split_once("```").context("the block does not end")?.0)
}

fn the_manuals_example_runs_as_written(env: TestEnv) -> Result<()> {
    let hosts = bare_hosts(env, &[], &["docker", "docker", "podman-cni"])?;
    for node in &hosts.nodes {
        fs::write(node.file("/opt/compose.yaml")?, first_block("yaml")?)?;
    }
    let transcript = format!("\n{}", first_block("console")?);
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
    assert!(compared >= 3);
    hosts.nodes.iter().try_for_each(|node| {
        assert_eq!(node.status()?["problems"], serde_json::json!([]));
        Ok(())
    })
}
