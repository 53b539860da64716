//! `selvedge doctor` on live nodes, and on the output of the real tools. `crates/doctor/tests` covers pasted text.

use std::fs;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Daemon, call, eventually};
use selvedge_model::Protocol::Tcp;

use super::CommandOutput;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, NO_REPLY_TIMEOUT, PLAIN, Setup, at},
    list,
};

pub fn tests() -> Vec<Test> {
    list![
        each_fault_of_a_node_is_found_and_fixed["nft", "iptables-legacy"],
        status_and_doctor_follow_jumps_and_agree["iptables-nft", "nft"],
        a_node_without_selvedge_is_examined_and_left_as_it_was["nft", "iptables-legacy", "flock"],
        every_form_of_iptables_is_read["iptables-legacy", "iptables-nft"],
        the_real_neighbours_and_forwarding_entries_are_read["ip"],
    ]
}

/// Uses a private lock file, because the default one is shared by the whole machine.
const DOCTOR: &str = "XTABLES_LOCKFILE=$SELVEDGE_STATE_DIR.lock selvedge doctor --watch 1s";

fn each_fault_of_a_node_is_found_and_fixed(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let node = bed.nodes[0].clone();
    let near = bed.workload(0, "near")?;
    let far = bed.workload(1, "far")?;
    let doctor = |flags: &str, code, words: &[&str]| {
        CommandOutput::on(&node, &format!("{DOCTOR} {flags}"))?.expect(code, words)
    };
    doctor(
        "",
        0,
        &["kernel features; IP forwarding; firewall rules; address ranges; MTU; conntrack", "healthy"],
    )?;

    node.selvedge(["pause", "1h"], b"")?;
    let wall = |name: &str, rest: &str| {
        format!(
            "nft 'add table inet {name}; add chain inet {name} c {{ type filter hook forward priority 0; {rest}; }}'"
        )
    };
    let faults = [
        ("echo 0 >/proc/sys/net/ipv4/ip_forward".into(), "the node does not forward IPv4"),
        (wall("one", "policy drop"), "chain c of table inet one drops forwarded packets by default"),
        (wall("last", "counter reject"), "chain c of table inet last drops forwarded packets by default"),
        (
            "iptables-legacy -w -A FORWARD -j DROP".into(),
            "chain FORWARD of iptables-legacy drops forwarded packets by default",
        ),
        (wall("two", "ip saddr 10.32.0.0/12 drop"), "chain c of table inet two drops packets of the cluster"),
    ];
    for (damage, words) in faults {
        node.shell(&damage)?;
        let call = near.namespace().enter(|| call(Tcp, at(&far.addresses, 80), NO_REPLY_TIMEOUT));
        ensure!(call.is_err(), "`{damage}` does no harm");
        doctor("", 1, &[words, "1 finding"])?;
        doctor("-o json", 1, &[])?.run_fixes(|line| node.shell(line))?;
        near.tcp((far.addresses[0], 80))?;
    }
    node.shell("ip link set eth0 mtu 1400; ip link add rival type vxlan id 9 dstport 9; ip link set rival up mtu 1450")?;
    node.shell("ip link add lan up type bridge; ip address add 10.48.7.1/24 dev lan")?;
    doctor(
        "",
        1,
        &[
            "rival has an MTU of 1450, and eth0 carries only 1350",
            "the cluster's range 10.48.0.0/16 overlaps 10.48.7.0/24 on lan",
        ],
    )?;
    bed.stop(&node, Signal::TERM)?;
    doctor("", 1, &["Selvedge's table is in the kernel, and no agent runs"]).map(drop)
}

fn status_and_doctor_follow_jumps_and_agree(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    let near = bed.workload(0, "near")?;
    let far = bed.workload(1, "far")?;
    // With an empty PATH, neither command can rely on an external program to read the rules.
    let run = |line: &str| {
        CommandOutput::on(node, &format!("PATH=/nonexistent {} {line}", node.program().display()))
    };
    let both_say = |words: &str| {
        ensure!(node.selvedge(["status"], b"")?.contains(words), "`status` does not say {words:?}");
        run("doctor --watch 0s -o json")?.expect(1, &[words])
    };
    let both_are_quiet = || {
        near.tcp((far.addresses[0], 80))?;
        ensure!(node.selvedge(["status"], b"")?.contains("none reported"));
        run("doctor --watch 0s")?.expect(0, &["healthy"])
    };

    node.shell("iptables-nft -N allowed; iptables-nft -A FORWARD -j allowed; iptables-nft -P FORWARD DROP")?;
    both_say("chain FORWARD of table ip filter drops forwarded packets by default")?;
    node.shell("for side in s d; do iptables-nft -A allowed -$side 10.32.0.0/12 -j ACCEPT; done")?;
    both_are_quiet()?;

    node.shell("iptables-nft -I allowed -o selvedge0 -j REJECT")?;
    both_say("chain allowed of table ip filter drops packets of the cluster")?
        .run_fixes(|line| node.shell(line))?;
    node.shell("iptables-nft -F allowed; iptables-nft -A allowed -j DROP; iptables-nft -P FORWARD ACCEPT")?;
    both_say("chain FORWARD of table ip filter drops forwarded packets by default")?
        .run_fixes(|line| node.shell(line))?;
    both_are_quiet()?;
    // iptables can still read the table after it was fixed with nft.
    node.shell("iptables-nft -C FORWARD -d 10.32.0.0/12 -j ACCEPT").map(drop)
}

