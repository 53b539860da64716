//! `selvedge doctor` on live nodes, and on the output of the real tools. `crates/doctor/tests` covers pasted text.

use std::{fs, net::Ipv4Addr};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Daemon, Host, call, eventually};
use selvedge_model::Protocol::Tcp;

use super::CommandOutput;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, NO_REPLY_TIMEOUT, PLAIN, Setup, at},
    flow_log::has_words,
    input_firewall::frontends::Mounts,
    list,
};

pub fn tests() -> Vec<Test> {
    list![
        each_fault_of_a_node_is_found_and_fixed["nft", "iptables-legacy"],
        status_and_doctor_follow_jumps_and_agree["iptables-nft", "nft"],
        a_loss_that_no_rule_shows_is_found_by_packets["ip"],
        the_second_family_is_probed_both_ways["ip"],
        a_firewall_that_the_agent_cannot_evaluate_is_not_called_healthy["nft"],
        a_stale_flow_of_open_vswitch_is_deleted["ovs-vswitchd"],
        a_firewall_is_mended_as_doctor_says["ufw", "unshare", "nsenter"],
        portmaps_rules_are_read_and_the_stale_one_is_deleted["iptables-nft", "nft", "/usr/lib/cni/portmap"],
        a_node_without_selvedge_is_examined_and_left_as_it_was["nft", "iptables-legacy", "flock"],
        a_bridge_is_known_by_its_ports_and_ranked_by_its_route["ip"],
        every_form_of_iptables_is_read["iptables-legacy", "iptables-nft"],
        the_real_neighbours_and_forwarding_entries_are_read["ip", "nft"],
    ]
}

/// Uses a private lock file, because the default one is shared by the whole machine.
const DOCTOR: &str = "XTABLES_LOCKFILE=$SELVEDGE_STATE_DIR.lock selvedge doctor --watch 1s";

fn doctor_on(node: &Host) -> impl Fn(i32, &[&str]) -> Result<CommandOutput> {
    |code, words| CommandOutput::on(node, "selvedge doctor --watch 0s")?.expect(code, words)
}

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
        &[
            "kernel features; IP forwarding; firewall rules; address ranges; MTU; conntrack",
            "real packets",
            "healthy",
        ],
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
        doctor("", 1, &[words, "packets do not reach other nodes from this node's workloads"])?;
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
    node.shell("ip link set eth0 mtu 1500; ip link set rival mtu 1500; ip link delete lan; ip link add flannel.1 type bridge")?;
    doctor("-o json", 1, &["rival has an MTU", "flanneld is not running"])?
        .run_fixes(|line| node.shell(line))?;
    doctor("", 0, &["healthy"])?;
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
        let status = node.selvedge(["status"], b"")?;
        ensure!(status.contains(words) && status.contains("unhealthy"), "{words:?} is not in {status}");
        run("doctor --watch 0s -o json")?.expect(1, &[words])
    };
    let both_are_quiet = || {
        near.tcp((far.addresses[0], 80))?;
        let status = node.selvedge(["status"], b"")?;
        ensure!(status.contains("none reported") && !status.contains("unhealthy"), "{status}");
        run("doctor --watch 0s")?.expect(0, &["healthy"])
    };

    node.shell("iptables-nft -N allowed; iptables-nft -A FORWARD -j allowed; iptables-nft -P FORWARD DROP")?;
    both_say("chain FORWARD of table ip filter drops forwarded packets by default")?;
    node.shell("for side in s d; do iptables-nft -A allowed -$side 10.32.0.0/12 -j ACCEPT; done")?;
    both_are_quiet()?;

    node.shell("iptables-nft -I allowed -o selvedge0 -j REJECT")?;
    both_say("chain allowed of table ip filter drops packets of the cluster")?
        .run_fixes(|line| node.shell(line))?;
    both_are_quiet()?;
    node.shell("iptables-nft -C allowed -o selvedge0 -j REJECT; iptables-nft -F FORWARD; iptables-nft -A FORWARD -j allowed")?;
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
    doctor("", 2, &["no packet was sent, because neither Selvedge nor Swarm runs"])?;
    assert_eq!(state()?, before);
    doctor("--range 198.18.0.0/15", 1, &["the cluster's range 198.18.0.0/15 overlaps"])?;

    host.shell("iptables-legacy -w -t nat -N KUBE-SERVICES; iptables-legacy -w -t nat -A KUBE-SERVICES -j RETURN; ip link add docker0 up type bridge; ip address add 198.18.0.200/25 dev docker0")?;
    let lock = format!("{}.lock", host.path("state").display());
    let _holder = Daemon::start(&host, host.command("flock").args([&lock, "sleep", "600"]), "flock.log")?;
    let words = [
        "kube-proxy is not running, but has left rules or links behind",
        "198.18.0.128/25 of docker0 overlaps 198.18.0.0/16",
        "MTU: no default route shows which link carries the packets of docker0",
        "the xtables lock was held 100 % of the time, most of all by flock",
    ];
    eventually(|| doctor("", 1, &words))?;
    host.shell("nft add table ip kube-proxy; ip link add kube-ipvs0 type bridge")?;
    doctor("-o json", 1, &[])?.run_fixes(|line| host.shell(line))?;
    ensure!(!doctor("", 1, &[])?.text.contains("has left rules"));
    Ok(())
}

