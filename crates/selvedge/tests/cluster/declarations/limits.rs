//! Declarations that are too large, individually or in total.

use std::fs;

use anyhow::Result;
use selvedge_files::samples;
use selvedge_lab::Lab;
use selvedge_model::Family::{V4, V6};
use serde_json::{Value, json};

use super::labels::Labelled;
use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Bed, PLAIN, Setup, fails_with},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        services_that_together_exceed_a_limit_are_refused,
        an_error_quotes_little_of_its_input,
        labels_are_subject_to_the_limits,
        limits_and_ownership_rules_apply_to_an_older_store,
    ]
}

const SERVER_ONLY: Setup = Setup { nodes: 0, ..PLAIN };

/// Services named `s0`, `s1` and so on, each with the spec that `spec` returns for its number.
fn many(numbers: std::ops::Range<usize>, spec: impl Fn(usize) -> Value) -> String {
    Value::Object(numbers.map(|number| (format!("s{number}"), spec(number))).collect()).to_string()
}

fn services_that_together_exceed_a_limit_are_refused(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, SERVER_ONLY)?;
    let wide = |_| json!({ "ports": ["1-65535"] });
    let published =
        |number| json!({ "ports": [format!("192.0.{}.{}:10000-65535:80", number / 250, number % 250 + 1)] });
    // Expanded, this would be a hundred million frontends.
    fails_with(bed.apply_with(&many(0..2000, published), "--dry-run"), "the limit of 800000 frontends")?;

    // The total includes the stored services, and shrinking or deleting one frees its share.
    bed.apply(&many(0..12, wide))?;
    fails_with(
        bed.apply(&many(12..13, wide)),
        "service \"s12\": the cluster would pass the limit of 800000 frontends",
    )?;
    bed.apply(r#"{s12: {ports: ["1-65535"]}, s0: {ports: [80]}}"#)?;
    bed.selvedge("delete service s1")?;
    bed.apply(&many(13..14, wide))?;

    let backends = Vec::from_iter((1..=30).map(|number| format!("192.0.2.{number}")));
    let busy = |_| json!({ "ports": ["1-65535"], "backends": backends });
    fails_with(bed.apply(&many(2..5, busy)), "the limit of 5000000 frontends times backends")?;

    let ranges = Vec::from_iter((0..=65_535).map(|number| format!("10.0.{}.{}", number / 256, number % 256)));
    let restricted = json!({ "web": { "ports": ["80:80"], "source_ranges": ranges } });
    fails_with(bed.apply(&restricted.to_string()), "it has 65536 source ranges, and the limit is 65535")
}

fn an_error_quotes_little_of_its_input(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, SERVER_ONLY)?;
    let text = format!("\u{1b}[2J{}", "1".repeat(100_000));
    let short_key = &text[..1000];
    let mut files = vec![json!({ short_key: { "ports": [80] } }), json!({ "a": { short_key: 1 } })];
    for key in ["ports", "backends", "addresses", "source_ranges"] {
        files.push(json!({ "a": { key: [text] } }));
    }
    for key in ["inside", "affinity", "check", "client_ip", "take_over_host_ports"] {
        files.push(json!({ "a": { key: text } }));
    }
    for key in ["host_ip", "protocol", "published"] {
        let mut port = json!({ "target": 80, "published": 80 });
        port[key] = json!(text);
        files.push(json!({ "a": { "ports": [port] } }));
    }
    for key in ["node", "weight", "state"] {
        files.push(json!({ "a": { "ports": [80], "backends": [{ "address": "192.0.2.1", key: text }] } }));
    }
    for file in files {
        let error = format!("{:#}", bed.apply(&file.to_string()).unwrap_err());
        assert!(
            error.len() < 1000 && !error.contains('\u{1b}') && error.contains("<stdin>:2"),
            "{error:.1000}"
        );
    }
    Ok(())
}

fn labels_are_subject_to_the_limits(env: TestEnv) -> Result<()> {
    let labelled = Labelled::new(env)?;
    labelled.declare(&[
        ("web", json!({ "ports": ["1-65535", "1-65535/udp"] })),
        ("other", json!({ "ports": [80] })),
    ])?;
    assert!(!labelled.has("web")? && labelled.has("other")?);

    // A repeated port counts towards the limit each time, but adds nothing to the nodes' tables.
    let filler = |count: usize| json!({ "filler": { "ports": vec!["1-100"; count] } }).to_string();
    labelled.apply(&filler(3700))?;
    labelled.declare(&[("web", json!({ "ports": [80] })), ("other", json!({ "ports": [80] }))])?;
    assert!(!labelled.has("web")? && labelled.has("other")?, "the last tenth is the administrator's");
    labelled.apply(&filler(1))?;
    assert!(labelled.has("web")?);
    Ok(())
}

fn limits_and_ownership_rules_apply_to_an_older_store(env: TestEnv) -> Result<()> {
    let mut backup: Value = serde_json::from_slice(&fs::read(samples::path("1/backup.json"))?)?;
    let records = &mut backup["records"];
    let mut services =
        Vec::from_iter((0..7).map(|number| (format!("s{number}"), json!({ "ports": ["1-65535"] }), false)));
    services.push(("idle".into(), json!({ "ports": ["80/tcp"], "source_ranges": [] }), true));
    services.push(("shadow".into(), json!({ "ports": ["198.18.0.2:8000:80/tcp"] }), true));
    records["claim/port/tcp/8000/198.18.0.2"] = json!("shadow");
    records["totals"]["services"] = json!(3 + services.len());
    for (number, (name, mut spec, by_labels)) in (1..).zip(services) {
        if by_labels {
            records[format!("labels/{name}")] =
                json!([{ "spec": spec, "containers": { "node1": name }, "objection": null }]);
        }
        let addresses = [format!("10.48.1.{number}"), format!("fdb4:df6f:8264::1:{number}")];
        for address in &addresses {
            records[format!("claim/address/{address}")] = json!(name);
        }
        spec["addresses"] = json!(addresses);
        records[format!("service/{name}")] = json!({ "created": 1, "spec": spec, "by_labels": by_labels });
    }

    let mut lab = Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4, V6])?;
    let server = lab.server().clone();
    let file = server.path("backup.json");
    fs::write(&file, backup.to_string())?;
    server.selvedge(["restore".as_ref(), file.as_os_str()], b"")?;
    lab.start_server(&[])?;
    let apply =
        |services: &str| server.selvedge(["apply", "-f", "-"], format!("services: {services}").as_bytes());

    // The store is over the limit, so only changes that do not increase the total are accepted.
    fails_with(apply("{new: {ports: [80]}}"), "the limit of 800000 frontends")?;
    apply(&many(0..7, |_| json!({ "ports": ["1-65535"], "affinity": "1m" })))?;
    apply("{s0: {ports: [80]}}")?;
    apply("{new: {ports: [80]}}")?;
    fails_with(apply("{s0: {ports: [1-65535]}}"), "the limit of 800000 frontends")?;

    server.selvedge(["get", "service", "idle"], b"")?;
    fails_with(server.selvedge(["get", "service", "shadow"], b""), "there is no service")
}
