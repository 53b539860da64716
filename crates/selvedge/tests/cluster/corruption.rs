//! A lost or corrupt store or backup is refused with a clear error, and a good backup repairs it.

use std::fs;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use selvedge_beds::Etcd;
use serde_json::json;

use crate::{
    Test, TestEnv,
    backups::{back_up, restore, script},
    bed::{Bed, Caller, PLAIN, Setup, at, fails_with},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_lost_store_does_not_bootstrap_a_new_cluster,
        a_damaged_file_is_refused_and_kept_aside,
        a_lost_or_damaged_store_in_etcd_is_refused_and_kept_aside["etcd", "curl"],
        a_damaged_backup_changes_nothing,
        a_huge_or_endless_file_is_refused,
    ]
}

const NO_NODES: Setup = Setup { nodes: 0, ..PLAIN };
const RESTRICTED: &str = r#"web: {ports: ["8000:80"], source_ranges: [198.18.0.0/16]}"#;

/// Flips one bit in every occurrence of the source range, so that the result is still a valid range.
fn with_flipped_bit(bytes: &[u8]) -> Vec<u8> {
    let mut flipped = bytes.to_vec();
    let range = b"198.18.0.0/16";
    for (offset, _) in bytes.windows(range.len()).enumerate().filter(|(_, text)| text == range) {
        flipped[offset + 5] ^= 1;
    }
    flipped
}

fn a_lost_store_does_not_bootstrap_a_new_cluster(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let server = bed.server.clone();
    let _web = bed.workload(0, "web")?;
    bed.apply(RESTRICTED)?;
    let backup = back_up(&bed)?;
    let store = server.path("state/store.redb");
    let look = || server.shell(&format!("cd {}; cksum admin.json token", server.path("state").display()));
    let before = look()?;
    for is_missing in [true, false] {
        bed.stop(&server, Signal::TERM)?;
        if is_missing {
            fs::remove_file(&store)?
        } else {
            fs::write(&store, "")?
        }
        fails_with(bed.start(&server), "is missing or empty, but this server has had a cluster")?;
        assert_eq!(store.metadata().map(|file| file.len()).ok(), (!is_missing).then_some(0));

        restore(&bed, &backup, &[])?;
        bed.start(&server)?;
        bed.await_sync()?;
        assert_eq!(look()?, before, "nothing was replaced since the backup, so the credentials stay");
        bed.client.tcp(at(&bed.nodes[0].addresses, 8000))?;
    }

    // Another cluster's store is refused too.
    bed.lab.start_server_on(&bed.client.clone(), &[])?;
    for host in [&server, &bed.client.clone()] {
        bed.stop(host, Signal::TERM)?;
    }
    fs::copy(bed.client.path("state/store.redb"), &store)?;
    fails_with(bed.start(&server), "has another cluster than the state directory")?;
    assert_eq!(look()?, before);
    Ok(())
}

fn a_damaged_file_is_refused_and_kept_aside(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, NO_NODES)?;
    bed.apply(RESTRICTED)?;
    let server = bed.server.clone();
    let backup = back_up(&bed)?;
    let services = bed.get("services")?;
    let store = server.path("state/store.redb");
    let damages: [fn(&[u8]) -> _; 3] = [
        with_flipped_bit,
        |bytes| bytes[..5000].into(),
        |bytes| [&bytes[..4096], &vec![0; bytes.len() - 4096]].concat(),
    ];
    for damage in damages {
        fails_with(restore(&bed, &backup, &["--force"]), "another server is using")?;
        bed.stop(&server, Signal::TERM)?;
        let damaged = damage(&fs::read(&store)?);
        fs::write(&store, &damaged)?;
        fails_with(bed.start(&server), "run `selvedge restore --force BACKUP`")?;
        fails_with(restore(&bed, &backup, &[]), "is damaged")?;

        let output = restore(&bed, &backup, &["--force"])?;
        let aside =
            output.split([' ', ';']).find(|word| word.contains(".damaged-")).context(output.clone())?;
        assert!(fs::read(aside)? == damaged);
        bed.start(&server)?;
        assert_eq!(bed.get("services")?, services);
    }
    Ok(())
}

/// The keys from `start` up to `end`, with their values.
fn pairs(etcd: &Etcd, start: &str, end: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let range = json!({"key": BASE64_STANDARD.encode(start), "range_end": BASE64_STANDARD.encode(end)});
    let found = etcd.post(0, "kv/range", &range.to_string())?;
    let decode = |text: &serde_json::Value| BASE64_STANDARD.decode(text.as_str().unwrap_or_default());
    let pair =
        |pair: &serde_json::Value| Ok((String::from_utf8(decode(&pair["key"])?)?, decode(&pair["value"])?));
    found["kvs"].as_array().into_iter().flatten().map(pair).collect()
}