fn a_node_without_selvedge_is_examined_and_left_as_it_was(env: TestEnv) -> Result<()> {
    let host = Bed::new(env, Setup { nodes: 0, ..PLAIN })?.client;
    let doctor = |flags: &str, code, words: &[&str]| {
        CommandOutput::on(&host, &format!("{DOCTOR} {flags}"))?.expect(code, words)
    };
    let state = || {
        host.shell("nft list ruleset; ip -o link | cut -d' ' -f2; ip route; ip rule; cat /proc/sys/net/ipv4/ip_forward; iptables-legacy-save")
    };
    let before = state()?;
    doctor("", 0, &["Selvedge does not run on this node"])?;
    assert_eq!(state()?, before);
    doctor("--range 198.18.0.0/15", 1, &["the cluster's range 198.18.0.0/15 overlaps"])?;

    host.shell("iptables-legacy -w -t nat -N KUBE-SERVICES; iptables-legacy -w -t nat -A KUBE-SERVICES -j RETURN; ip link add docker0 up type bridge; ip address add 198.18.0.200/25 dev docker0")?;
    let lock = format!("{}.lock", host.path("state").display());
    let _holder = Daemon::start(&host, host.command("flock").args([&lock, "sleep", "600"]), "flock.log")?;
    let words = [
        "kube-proxy is not running, but has left rules or links behind",
        "on docker0",
        "the xtables lock was held 100 % of the time, most of all by flock",
    ];
    eventually(|| doctor("", 1, &words)).map(drop)
}

fn every_form_of_iptables_is_read(env: TestEnv) -> Result<()> {
    let host = Bed::new(env, Setup { nodes: 0, ..PLAIN })?.client;
    let forms = [
        "-S",
        "-L",
        "-L -n",
        "-L -v",
        "-nvL",
        "-L --line-numbers",
        "-nL --line-numbers",
        "-vL --line-numbers",
        "-nvxL --line-numbers",
    ];
    for program in ["iptables-legacy", "iptables-nft"] {
        let add = |rule: &str| host.shell(&format!("{program} -w -t mangle -A {rule}"));
        let lines = forms
            .map(|form| format!("{program} -w -t mangle {form}"))
            .into_iter()
            .chain(["", " -c"].map(|form| format!("{program}-save{form}")));
        let lines = Vec::from_iter(
            lines.flat_map(|line| [line.clone(), format!("{line} | grep -n MARK | sed 's/$/\r/'")]),
        );
        let examine = |code, words: &[&str]| {
            lines.iter().try_for_each(|line| {
                let output =
                    CommandOutput::on(&host, &format!("({line}) 2>/dev/null | selvedge doctor - -o json"))?
                        .expect(code, words)?
                        .json()?;
                ensure!(
                    output["unread"] == serde_json::json!([])
                        && output["checked"]["one_owner_for_a_port"] == 3,
                    "`{line}`: {output}"
                );
                Ok(())
            })
        };
        // None of these rules conflict. They contain no addresses, so iptables makes no DNS lookups.
        for rule in [
            "tcp --dport 80 -j MARK --set-mark 256",
            "udp --dport 80 -j MARK --set-mark 257",
            "tcp --dport 8001 -j MARK --set-mark 256",
            "tcp --dport 80 -j MARK --set-mark 0x4000/0x4000",
            "tcp --dport 80 -i eth0 -m ttl --ttl-eq 3 -j MARK --set-mark 300",
            "tcp --dport 80",
        ] {
            add(&format!("PREROUTING -p {rule}"))?;
        }
        examine(0, &[])?;
        add("PREROUTING -p tcp --dport 80 -j MARK --set-mark 423")?;
        examine(1, &["/tcp has 2 marks; the later, 0x1a7 (423), wins"])?;
    }
    Ok(())
}

fn the_real_neighbours_and_forwarding_entries_are_read(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 3, ..PLAIN })?;
    let _workload = bed.workload(0, "web")?;
    let saved = bed.client.path("saved");
    let examine = |code, words: &[&str]| {
        for node in &bed.nodes {
            fs::create_dir_all(saved.join(&node.name))?;
            node.shell(&format!(
                "cd {}/{}; ip neigh >neighbours; bridge fdb >fdb",
                saved.display(),
                node.name
            ))?;
        }
        CommandOutput::on(&bed.client, &format!("cd {}; selvedge doctor node0 node1 node2", saved.display()))?
            .expect(code, words)
            .map(drop)
    };
    examine(0, &["6 neighbours", "6 remote MACs Checked forwarding entries"])?;
    bed.nodes[0].selvedge(["pause", "1h"], b"")?;
    bed.nodes[0].shell("bridge fdb replace 0e:00:0a:20:01:00 dev selvedge0 dst 198.18.9.9; bridge fdb del 0e:00:0a:20:02:00 dev selvedge0")?;
    examine(
        1,
        &[
            "198.18.9.9 on node0",
            "10.32.2.1 (0e:00:0a:20:02:00) has no forwarding entry on node0",
            "2 findings",
        ],
    )
}
