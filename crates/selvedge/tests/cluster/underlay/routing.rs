//! Other programs that manage routes and routing rules.

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_beds::Machine;
use selvedge_lab::eventually;
use selvedge_model::Family;

use super::await_path;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, Setup},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_vpns_rules_do_not_take_the_clusters_traffic["ip"],
        systemd_networkd_leaves_our_routes_and_rules["root", "ip", "dbus-daemon", "/usr/lib/systemd/systemd-networkd"],
    ]
}

const PRESERVING: &str = r#"web: {ports: ["8000:80"], client_ip: preserve}"#;

fn a_vpns_rules_do_not_take_the_clusters_traffic(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let (far, near) = (bed.workload(0, "far")?, bed.workload(1, "web")?);
    let node = &bed.nodes[1];
    assert!(!node.shell("ip rule; ip -6 rule")?.contains("7470"), "a plain host needs no rule");
    bed.apply(PRESERVING)?;
    let in_both = |line: &str| node.shell(&format!("for ip in 'ip -4' 'ip -6'; do {line}; done"));
    node.shell("ip link add vpn up type veth peer name vpn-end; ip link set vpn-end up")?;
    in_both("$ip route add default dev vpn table 52")?;
    for other in bed.nodes[0].addresses.iter().chain(&bed.server.addresses) {
        node.shell(&format!("ip route add throw {other} table 52"))?;
    }
    let before = in_both("$ip rule")?;
    let tailscale = "pref 5270 lookup 52";
    let wg_quick = "not fwmark 51820 lookup 52";
    for (rule, moves_local_rule) in [(tailscale, false), (wg_quick, false), ("pref 100 lookup 52", true)] {
        in_both(&format!("$ip rule add {rule}"))?;
        if moves_local_rule {
            in_both("$ip rule add pref 99 lookup local; $ip rule del pref 0")?;
        }
        await_path(node, &near).and(await_path(&near, &far)).and(await_path(&far, &near))?;
        for (family, &client) in bed.client.addresses.iter().enumerate() {
            node.await_seen_as(
                (bed.virtual_address("web", Family::of(client))?, 80),
                gateway(&near.addresses[family]),
            )?;
            bed.client.await_seen_as((bed.nodes[0].addresses[family], 8000), client)?;
            assert!(
                node.shell(&format!("ip route get {client}"))?.contains("dev vpn"),
                "the VPN keeps the rest"
            );
        }
        if moves_local_rule {
            in_both("$ip rule add pref 0 lookup local protocol kernel; $ip rule del pref 99 lookup local")?;
        }
        in_both(&format!("$ip rule del {rule}"))?;
        eventually(|| {
            let mut lists = [in_both("$ip rule")?, before.clone()]
                .map(|list| Vec::from_iter(list.lines().map(String::from)));
            lists.iter_mut().for_each(|list| list.sort());
            ensure!(lists[0] == lists[1], "{lists:#?}");
            Ok(())
        })?;
    }
    Ok(())
}

fn gateway(workload: &std::net::IpAddr) -> std::net::IpAddr {
    let prefix = selvedge_model::Network::node_prefix(Family::of(*workload));
    selvedge_model::Subnet::from(ipnet::IpNet::new_assert(*workload, prefix).trunc()).gateway()
}

fn systemd_networkd_leaves_our_routes_and_rules(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: &["--routing", "direct"], ..DUAL })?;
    let (far, web) = (bed.workload(0, "far")?, bed.workload(1, "web")?);
    bed.apply(PRESERVING)?;
    let node = bed.nodes[1].clone();
    // A running agent would put back whatever is deleted.
    bed.stop(&node, Signal::KILL)?;
    let ours = || {
        node.shell("for f in -4 -6; do ip $f rule; ip $f route show table all; done | grep -E '10\\.[34]|fd|74' | sort")
    };
    let before = ours()?;
    assert!(
        ["unreachable 10.32.0.0/12", "unreachable fd", "dev eth0", "lookup 747"]
            .iter()
            .all(|part| before.contains(part)),
        "{before}"
    );

    node.shell("ip route add 192.0.2.0/24 dev eth0; ip route add unreachable 192.0.3.0/24; ip rule add pref 9 from 192.0.2.1 lookup 9")?;
    let [v4, v6] = node.addresses[..] else { unreachable!() };
    // With a read-only /sys, it does not wait for udev.
    let script = "mount -o remount,bind,ro /sys; mkdir -p /run/systemd/network /run/dbus; dbus-daemon --system --nopidfile
                  /usr/lib/systemd/systemd-networkd & echo started >/run/started; wait";
    let machine = Machine::start(&node, &[&"sh", &"-ec", &script], "networkd.log")?;
    let network =
        format!("[Match]\nName=eth0\n[Address]\nAddress={v4}/16\nBroadcast=no\n[Address]\nAddress={v6}/64\n");
    let run = |line: &str| node.namespace.run(&mut machine.shell(line)?, b"");
    // The file comes second: without udev, a link is otherwise configured before its routes have been read.
    eventually(|| run("test -e /run/started && networkctl reload"))?;
    std::fs::write(machine.file("/run/systemd/network/eth0.network")?, network)?;
    run("networkctl reload")?;
    eventually(|| node.shell("! { ip route; ip rule; } | grep 192.0"))?;
    assert_eq!(ours()?, before);
    await_path(&far, &web)
}