fn a_bridge_is_known_by_its_ports_and_ranked_by_its_route(env: TestEnv) -> Result<()> {
    let host = Bed::new(env, Setup { nodes: 0, ..PLAIN })?.client;
    let doctor = doctor_on(&host);
    host.shell("ip link set eth0 mtu 1400; ip route add default dev eth0")?;
    host.shell(
        "ip link add shop up type bridge; ip link add port up master shop type veth; ip link set veth0 up",
    )?;
    eventually(|| host.shell("ip link show shop | grep 'state UP'"))?;
    doctor(2, &[])?;
    host.shell("ip address add 172.30.0.1/24 dev shop")?;
    doctor(1, &["shop has an MTU of 1500, and eth0 carries only 1400"])?;
    host.shell("ip link set port mtu 9000; ip link set shop mtu 9000")?;
    doctor(2, &[])?;

    host.shell("ip link add later up type bridge; ip address add 172.30.0.2/24 dev later")?;
    doctor(1, &["routes to both shop and later; the first wins"])?;
    host.shell("ip link set shop down; ip link set shop up; ip route get 172.30.0.9 | grep later")?;
    doctor(1, &["routes to both later and shop; the first wins"]).map(drop)
}

fn a_loss_that_no_rule_shows_is_found_by_packets(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    let doctor = doctor_on(node);
    doctor(0, &["no workload runs here", "healthy"])?;
    let near = bed.workload(0, "near")?;
    eventually(|| doctor(0, &["real packets", "healthy"]))?;
    ensure!(!node.selvedge(["flows", "--cluster"], b"")?.contains("near"), "the probes are listed as flows");

    node.selvedge(["pause", "1h"], b"")?;
    let address = near.addresses[0];
    for (rule, words) in [
        (format!("from {address} ipproto tcp dport 1-30000"), "packets do not reach other nodes from"),
        (
            format!("to {address} ipproto tcp dport 1-30000"),
            "packets do not reach this node's workloads from other",
        ),
    ] {
        node.shell(&format!("ip rule add priority 1 {rule} blackhole"))?;
        doctor(1, &[words, "on node1", "1 finding"])?;
        node.shell("ip rule delete priority 1")?;
    }

    // A policy that denies the probes is no fault, but then they show nothing.
    node.selvedge(["pause", "0s"], b"")?;
    bed.apply("{closed: {ports: [80], allow_from: [], allow_to: []}}")?;
    let _closed = bed.workload(1, "closed")?;
    eventually(|| {
        CommandOutput::on(&bed.nodes[1], "selvedge doctor --watch 0s")?
            .expect(2, &["network policy allows no probe"])
    })
    .map(drop)
}

