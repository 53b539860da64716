//! What flannel sets up on a node: a bridge with `host-local` addresses, VXLAN on port 8472, and masquerading.

use std::fs;

use anyhow::Result;
use selvedge_lab::Host;
use selvedge_model::Family::{self, V4};
use serde_json::json;

use super::objects::subnet;
use crate::shell;

const CONFIGURATION: &str = "cni/10-flannel.conflist";

/// A wrapper for the bridge plugin. The plugin looks up its own process in `/proc`, so it needs a `/proc` of the
/// sandbox's PID namespace.
const BRIDGE: &str = r#"#!/bin/sh
exec 9<"$CNI_NETNS"
CNI_NETNS=/proc/self/fd/9 CNI_PATH=/usr/lib/cni exec unshare --mount-proc /usr/lib/cni/bridge
"#;

pub fn range(family: Family) -> &'static str {
    if family == V4 { "10.244.0.0/16" } else { "fd00:244::/32" }
}

fn device(family: Family) -> &'static str {
    if family == V4 { "flannel.1" } else { "flannel-v6.1" }
}

fn iptables(node: &Host, family: Family) -> String {
    let program = if family == V4 { "iptables-legacy" } else { "ip6tables-legacy" };
    format!("XTABLES_LOCKFILE={} {program} -w -t nat", node.path("xtables.lock").display())
}

pub fn install(nodes: &[Host], families: &[Family]) -> Result<()> {
    for (index, node) in nodes.iter().enumerate() {
        shell(
            &node.namespace,
            "echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/all/rp_filter",
        )?;
        shell(&node.namespace, "echo 1 >/proc/sys/net/ipv6/conf/all/forwarding")?;
        for &family in families {
            install_family(nodes, index, family)?;
        }
        selvedge_files::replace(&node.path("bin/bridge"), BRIDGE.as_bytes(), 0o755)?;
        let each =
            |make: &dyn Fn(Family) -> serde_json::Value| Vec::from_iter(families.iter().copied().map(make));
        let ipam = json!({
            "type": "host-local",
            "dataDir": node.path("host-local"),
            "ranges": each(&|family| json!([{ "subnet": subnet(index, family) }])),
            "routes": each(&|family| json!({ "dst": range(family) })),
        });
        let bridge = json!({ "type": "bridge", "isDefaultGateway": true, "hairpinMode": true, "mtu": 1430, "ipam": ipam });
        fs::create_dir_all(node.path("cni"))?;
        fs::write(
            node.path(CONFIGURATION),
            json!({ "cniVersion": "1.0.0", "name": "cbr0", "plugins": [bridge] }).to_string(),
        )?;
    }
    Ok(())
}

fn install_family(nodes: &[Host], index: usize, family: Family) -> Result<()> {
    let node = &nodes[index];
    let device = device(family);
    let all = range(family);
    let own = subnet(index, family);
    let first = |index| subnet(index, family).split('/').next().unwrap_or_default().to_owned();
    let mac = |index| format!("02:f1:00:00:{}:{index:02x}", if family == V4 { "04" } else { "06" });
    let address = |index: usize| nodes[index].address(family).unwrap();
    shell(
        &node.namespace,
        &format!(
            "ip link add {device} address {} type vxlan id 1 dstport 8472 local {} dev eth0 nolearning
         ip address add {} dev {device}
         ip link set {device} up",
            mac(index),
            address(index),
            first(index)
        ),
    )?;
    for peer in (0..nodes.len()).filter(|&peer| peer != index) {
        let (first, mac) = (first(peer), mac(peer));
        shell(
            &node.namespace,
            &format!(
                "ip neigh add {first} lladdr {mac} dev {device}
             bridge fdb add {mac} dev {device} dst {}
             ip route add {} via {first} dev {device} onlink",
                address(peer),
                subnet(peer, family)
            ),
        )?;
    }
    let iptables = iptables(node, family);
    let rules = [
        "-m mark --mark 0x4000/0x4000 -j RETURN".into(),
        format!("-s {own} -d {all} -j RETURN"),
        format!("-s {all} -d {own} -j RETURN"),
        format!("! -s {all} -d {own} -j RETURN"),
        format!("-s {all} ! -d {} -j MASQUERADE", if family == V4 { "224.0.0.0/4" } else { "ff00::/8" }),
        format!("! -s {all} -d {all} -j MASQUERADE"),
    ];
    shell(
        &node.namespace,
        &format!("{iptables} -N FLANNEL-POSTRTG; {iptables} -A POSTROUTING -j FLANNEL-POSTRTG"),
    )?;
    for rule in rules {
        shell(&node.namespace, &format!("{iptables} -A FLANNEL-POSTRTG {rule}"))?;
    }
    Ok(())
}

/// Removes flannel's overlay, as the manual's migration guide says to do once no node needs it.
pub fn remove_overlay(node: &Host, families: &[Family]) -> Result<()> {
    for &family in families {
        shell(
            &node.namespace,
            &format!("ip link delete {}; {} -F FLANNEL-POSTRTG", device(family), iptables(node, family)),
        )?;
    }
    Ok(fs::remove_file(node.path(CONFIGURATION))?)
}