fn a_lost_or_damaged_store_in_etcd_is_refused_and_kept_aside(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, NO_NODES)?;
    bed.apply(RESTRICTED)?;
    let server = bed.server.clone();
    let backup = back_up(&bed)?;
    let services = bed.get("services")?;
    bed.stop(&server, Signal::TERM)?;
    let etcd = Etcd::start(std::slice::from_ref(&server), &[])?;
    bed.store_flags = etcd.store_flags();
    fails_with(bed.start(&server), "is missing or empty")?;
    assert_eq!(pairs(&etcd, "/", "0")?, []);
    restore(&bed, &backup, &[])?;

    let delete =
        |key: &str| etcd.post(0, "kv/deleterange", &json!({"key": BASE64_STANDARD.encode(key)}).to_string());
    let flip = || {
        for (key, value) in pairs(&etcd, "/selvedge/", "/selvedge0")? {
            let pair = json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(with_flipped_bit(&value))});
            etcd.post(0, "kv/put", &pair.to_string())?;
        }
        Ok(())
    };
    let damages: [(&dyn Fn() -> Result<()>, &str); 3] = [
        (&flip, "commit 1 fails its checksum"),
        (&|| delete("/selvedge/base").map(drop), "/selvedge/base is missing"),
        (&|| delete(&format!("/selvedge/log/{:020}", 2)).map(drop), "commit 2 is missing"),
    ];
    for (damage, words) in damages {
        bed.start(&server)?;
        assert_eq!(bed.get("services")?, services);
        bed.apply("later: {ports: [80]}")?;
        bed.apply("later: {ports: [81]}")?;
        bed.stop(&server, Signal::TERM)?;
        damage()?;
        let damaged = pairs(&etcd, "/selvedge/", "/selvedge0")?;
        fails_with(bed.start(&server), words)?;

        let output = restore(&bed, &backup, &["--force"])?;
        let aside =
            output.split(['/', ';']).find(|word| word.contains(".damaged-")).context(output.clone())?;
        let kept = pairs(&etcd, &format!("/{aside}/"), &format!("/{aside}0"))?;
        assert_eq!(
            Vec::from_iter(kept.into_iter().map(|(key, value)| (key.replace(aside, "selvedge"), value))),
            damaged
        );
    }
    bed.start(&server)?;
    assert_eq!(bed.get("services")?, services);
    Ok(())
}

fn a_damaged_backup_changes_nothing(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, NO_NODES)?;
    bed.apply(RESTRICTED)?;
    let server = bed.server.clone();
    let backup = back_up(&bed)?;
    bed.stop(&server, Signal::TERM)?;
    let good = fs::read_to_string(&backup)?;
    let store = fs::read(server.path("state/store.redb"))?;
    for (content, words) in [
        (good.replace("8000:80/tcp", "8000:80/tcq").into_bytes(), "record \"service/web\" cannot be read"),
        (with_flipped_bit(good.as_bytes()), "its checksum does not match"),
        (good.as_bytes()[..good.len() / 2].into(), "is damaged"),
    ] {
        fs::write(&backup, content)?;
        fails_with(restore(&bed, &backup, &["--force"]), words)?;
        assert!(fs::read(server.path("state/store.redb"))? == store);
    }
    fs::write(&backup, serde_json::from_str::<serde_json::Value>(&good)?.to_string())?;
    restore(&bed, &backup, &["--force"]).map(drop)
}

fn a_huge_or_endless_file_is_refused(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, NO_NODES)?;
    let huge = bed.client.path("huge");
    fs::write(&huge, "{")?;
    fs::File::options().write(true).open(&huge)?.set_len(3 << 30)?;
    for (line, words) in [
        (format!("selvedge restore {}", huge.display()), "over the limit of 1024 MiB"),
        ("selvedge restore /dev/zero".into(), "not a JSON object"),
        ("selvedge get nodes --credentials /dev/zero".into(), "not a JSON object"),
        ("yes '{' | selvedge get nodes --credentials /dev/stdin".into(), "over the limit of 1 MiB"),
        ("selvedge server --store etcd://127.0.0.1 --etcd-ca /dev/zero".into(), "over the limit of 16 MiB"),
        ("selvedge server --store 'etcd://no host' --etcd-plaintext".into(), "is not a host and a port"),
    ] {
        fails_with(script(&bed.client, &format!("ulimit -d 1000000; {line}")), words)?;
    }
    script(&bed.client, "cat $SELVEDGE_CREDENTIALS | selvedge get nodes --credentials /dev/stdin").map(drop)
}