fn the_second_family_is_probed_both_ways(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let node = &bed.nodes[0];
    let near = bed.workload(0, "near")?;
    let doctor = doctor_on(node);
    eventually(|| doctor(0, &["healthy"]))?;
    node.selvedge(["pause", "1h"], b"")?;
    for (side, words) in [("from", "other nodes from this node's"), ("to", "this node's workloads from")] {
        let rule = format!("{side} {} ipproto tcp dport 1-30000", near.addresses[1]);
        node.shell(&format!("ip -6 rule add priority 1 {rule} blackhole"))?;
        doctor(1, &[&format!("packets do not reach {words}"), "1 finding"])?;
        node.shell("ip -6 rule delete priority 1")?;
    }
    Ok(())
}

fn a_firewall_that_the_agent_cannot_evaluate_is_not_called_healthy(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    let doctor = doctor_on(node);
    let address = |index: u32| Ipv4Addr::from_bits(0x6440_0000 + 2 * index);
    let exempt = Vec::from_iter((0..20_001).map(|index| format!("{0} . {0}", address(index))));
    let table = format!(
        "table ip site {{ chain c {{ type nat hook postrouting priority 0; ip saddr . ip daddr {{ {} }} accept; masquerade; }}; }}",
        exempt.join(",")
    );
    node.namespace.run(node.command("nft").args(["-f", "-"]), table.as_bytes())?;
    eventually(|| {
        has_words(&node.selvedge(["status"], b"")?, &["firewall unchecked", "more than 20000 exemptions"])
    })?;
    doctor(2, &["the agent cannot evaluate the host's firewall"])?;
    node.shell("nft delete table ip site")?;
    eventually(|| doctor(0, &["healthy"])).map(drop)
}

fn a_stale_flow_of_open_vswitch_is_deleted(env: TestEnv) -> Result<()> {
    let host = Bed::new(env, Setup { nodes: 0, ..PLAIN })?.client;
    let directory = host.path("").display().to_string();
    let setup = format!("cd {directory}; export OVS_RUNDIR=$PWD OVS_LOGDIR=$PWD OVS_DBDIR=$PWD");
    let shell = |line: &str| host.shell(&format!("{setup}; {line}"));
    shell(
        "ovsdb-tool create conf.db /usr/share/openvswitch/vswitch.ovsschema
        ovsdb-server --detach --no-chdir --pidfile --remote=punix:db.sock conf.db
        ovs-vswitchd --detach --no-chdir --pidfile --enable-dummy=override --disable-system
        ovs-vsctl add-br br-int",
    )?;
    for (group, priority) in [(1, 200), (2, 210)] {
        shell(&format!(
            "ovs-ofctl -O OpenFlow15 add-group br-int 'group_id={group},type=select,bucket=actions=resubmit(,42)'
            ovs-ofctl -O OpenFlow15 add-flow br-int table=41,priority={priority},tcp,reg4=0x10000/0x70000,nw_dst=10.96.0.1,tp_dst=443,actions=group:{group}"
        ))?;
    }
    let listings = "ovs-ofctl -O OpenFlow15 dump-flows br-int; ovs-ofctl -O OpenFlow15 dump-groups br-int";
    let examine = || {
        CommandOutput::with_shell(
            shell,
            &format!("({listings}) | {} doctor - -o json", host.program().display()),
        )
    };
    examine()?.expect(1, &["10.96.0.1:443/tcp has flows to more than one group"])?.run_fixes(shell)?;
    examine()?.expect(0, &[])?;
    has_words(&shell(listings)?, &["actions=group:1"])
}

fn a_firewall_is_mended_as_doctor_says(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    let (near, far) = (bed.workload(0, "near")?, bed.workload(1, "far")?);
    let ufw = Mounts::with_ufw(node)?;
    ufw.shell("ufw allow from 198.18.0.0/15; ufw --force enable")?;
    let doctor = |code, words: &[&str]| {
        eventually(|| CommandOutput::on(node, "selvedge doctor --watch 0s -o json")?.expect(code, words))
    };
    for (damage, words) in [
        ("true", "drops forwarded packets by default"),
        ("ufw route prepend deny from 10.0.0.0/8", "chain ufw-user-forward of"),
    ] {
        ufw.shell(damage)?;
        doctor(1, &[words, "ufw route"])?.run_fixes(|line| ufw.shell(line))?;
        near.tcp((far.addresses[0], 80))?;
        far.tcp((near.addresses[0], 80))?;
        doctor(0, &["healthy"])?;
        ufw.shell("ufw route delete allow from 10.32.0.0/12; ufw route delete allow to 10.32.0.0/12")?;
    }
    Ok(())
}

