//! Drift repair: other programs change what the agent wrote, or the host's links and addresses change. The periodic
//! full check is off, so only notifications can trigger a repair.

use anyhow::{Result, ensure};
use selvedge_lab::{Host, eventually};
use selvedge_model::Protocol::Tcp;
use serde_json::{Value, json};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, log, names, status},
    list,
};

const UNCHECKED: &[&str] = &["--check-period", "off"];
const WEB: &str = r#"web: {ports: ["8000:80"]}"#;

pub fn tests() -> Vec<Test> {
    list![
        every_kind_of_drift_is_repaired_and_counted["nft", "bridge"],
        a_repair_that_takes_several_tries_is_counted_once["bridge"],
        own_writes_and_unrelated_changes_are_not_drift["nft"],
        repair_waits_while_it_is_paused["nft"],
        direct_routes_come_back_with_their_link,
        a_node_follows_a_new_address_or_mtu,
    ]
}

/// The state that the agent keeps outside nftables, in a form that does not depend on order or interface indexes.
pub fn routing(node: &Host) -> Result<String> {
    node.shell(
        "{ for f in -4 -6; do ip $f rule; ip $f route show table all proto 74; ip $f route show proto 75; ip $f route show type unreachable; done
        ip neighbour show nud permanent; bridge fdb show dev selvedge0
        ip -br address show selvedge0 | xargs -n 1 | grep -v '^fe80'; ip -o link show up | cut -d' ' -f2,5 | sed 's/@[^:]*//'
        cd /proc/sys/net; grep . ipv4/ip_forward ipv4/conf/selvedge0/src_valid_mark netfilter/nf_conntrack_tcp_be_liberal; } 2>&1 | sort",
    )
}

fn repairs(node: &Host) -> Result<Value> {
    Ok(status(node)?["repairs"].take())
}

fn every_kind_of_drift_is_repaired_and_counted(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: UNCHECKED, ..DUAL })?;
    let near = bed.workload(0, "near")?;
    let far = bed.workload(1, "web")?;
    let node = &bed.nodes[0];
    bed.apply(WEB)?;
    let expected = routing(node)?;
    let own = near.addresses[0];
    let link = "$(ls /sys/class/net /proc/sys/net/ipv4/conf | grep -m1 ^slv-)";
    let table = "$(nft list tables | cut -d' ' -f3 | tail -1)";
    let remote = "$(bridge fdb show dev selvedge0 | cut -d' ' -f1)";
    let damages = [
        ("route", "ip route del 10.32.1.0/24".to_owned()),
        ("route", "ip route replace blackhole 10.32.1.0/24".into()),
        ("route", "ip -6 route flush proto 74".into()),
        ("route", "ip route flush table $(ip rule | grep -om1 '747[0-9]\\{4\\}')".into()),
        ("route", format!("ip route del {own}")),
        ("routing_rule", "ip rule del priority 742".into()),
        ("neighbour", "ip neighbour del 10.32.1.1 dev selvedge0".into()),
        (
            "neighbour",
            "ip neighbour replace 10.32.1.1 lladdr 02:00:00:00:00:01 dev selvedge0 nud stale".into(),
        ),
        ("neighbour", format!("ip neighbour del {own} dev {link}")),
        ("neighbour", format!("bridge fdb del {remote} dev selvedge0")),
        ("neighbour", format!("bridge fdb replace {remote} dev selvedge0 dst 198.18.9.9")),
        ("address", "ip address del 10.32.0.1/32 dev selvedge0".into()),
        ("link", "ip link set selvedge0 mtu 1300".into()),
        ("link", "ip link set selvedge0 address 02:00:00:00:00:02".into()),
        ("link", "ip link set selvedge0 down".into()),
        ("route", "ip link set selvedge0 down; ip link set selvedge0 up".into()),
        ("link", "ip link del selvedge0".into()),
        ("link", format!("ip link set {link} down")),
        ("sysctl", "echo 0 >/proc/sys/net/ipv4/ip_forward".into()),
        ("sysctl", "echo 0 >/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal".into()),
        ("sysctl", "echo 0 >/proc/sys/net/ipv4/conf/selvedge0/src_valid_mark".into()),
        ("table", format!("nft flush map inet {table} backends4")),
    ];
    for (kind, damage) in damages {
        let before = repairs(node)?[kind].as_u64();
        node.shell(&damage)?;
        eventually(|| {
            let counted = repairs(node)?;
            let now = routing(node)?;
            ensure!(counted[kind].as_u64() > before, "`{damage}` is not counted in {counted}");
            ensure!(now == expected, "after `{damage}` there is\n{now}\nand not\n{expected}");
            Ok(())
        })?;
        for &address in &far.addresses {
            near.tcp((address, 80))?;
        }
        bed.client.tcp(at(&node.addresses, 8000))?;
    }
    assert_eq!(status(node)?["full_checks"], 0);
    assert!(
        (1..=10).contains(&log(node).matches("repaired what").count()),
        "each kind is logged at once, and the rest together"
    );
    Ok(())
}

