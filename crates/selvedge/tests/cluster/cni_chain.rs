//! Plugins that are chained after Selvedge's, and bandwidth limits.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::eventually;
use selvedge_model::Protocol::Tcp;
use serde_json::{Value, json};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, at, fails_with, log},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        chained_plugins_are_kept_with_a_version_that_all_speak["/usr/lib/cni/bandwidth"],
        bandwidth_is_limited_in_both_directions["tc"],
    ]
}

fn chained_plugins_are_kept_with_a_version_that_all_speak(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = bed.nodes[0].clone();
    let path = node.path("cni/10-selvedge.conflist");
    let read = || Ok::<Value, anyhow::Error>(serde_json::from_slice(&fs::read(&path)?)?);
    fs::copy("/usr/lib/cni/bandwidth", node.path("bin/bandwidth"))?;
    fs::write(node.path("bin/old"), "#!/bin/sh\necho '{\"supportedVersions\": [\"0.3.1\", \"0.4.0\"]}'")?;
    fs::set_permissions(node.path("bin/old"), fs::Permissions::from_mode(0o755))?;
    let own = read()?;
    assert!(own["cniVersions"][4] == "1.1.0" && own["plugins"][0]["capabilities"]["bandwidth"] == true);

    let bandwidth = json!({ "type": "bandwidth", "capabilities": { "bandwidth": true } });
    for (plugin, newest) in [
        (json!({ "type": "elsewhere", "key": [1] }), "1.0.0"),
        (bandwidth, "1.0.0"),
        (json!({ "type": "old" }), "0.4.0"),
    ] {
        let mut list = own.clone();
        (list["plugins"], list["disableCheck"]) = (json!([own["plugins"][0], plugin]), true.into());
        fs::write(&path, list.to_string())?;
        let adjusted = eventually(|| {
            let found = read()?;
            ensure!(
                found["cniVersions"].as_array().and_then(|all| all.last()) == Some(&json!(newest)),
                "{found}"
            );
            Ok(found)
        })?;
        assert!(
            adjusted["cniVersion"] == newest
                && adjusted["plugins"][1] == plugin
                && adjusted["disableCheck"] == true
        );
        assert_eq!(
            adjusted["plugins"][0]["capabilities"]["bandwidth"] == true,
            plugin["type"] != "bandwidth"
        );
        // As an editor on Windows would save it.
        fs::write(&path, format!("\u{feff}{adjusted:#}").replace('\n', "\r\n"))?;
        bed.restart(&node, Signal::TERM)?;
        assert_eq!(read()?, adjusted);
    }

    let broken = r#"{"plugins": [{"type": "mesh"},]}"#;
    fs::write(&path, broken)?;
    eventually(|| {
        ensure!(log(&node).contains("cannot be read; correct or delete it"), "it is not reported");
        Ok(())
    })?;
    assert_eq!(fs::read_to_string(&path)?, broken);
    Ok(())
}

fn bandwidth_is_limited_in_both_directions(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let far = bed.workload(1, "far")?;
    let mut plugin = bed.plugin(0, "limited", "")?;
    plugin.configuration["runtimeConfig"]["bandwidth"]["ingressRate"] = "1M".into();
    fails_with(plugin.run("ADD"), "bandwidth: invalid type")?;
    // As containerd passes `8M` and `16M`.
    plugin.configuration["runtimeConfig"]["bandwidth"] = json!({ "IngressRate": 8_000_000, "IngressBurst": u32::MAX, "EgressRate": 16_000_000, "EgressBurst": u32::MAX });
    let limited = bed.attach(plugin)?;
    limited.connect(Tcp, None, at(&far.addresses, 80))?.exchange(1 << 20)?;

    for (end, rate) in [(bed.nodes[0].netns(), 1_000_000), (limited.netns(), 2_000_000)] {
        let qdiscs: Vec<Value> = serde_json::from_str(&end.shell("tc -s -j qdisc")?)?;
        let bucket = qdiscs.iter().find(|qdisc| qdisc["kind"] == "tbf").unwrap();
        let number = |key: &str| bucket.pointer(key).and_then(Value::as_u64).unwrap();
        assert!(number("/options/rate") == rate && number("/options/burst") <= rate / 10, "{bucket}");
        assert!(number("/bytes") > 1 << 20, "packets have gone round it: {bucket}");
    }
    Ok(())
}
