//! The Prometheus metrics, and the alerting rules in `deploy/`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_beds::http_get;
use selvedge_lab::{Host, eventually};
use serde_json::json;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, PORTS, Setup, localhost},
    list,
};

const FLAGS: &[&str] = &["--metrics-address", "127.0.0.1:7476"];
const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy");

pub fn tests() -> Vec<Test> {
    list![metrics_track_the_cluster_with_a_fixed_set_of_series["promtool", "ip"]]
}

fn page(host: &Host) -> Result<String> {
    let (code, page) = http_get(&host.namespace, localhost(7476), "/metrics")?;
    (code == 200).then_some(page).context("it is not served")
}

fn await_value(host: &Host, series: &str, is_right: impl Fn(f64) -> bool) -> Result<()> {
    eventually(|| {
        let page = page(host)?;
        let value =
            page.lines().find_map(|line| line.strip_prefix(&format!("selvedge_{series} "))?.parse().ok());
        ensure!(value.is_some_and(&is_right), "{series} is {value:?} in:\n{page}");
        Ok(())
    })
}

fn metrics_track_the_cluster_with_a_fixed_set_of_series(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { server: FLAGS, agent: FLAGS, ..PLAIN })?;
    let [node, other] = bed.nodes.clone().try_into().unwrap();
    let server = bed.server.clone();
    bed.apply("idle: {ports: [80]}")?;
    await_value(&node, "service_without_backends{name=\"idle\"}", |value| value == 1.0)?;
    let before = [page(&node)?, page(&server)?];
    let mut plugin = bed.plugin(0, "holder", "")?;
    plugin.configuration["runtimeConfig"] =
        json!({ "portMappings": [{ "hostPort": 8000, "containerPort": 80 }] });
    let _holder = bed.await_known(selvedge_lab::Workload::start(plugin, &PORTS)?)?;
    let backends = Vec::from_iter((1..=200).map(|number| format!("198.19.0.{number}"))).join(",");
    bed.apply_with(
        &format!(r#"{{big: {{ports: [80], backends: [{backends}]}}, rival: {{ports: ["8000:80"]}}}}"#),
        "",
    )?;
    await_value(&node, "backends", |value| value > 200.0)?;
    await_value(&node, "conflicts", |value| value == 1.0)?;
    await_value(&node, "problems{severity=\"error\"}", |value| value == 1.0)?;
    await_value(&node, "programming_duration_seconds_count", |value| value >= 2.0)?;
    await_value(&server, "server_fixed_backends", |value| value == 200.0)?;
    await_value(&server, "server_nodes{state=\"current\"}", |value| value == 2.0)?;
    node.shell("ip route del 10.32.1.0/24")?;
    await_value(&node, "repairs_total{kind=\"route\"}", |value| value == 1.0)?;

    bed.lab.signal(&other, Signal::STOP)?;
    bed.selvedge("delete service rival")?;
    await_value(&server, "server_revision_lag", |value| value == 1.0)?;
    bed.stop(&other, Signal::KILL)?;
    await_value(&server, "server_nodes{state=\"absent\"}", |value| value == 1.0)?;
    crate::peers::await_probes(&node, 2)?;
    bed.lab.set_connected(&other, false)?;
    await_value(&node, "unreachable_peers", |value| value == 1.0)?;

    let series = |page: &str| {
        BTreeSet::from_iter(page.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned())))
    };
    for (host, before) in [&node, &server].into_iter().zip(&before) {
        assert_eq!(series(&page(host)?), series(before));
        host.namespace.run(host.command("promtool").args(["check", "metrics"]), page(host)?.as_bytes())?;
    }
    let [alerts, dashboard] = ["alerts.yaml", "chart/files/dashboard.json"]
        .map(|file| std::fs::read_to_string(format!("{DEPLOY}/{file}")));
    let pages = before.concat();
    for name in (alerts? + &dashboard?)
        .split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| word.starts_with("selvedge_"))
    {
        assert!(
            pages.contains(&format!("\n{name} ")) || pages.contains(&format!("\n{name}{{")),
            "there is no {name}"
        );
    }
    node.shell(&format!(
        "cd {DEPLOY}; promtool check rules alerts.yaml; promtool test rules alerts.test.yaml"
    ))?;

    bed.stop(&server, Signal::KILL)?;
    await_value(&node, "stale_seconds", |value| value > 0.0)
}