fn a_repair_that_takes_several_tries_is_counted_once(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: UNCHECKED, ..PLAIN })?;
    let near = bed.workload(0, "near")?;
    let far = bed.workload(1, "far")?;
    let node = &bed.nodes[0];
    let expected = routing(node)?;

    // VXLAN devices with different extensions cannot share a UDP port, so selvedge0 cannot come up while this one is
    // up.
    node.selvedge(["pause", "1h"], b"")?;
    node.shell("ip link set selvedge0 down; ip link add other up type vxlan id 9 dstport 4789 gbp")?;
    node.selvedge(["pause", "--undo"], b"")?;
    eventually(|| {
        ensure!(log(node).contains("cannot open UDP port 4789"));
        Ok(())
    })?;
    assert_eq!(repairs(node)?, json!({}));

    node.shell("ip link del other")?;
    eventually(|| {
        let counted = repairs(node)?;
        ensure!(counted == json!({ "link": 1, "neighbour": 1, "route": 2 }), "{counted}");
        Ok(())
    })?;
    assert_eq!(routing(node)?, expected);
    near.tcp(at(&far.addresses, 80)).map(drop)
}

fn own_writes_and_unrelated_changes_are_not_drift(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: UNCHECKED, ..DUAL })?;
    let node = bed.nodes[0].clone();
    node.shell("ip link add other type bridge; ip link set other up; ip route add 192.0.2.0/24 dev other; ip rule add priority 100 table 9")?;
    bed.apply(WEB)?;
    for round in 0..3 {
        let workloads =
            [bed.workload(0, &format!("web-near{round}"))?, bed.workload(1, &format!("web-far{round}"))?];
        let third = bed.add_node()?;
        node.shell(
            "for n in $(seq 250); do echo route replace 203.0.113.$n dev other; echo route del 203.0.113.$n; done | ip -batch -
            nft 'add table ip other; add chain ip other c; add rule ip other c accept; delete table ip other'",
        )?;
        bed.selvedge(&format!("delete node {}", third.name))?;
        for workload in workloads {
            bed.remove(workload)?;
        }
    }

    // Notifications arrive in order, so once this real drift is repaired, all the earlier changes have been processed.
    node.shell("ip route del 10.32.1.0/24")?;
    eventually(|| node.shell("ip route show proto 74 | grep 10.32.1.0/24"))?;
    assert_eq!(repairs(&node)?, json!({ "route": 1 }));
    assert_eq!(status(&node)?["full_checks"], 0);
    node.shell("ip route | grep 192.0.2.0/24; ip rule | grep 'lookup 9'").map(drop)
}

fn repair_waits_while_it_is_paused(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: &["--check-period", "100ms"], ..PLAIN })?;
    let _web = bed.workload(0, "web")?;
    let node = &bed.nodes[0];
    bed.apply(WEB)?;
    let pause = |time: &str| node.selvedge(["pause", time], b"");
    let to = at(&node.addresses, 8000);
    let damage = || node.shell("nft flush ruleset; ip route del 10.48.0.0/16");
    let await_repair =
        || eventually(|| node.shell("ip route | grep 10.48.0.0/16").and_then(|_| bed.client.tcp(to)));

    pause("1h")?;
    damage()?;
    // The other node is not paused. Its repair shows that the paused node had enough time.
    bed.nodes[1].shell("echo 0 >/proc/sys/net/ipv4/ip_forward; ip route del 10.48.0.0/16")?;
    eventually(|| {
        bed.nodes[1].shell("ip route | grep 10.48.0.0/16 && grep 1 /proc/sys/net/ipv4/ip_forward")
    })?;
    assert!(node.selvedge(["status"], b"")?.contains("repair is paused until"));
    assert!(bed.client.is_refused(Tcp, to) && !node.shell("ip route")?.contains("10.48.0.0/16"));
    pause("--undo")?;
    await_repair()?;

    pause("1s")?;
    damage()?;
    await_repair()?;
    assert!(pause("2days").is_err());
    Ok(())
}

fn direct_routes_come_back_with_their_link(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: &["--check-period", "off", "--routing", "direct"], ..PLAIN })?;
    let (near, far) = (bed.workload(0, "near")?, bed.workload(1, "far")?);
    bed.nodes[0].shell("ip link set eth0 down; sleep 0.3; ip link set eth0 up")?;
    eventually(|| near.tcp(at(&far.addresses, 80))).map(drop)
}

fn a_node_follows_a_new_address_or_mtu(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: UNCHECKED, ..PLAIN })?;
    let near = bed.workload(0, "web-near")?;
    let _far = bed.workload(1, "web-far")?;
    let node = &bed.nodes[0];
    bed.apply(WEB)?;
    let await_record = |key: &str, value: Value| {
        eventually(|| {
            let record = bed.get("nodes node0")?["nodes"]["node0"].take();
            ensure!(record[key] == value && record["state"] == "ready", "{record}");
            Ok(())
        })
    };

    node.shell("ip link set eth0 mtu 1400")?;
    await_record("mtu", 1400.into())?;
    assert_eq!(status(node)?["mtu"], 1350);

    let prefix = node.shell("ip -4 -br address show eth0")?.trim().rsplit('/').next().unwrap().to_owned();
    node.shell(&format!("ip -4 address flush eth0; ip address add 198.18.0.200/{prefix} dev eth0"))?;
    await_record("address", "198.18.0.200".into())?;
    for entry in ["198.18.0.200".parse()?, bed.nodes[1].addresses[0]] {
        eventually(|| {
            ensure!(bed.client.responders((entry, 8000))? == names(["web-far", "web-near"]));
            Ok(())
        })?;
    }
    bed.nodes[1].tcp(at(&near.addresses, 80))?;
    assert_eq!(repairs(&bed.nodes[1])?, json!({}));
    Ok(())
}