fn portmaps_rules_are_read_and_the_stale_one_is_deleted(env: TestEnv) -> Result<()> {
    let host = Bed::new(env, Setup { nodes: 0, ..PLAIN })?.client;
    let publish = |container: &str, address: &str| {
        let configuration = serde_json::json!({
            "cniVersion": "0.4.0", "name": "pods", "type": "portmap",
            "runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]},
            "prevResult": {
                "interfaces": [{"name": "eth0", "sandbox": "/none"}],
                "ips": [{"version": "4", "address": format!("{address}/24"), "interface": 0}],
            },
        });
        let variables =
            format!("CNI_COMMAND=ADD CNI_CONTAINERID={container} CNI_NETNS=/none CNI_IFNAME=eth0 CNI_PATH=/");
        host.shell(&format!("echo '{configuration}' | {variables} /usr/lib/cni/portmap"))
    };
    let examine = |listing: &str, code, words: &[&str]| {
        CommandOutput::on(&host, &format!("{listing} 2>/dev/null | selvedge doctor - -o json"))?
            .expect(code, words)
    };
    let listings =
        ["iptables-save", "iptables -t nat -S", "iptables -t nat -nL", "iptables -t nat -nvL --line-numbers"];
    publish("old", "10.88.0.7")?;
    listings.iter().try_for_each(|listing| examine(listing, 0, &["\"unread\": []"]).map(drop))?;
    publish("new", "10.88.0.5")?;
    let found = ["8080/tcp has two owners, 10.88.0.7:80 and 10.88.0.5:80; the first wins"];
    listings.iter().try_for_each(|listing| examine(listing, 1, &found).map(drop))?;
    examine(listings[0], 1, &[])?.run_fixes(|line| host.shell(line))?;
    let rules = host.shell("iptables-save | grep 'j DNAT'")?;
    ensure!(rules.lines().count() == 1 && rules.contains("10.88.0.5"), "{rules}");
    examine(listings[0], 0, &[]).map(drop)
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
                "cd {}/{}; ip neigh >neighbours; bridge fdb >fdb; ip -d address >addresses; ip route >routes; nft list ruleset >rules",
                saved.display(),
                node.name
            ))?;
        }
        CommandOutput::on(&bed.client, &format!("cd {}; selvedge doctor node0 node1 node2", saved.display()))?
            .expect(code, words)
    };
    let healthy =
        examine(0, &["6 neighbours", "6 remote MACs", "one owner for an address; forwarding entries"])?;
    ensure!(!healthy.text.contains("Unparsed"), "{}", healthy.text);
    bed.nodes[0].selvedge(["pause", "1h"], b"")?;
    bed.nodes[0].shell("ip neigh replace 10.32.1.1 lladdr 0e:00:00:00:00:09 dev selvedge0 nud permanent")?;
    let stale = "10.32.1.1 has a neighbour entry for 0e:00:00:00:00:09 on node0, but its MAC on node1 is";
    examine(1, &[stale, "1 finding"])?;
    CommandOutput::on(&bed.client, &format!("selvedge doctor {}/* -o json", saved.display()))?
        .run_fixes(|line| bed.nodes[0].shell(line))?;
    examine(0, &[])?;
    bed.nodes[0].shell("bridge fdb replace 0e:00:0a:20:01:00 dev selvedge0 dst 198.18.9.9; bridge fdb del 0e:00:0a:20:02:00 dev selvedge0")?;
    examine(
        1,
        &[
            "198.18.9.9 on node0",
            "10.32.2.1 (0e:00:0a:20:02:00) has no forwarding entry on node0",
            "2 findings",
        ],
    )
    .map(drop)
}
