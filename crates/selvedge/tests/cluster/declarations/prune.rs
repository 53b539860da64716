//! `apply --prune`.

use std::fs;

use anyhow::Result;
use selvedge_lab::Workload;
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde_json::{Value, json};

use super::labels::Labelled;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, PORTS, Setup, at, fails_with},
    diagnosis::CommandOutput,
};

pub fn tests() -> Vec<Test> {
    crate::list![pruning_deletes_only_what_files_declared, an_incomplete_file_prunes_nothing]
}

fn names(bed: &Bed) -> Result<Vec<String>> {
    Ok(bed.get("services")?["services"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, _)| name.clone())
        .collect())
}

fn pruning_deletes_only_what_files_declared(env: TestEnv) -> Result<()> {
    let labelled = Labelled::new(env)?;
    let bed = &labelled.bed;
    let start = |name| Workload::start(bed.plugin(0, name, &format!("SELVEDGE_SERVICE={name}"))?, &PORTS);
    let (db, stranger) = (start("db")?, start("stranger")?);
    labelled.declare(&[("web", json!({ "ports": ["8000:80"] })), ("third", json!({ "ports": [80] }))])?;
    labelled.apply(
        r#"{web: {ports: ["8000:80"], source_ranges: []}, db: {allow_from: [web]}, old: {ports: ["8001:80"]},
            a: {ports: [80]}, b: {ports: [80]}, c: {allow_to: []}}"#,
    )?;
    let (before, address) = (names(bed)?, bed.virtual_address("web", V4)?);
    assert!(stranger.times_out(Tcp, at(&db.addresses, 80)));

    let file = r#"{other: {ports: ["8001:80"]}, a: {ports: [80]}, b: {ports: [80]}, c: {ports: [80]}}"#;
    fails_with(bed.apply_with(&file.replace("[80]", "[\"8001:80\"]"), "--prune"), "already published")?;
    let shown = bed.apply_with(file, "--prune --dry-run")?;
    for line in [
        "service db would be deleted",
        "-allow_from:",
        "service web would be left to the labels that declare it",
    ] {
        assert!(shown.lines().any(|shown| shown == line), "{line:?} is not in:\n{shown}");
    }
    assert_eq!(names(bed)?, before);
    assert_eq!(labelled.responders(8000), "- -");

    let printed: Value =
        serde_json::from_str(&bed.apply_with(file, "--prune --wait --allow-absent -o json")?)?;
    let pruned = &printed["pruned"];
    assert_eq!([0, 1, 2].map(|index| &pruned[index]["name"]), ["db", "old", "web"]);
    assert!(pruned[0]["warnings"].to_string().contains("loses its allow_from, which opens its workloads"));
    assert!(pruned[2]["warnings"].to_string().contains("is open to clients that the file kept out"));
    assert!(printed["services"][3]["warnings"].to_string().contains("loses its allow_to"));
    assert_eq!(names(bed)?, ["a", "b", "c", "other", "third", "web"]);
    assert_eq!([8000, 8001].map(|port| labelled.responders(port)), ["web web", "other other"]);
    assert_eq!(bed.virtual_address("web", V4)?, address);
    stranger.tcp(at(&db.addresses, 80))?;

    bed.apply_with("{}", "--prune --max-prune 4")?;
    assert_eq!(names(bed)?, ["third", "web"]);
    Ok(())
}

fn an_incomplete_file_prunes_nothing(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let prune = |files: &[&str], flags: &str| {
        let mut line = format!("selvedge apply --prune {flags} -f");
        for (index, content) in files.iter().enumerate() {
            let path = bed.server.path(&format!("{index}.yaml"));
            fs::write(&path, content)?;
            line += &format!(" {}", path.display());
        }
        CommandOutput::on(&bed.server, &line)
    };
    let (one, two) = ("services:\n  a: {ports: [80]}\n", "services: {b: {ports: [80]}, c: {allow_to: []}}");
    prune(&[one, two], "")?.expect(0, &["service c created"])?;
    for (files, flags, words) in [
        (&[""][..], "", "the file is empty"),
        (&["services:\n"], "", "0.yaml"),
        (&[two, "services: {}"], "", "1.yaml has no services"),
        (&[one], "", "would delete 2 services (b, c) and keep 1"),
        (&[one], "--dry-run", "pass --max-prune 2"),
        (&["services: {d: {ports: [80]}}"], "", "would delete 3 services"),
        (&[two], "--max-prune 0", "but --max-prune is 0"),
        (&[one, two, one], "", "2.yaml:2: service \"a\": it is also declared in"),
        (&[one, &two.replace("80", "\"7470:80\"")], "", "1.yaml:1: service \"b\""),
    ] {
        prune(files, flags)?.expect(1, &[words])?;
        assert_eq!(names(&bed)?, ["a", "b", "c"]);
    }
    prune(&[two], "")?.expect(0, &["service a deleted"]).map(drop)
}
