//! Declarations that conflict, are blank, or are too large.

mod labels;
mod limits;
mod prune;

use anyhow::Result;
use selvedge_model::Protocol::Tcp;
use serde_json::json;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, at, fails_with, localhost},
};

pub fn tests() -> Vec<Test> {
    let own = crate::list![
        a_blank_or_ineffective_restriction_is_refused,
        a_host_port_keeps_only_the_address_that_it_had_first
    ];
    [own, labels::tests(), limits::tests(), prune::tests()].into_iter().flatten().collect()
}

fn a_blank_or_ineffective_restriction_is_refused(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let long_form = |host_ip| {
        format!("db:\n    ports:\n    - target: 80\n      published: 5432\n      host_ip: {host_ip}")
    };
    for blank in ["", "~", "null", "\"\"", "\" \"", "# 127.0.0.1"] {
        fails_with(bed.apply(&long_form(blank)), "host_ip is empty")?;
    }
    for (service, words) in [
        (r#"{ports: [":5432:80"]}"#, "host_ip is empty"),
        (r#"{ports: ["[]:5432:80"]}"#, "is not an IP address"),
        (r#"{ports: [{target: 80, host_ip: 127.0.0.1}]}"#, "host_ip needs a published port"),
        (r#"{ports: ["5432:80"], source_ranges: ~}"#, "source_ranges is empty"),
        (r#"{ports: ["5432:80"], source_ranges: ""}"#, "expected a list"),
        (r#"{ports: ["5432:80"], source_ranges: [""]}"#, "is not an address range"),
        (r#"{ports: ["5432:80"], status: {ready: 0, source_ranges: []}}"#, "has no effect under status"),
        (r#"{ports: ["0.0.0.0:5432:80"], source_ranges: ["::/0"]}"#, "its source ranges are all IPv6"),
        (r#"{ports: [80], source_ranges: []}"#, "source_ranges guard only published ports"),
        (r#"{ports: [80], source_ranges: [10.0.0.0/8]}"#, "source_ranges guard only published ports"),
    ] {
        fails_with(bed.apply(&format!("db: {service}")), words)?;
    }
    assert_eq!(bed.get("services")?["services"], json!({}));

    let agent = |setting: &str| {
        let program = bed.server.program().display().to_string();
        let mut command = bed.server.command("env");
        command.args([setting, &program, "agent", "--kubernetes", "--kubeconfig", "/nonexistent"]);
        bed.server.namespace.run(&mut command, b"")
    };
    fails_with(agent("SELVEDGE_NODEPORT_ADDRESSES="), "it is empty")?;
    fails_with(agent("SELVEDGE_NODE_PORT_ADDRESSES=primary"), "did you mean SELVEDGE_NODEPORT_ADDRESSES?")
}

fn a_host_port_keeps_only_the_address_that_it_had_first(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = &bed.nodes[0];
    let mapped = |name: &str, mapping| {
        let mut plugin = bed.plugin(0, name, "")?;
        plugin.configuration["runtimeConfig"] = json!({ "portMappings": [mapping] });
        bed.attach(plugin)
    };
    let on_loopback = json!({ "hostPort": 8000, "containerPort": 80, "hostIP": "127.0.0.1" });
    let _web = bed.workload(0, "web")?;
    let first = mapped("first", on_loopback.clone())?;
    assert!(bed.client.is_refused(Tcp, at(&node.addresses, 8000)));

    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    assert_eq!(bed.client.tcp(at(&node.addresses, 8000))?.name, "web");
    assert_eq!(node.tcp(localhost(8000))?.name, "first");
    let problems = bed.get("services web")?["services"]["web"]["status"]["problems"].to_string();
    assert!(problems.contains("127.0.0.1:8000/tcp is left to workload"), "{problems}");

    bed.remove(first)?;
    fails_with(mapped("second", on_loopback).map(drop), "already published by service")?;
    assert_eq!(node.tcp(localhost(8000))?.name, "web");
    let misspelt = json!({ "hostPort": 8001, "containerPort": 80, "host_ip": "127.0.0.1" });
    fails_with(mapped("third", misspelt).map(drop), "unknown key")
}
