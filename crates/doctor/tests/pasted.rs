//! Tests the doctor on pasted output. `recorded/` is from Open vSwitch 3.1. The cluster tests cover the real output of
//! the other tools.

use proptest::prelude::*;
use selvedge_doctor::{Report, Text, examine};

const OVS_HEALTHY: &str = include_str!("recorded/ovs-healthy.txt");
const OVS_BROKEN: &str = include_str!("recorded/ovs-broken.txt");

fn report(text: &str) -> Report {
    examine(&[Text::new("paste", "", text.as_bytes())])
}

fn found(text: &str) -> Vec<String> {
    report(text).findings.into_iter().map(|finding| finding.summary).collect()
}

#[track_caller]
fn assert_healthy(text: &str) {
    let report = report(text);
    assert!(report.findings.is_empty() && !report.checked.is_empty(), "{report:#?}\n{text}");
}

fn rule(port: u16, mark: u32) -> String {
    format!(
        "MARK       tcp  --  anywhere             anywhere             tcp dpt:{port} MARK set {mark:#x}\n"
    )
}

/// Each backend is the last byte of its address, and its weight.
fn ipvs(services: &[(u32, &[(u8, u8)])]) -> String {
    let backends =
        |all: &[(u8, u8)]| {
            String::from_iter(all.iter().map(|(host, weight)| {
                format!("  -> 10.255.0.{host}:0   Masq    {weight}      0          0\n")
            }))
        };
    let services =
        String::from_iter(services.iter().map(|(mark, all)| format!("FWM  {mark} rr\n{}", backends(all))));
    format!(
        "IP Virtual Server version 1.2.1 (size=4096)\nProt LocalAddress:Port Scheduler Flags\n  -> RemoteAddress:Port Forward Weight ActiveConn InActConn\n{services}"
    )
}

fn endpoint(name: &str, id: &str, address: &str) -> String {
    let mac = address.rsplit('.').next().unwrap();
    format!(
        "\"{id}\": {{\n  \"Name\": \"{name}\",\n  \"EndpointID\": \"{id}\",\n  \"MacAddress\": \"02:42:0a:ff:00:{mac:0>2}\",\n  \"IPv4Address\": \"{address}/16\",\n  \"IPv6Address\": \"\"\n}},\n"
    )
}

const SHOP: &str = "k3h5m1p0q8rs   shop   replicated   2/2   shop:4   *:9000->80/tcp\n";

fn two_owners() -> String {
    format!(
        "Port 9000 has said \"No route to host\" since noon.\n\n```\n[root@edge7 ~]# docker service ls | grep shop\n{SHOP}\
         [root@edge7 ~]# nsenter --net=/var/run/docker/netns/ingress_sbox bash\n[root@edge7 ~]# iptables -t mangle -L | grep 9000\n{}{}```\n\
         and this is what is behind them\n[root@edge7 ~]# ipvsadm\n{}",
        rule(9000, 0x2f1),
        rule(9000, 0x33c),
        ipvs(&[(0x2f1, &[(5, 1), (6, 1)]), (0x33c, &[(77, 1)])])
            .replace("10.255.0.77", "ip-10-255-0-77.eu-west-1.com")
            .replace("com:0", "com"),
    )
}

#[test]
fn two_owners_are_found_among_prompts_and_prose() {
    let report = report(&two_owners());
    let [finding] = &report.findings[..] else { panic!("{report:#?}") };
    assert_eq!(
        finding.summary,
        "9000/tcp on edge7 has 2 marks; the later, 0x33c (828), wins; it has 1 backend (10.255.0.77), and shop has 2 tasks"
    );
    assert_eq!(Vec::from_iter(finding.evidence.iter().flat_map(|evidence| evidence.line)), [8, 9, 19, 20, 5]);
    assert_eq!(
        finding.fix[1..],
        [
            "nsenter --net=/var/run/docker/netns/ingress_sbox iptables -t mangle -D PREROUTING -p tcp --dport 9000 -j MARK --set-mark 0x33c"
        ]
    );
    assert_eq!(report.unread[0].lines, [(1, 1), (11, 11)]);
}

#[test]
fn terminal_and_mail_formatting_is_ignored() {
    let plain = two_owners();
    let expected = found(&two_owners());
    let each_line =
        |change: &dyn Fn(&str) -> String| String::from_iter(plain.lines().map(|line| change(line) + "\n"));
    let texts = [
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace("  ", "\t"),
        plain.replace(' ', "\u{a0}"),
        plain.replace("9000 ", "\x1b[01;31m\x1b[K9000\x1b[m\x1b[K "),
        each_line(&|line| format!("> {line}")),
        each_line(&|line| format!("    {line}  \n")),
    ];
    for text in &texts {
        assert_eq!(found(text), expected, "{text}");
    }
    let wide = Vec::from_iter(format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(
        examine(&[Text::decode("paste".into(), String::new(), &wide).unwrap()]).findings[0].summary,
        expected[0]
    );
}

#[test]
fn marks_from_other_nodes_namespaces_or_times_do_not_conflict() {
    let (one, other) =
        (rule(9000, 300) + &ipvs(&[(300, &[(5, 1)])]), rule(9000, 301) + &ipvs(&[(301, &[(5, 1)])]));
    for between in ["\nnode2:\n", "After a restart:\n", "root@b:~# iptables -t mangle -L | grep 9000\n", ""] {
        assert_healthy(&format!("{one}{between}{other}"));
    }
    assert_healthy(&format!("a1: {}b2: {}", rule(9000, 300), rule(9000, 301)));
    let chain = "Chain PREROUTING (policy ACCEPT)\n";
    assert_healthy(&format!("{chain}{}{chain}{}", rule(9000, 300), rule(9000, 301)));
    assert_healthy(&format!("{chain}{}Chain OUTPUT (policy ACCEPT)\n{}", rule(9000, 300), rule(9000, 301)));
    assert_healthy(&rule(9000, 300).repeat(2));
    let enter = |sandbox, command| format!("$ nsenter --net=/var/run/docker/netns/{sandbox} {command}\n");
    assert_healthy(
        &[
            enter("ingress_sbox", "iptables -t mangle -L"),
            rule(9000, 300),
            enter("lb_abcdef123", "ipvsadm -ln"),
            ipvs(&[]),
        ]
        .concat(),
    );
}

#[test]
fn a_missing_ipvs_service_is_reported_only_from_a_complete_table() {
    let rule = rule(9000, 300);
    let others = ipvs(&[(301, &[(5, 1)])]);
    assert_eq!(
        found(&format!("{rule}{others}")),
        ["the mark of 9000/tcp, 0x12c (300), has no service in IPVS"]
    );
    assert_eq!(
        found(&format!("{rule}{}", ipvs(&[(300, &[(5, 0)])]))),
        ["the mark of 9000/tcp, 0x12c (300), leads to no backend that has weight"]
    );
    for part in [
        format!("# ipvsadm -ln | head -5\n{others}"),
        format!("# ipvsadm -ln -f 301\n{others}"),
        format!("{others}...\n"),
        "FWM  300 rr\nFWM  301 rr\n".into(),
    ] {
        assert_healthy(&format!("{rule}{part}"));
    }
    assert_healthy(&format!("{}{others}", self::rule(9000, 1)));
}

#[test]
fn a_port_without_a_mark_is_found() {
    let listing = |filter| {
        format!("{SHOP}# iptables -t mangle -L{filter}\n{}{}", rule(9001, 300), ipvs(&[(300, &[(5, 1)])]))
    };
    assert_eq!(found(&listing("")), ["9000/tcp of shop has no mark"]);
    assert_healthy(&listing(" | grep 9001"));
    assert_healthy(&listing("").replace("2/2", "0/0"));
}

#[test]
fn one_address_on_two_nodes_is_found_in_fragments() {
    let node = |heading: &str, id: &str, host: u8| {
        format!(
            "{heading}\n{}{}",
            endpoint("ingress-endpoint", id, &format!("10.255.0.{host}")),
            endpoint("gateway_ingress-sbox", &format!("g{id}"), "172.18.0.2").replace("0a:ff", "ac:12")
        )
    };
    let expected = "10.255.0.9 has two owners: ingress-endpoint on w1 and ingress-endpoint on w3, both with MAC 02:42:0a:ff:00:09";
    for heading in [
        "NAME",
        "NAME:",
        "### NAME",
        "On node NAME (broken):",
        "**NAME**",
        "--- NAME ---",
        "me@NAME:~$ docker network inspect -f x | grep -A6 sbox",
    ] {
        let heading = |name| heading.replace("NAME", name);
        let paste = |third| {
            [node(&heading("w1"), "a", 9), node(&heading("w2"), "b", 8), node(&heading("w3"), "c", third)]
                .concat()
        };
        let only = |text: String, keys: &[&str]| {
            String::from_iter(
                text.split_inclusive('\n')
                    .filter(|line| !line.contains(['"', '}']) || keys.iter().any(|key| line.contains(key))),
            )
        };
        for text in [paste(9), only(paste(9), &["Name", "Address"]), paste(9).replace("\n  ", " ")] {
            assert_eq!(
                Vec::from_iter(found(&text).iter().map(|summary| summary.replace(" of network x", ""))),
                [expected],
                "{text}"
            );
        }
        assert_eq!(found(&only(paste(9), &["IPv4"])).len(), 1);
        for text in [paste(7), only(paste(7), &["IPv4"])] {
            assert_healthy(&text);
        }
    }
    assert_healthy(&[node("w1:", "a", 9), node("w1:", "a", 9), node("w1:", "after-a-restart", 9)].concat());
}

#[test]
fn node_local_networks_may_repeat_addresses() {
    let network = |node: &str, scope: &str, driver: &str| {
        let endpoint = endpoint("db", node, "10.9.0.2");
        format!(
            "{node}:\n[{{\"Name\": \"back\", \"Id\": \"1\", \"Scope\": \"{scope}\", \"Driver\": \"{driver}\", \"Containers\": {{{endpoint}}}, \"Labels\": {{\"Scope\": \"x\"}}}}]\n"
        )
    };
    for (scope, driver, count) in [("local", "bridge", 0), ("swarm", "bridge", 0), ("swarm", "overlay", 1)] {
        assert_eq!(found(&(network("n1", scope, driver) + &network("n2", scope, driver))).len(), count);
    }
}

#[test]
fn weight_on_a_stopping_task_is_found_from_each_kind_of_listing() {
    let tasks = "ID NAME IMAGE NODE DESIRED STATE CURRENT STATE ERROR PORTS\nnewtask00001 shop.1 shop:5 w1 Running Running 5 seconds ago\n\
                 oldtask00001  \\_ shop.1 shop:4 w2 Shutdown Running 2 days ago\n";
    let known = tasks.to_owned() + &endpoint("shop.1.oldtask00001aaaaaaaaaaaaa", "old", "10.255.0.5");
    let table = |weight| ipvs(&[(300, &[(5, weight), (6, 1), (7, 1)])]);
    assert_eq!(
        found(&(known.clone() + &table(1))),
        ["10.255.0.5 has weight 1, and its task, shop.1, is stopping"]
    );
    assert_healthy(&(known + &table(0)));

    assert_eq!(
        found(&format!("w1:\n{}w2:\n{}", table(0), table(1))),
        ["10.255.0.5 has weight 1 on w2, and it has none on w1, so its task is stopping"]
    );
    assert_healthy(&format!("w1:\n{}{}w2:\n{}", table(1), table(0), table(0)));

    assert_eq!(
        found(&[SHOP, &rule(9000, 300), &table(1)].concat()),
        ["9000/tcp leads to 3 backends with weight, and shop has 2 replicas"]
    );
    assert_healthy(&[&SHOP.replace("2/2", "3/2"), &rule(9000, 300), &table(1)].map(String::as_str).concat());
}

#[test]
fn a_host_port_is_translated_to_one_place() {
    let rule = |chain: &str, at: &str, to: u8| {
        format!(
            "-A {chain} {at}! -i docker0 -p tcp -m tcp --dport 80 -j DNAT --to-destination 172.17.0.{to}:80\n"
        )
    };
    assert_eq!(
        found(&(rule("DOCKER", "", 2) + &rule("DOCKER", "", 3))),
        ["80/tcp has two owners, 172.17.0.2:80 and 172.17.0.3:80; the first wins"]
    );
    assert_healthy(
        &(rule("DOCKER", "-d 192.0.2.1/32 ", 2)
            + &rule("DOCKER", "-d 192.0.2.2/32 ", 3)
            + &rule("MINE", "", 4)
            + &rule("YOURS", "", 5)),
    );
}

#[test]
fn flows_lead_to_groups_that_exist() {
    assert_healthy(OVS_HEALTHY);
    assert!(report(OVS_HEALTHY).unread.is_empty() && report(OVS_BROKEN).unread.is_empty());
    let expected = [
        "10.96.0.1:443/tcp has flows to more than one group; the one of priority 210, to group 3, wins",
        "the flow for 10.96.0.10:53/udp leads to group 2, which has no usable bucket",
    ];
    assert_eq!(found(OVS_BROKEN), expected);
    let without = |start: &str| {
        String::from_iter(OVS_HEALTHY.split_inclusive('\n').filter(|line| !line.starts_with(start)))
    };
    assert_eq!(
        found(&without(" group_id=1")),
        ["the flow for 10.96.0.1:443/tcp leads to group 1, which does not exist"]
    );
    assert!(report(&without(" group_id")).findings[0].effect.starts_with("every service is down"));
    assert_healthy(&without(" group_id=1").replace("dump-groups br-int", "dump-groups br-int | tail -2"));
}

#[test]
fn unrecognised_input_is_never_healthy() {
    for text in
        ["", "Help, it is all broken!\n", "{}\n", "$ ipvsadm -ln\nCan't initialize ipvs\n", "a: b\nFWM\n-A\n"]
    {
        assert!(report(text).read.is_empty(), "{text}");
    }
    let alone = report(SHOP);
    assert!(alone.checked.is_empty() && !alone.read.is_empty());
}

#[test]
fn remarks_hide_no_fault() {
    let saved =
        |mark| format!("-A PREROUTING -p tcp -m tcp --dport 9000 -j MARK --set-xmark {mark}/0xffffffff");
    for text in [
        rule(9000, 300) + &rule(9000, 301).replace('\n', "   <-- stale"),
        rule(9000, 300) + "(about 300 other rules)\n" + &rule(9000, 301),
        format!("{}\n{} this one", saved("0x12c"), saved("0x12d")),
    ] {
        assert_eq!(found(&text), ["9000/tcp has 2 marks; the later, 0x12d (301), wins"], "{text}");
    }
    assert_healthy(&OVS_HEALTHY.replace(" group_id=3", "and then there is this one\n group_id=3"));
}

#[test]
fn a_command_that_failed_or_ran_elsewhere_is_no_empty_table() {
    let marks = format!(
        "$ nsenter --net=/var/run/docker/netns/ingress_sbox iptables -t mangle -L\n{}",
        rule(9000, 300)
    );
    let inside = "$ nsenter --net=/var/run/docker/netns/ingress_sbox ipvsadm -ln";
    for rest in [
        format!("{inside}\nnsenter: failed to execute ipvsadm\n"),
        format!("{inside} | wc -l\n"),
        format!("{inside} >table.txt\n"),
        format!("{inside} --stats\n{}FWM  300   5  30  25  1800  2200\n", ipvs(&[])),
        format!("$ ipvsadm -ln\n{}", ipvs(&[])),
    ] {
        assert_healthy(&(marks.clone() + &rest));
    }
    assert_eq!(found(&format!("{marks}{inside} | cat\n{}", ipvs(&[]))).len(), 1);
}

#[test]
fn the_delete_command_has_a_caveat_unless_the_rule_is_provably_stale() {
    let has_caveat = |rest: String| {
        report(&[rule(9000, 300), rule(9000, 301), rest].concat()).findings[0].fix[0].starts_with('#')
    };
    let table = ipvs(&[(300, &[(5, 1), (6, 1)]), (301, &[(7, 1), (8, 1), (9, 1)])]);
    assert!(has_caveat(table.clone() + SHOP) && has_caveat(table + &SHOP.replace("2/2", "2/3")));
    assert!(has_caveat(format!("# ipvsadm -ln -f 300\n{}", ipvs(&[(300, &[(5, 0)])]))));
    assert!(!has_caveat(ipvs(&[(300, &[(5, 1)])])));
}

#[test]
fn nodes_are_told_apart_however_they_are_named() {
    let table = |weight| ipvs(&[(300, &[(5, weight), (6, 1)])]);
    let expected = ["10.255.0.5 has weight 1 on node-2, and it has none on node-1, so its task is stopping"];
    for heading in [
        "NAME:~# ipvsadm -ln",
        "$ ssh -i key.pem root@NAME sudo ipvsadm -ln",
        "NAME | CHANGED | rc=0 >>",
        "NAME:",
    ] {
        let [one, other] = ["node-1", "node-2"].map(|name| heading.replace("NAME", name));
        assert_eq!(found(&format!("{one}\n{}{other}\n{}", table(0), table(1))), expected, "{heading}");
    }
    let files = [("all/node-1.txt", 0), ("all/node-2-ipvs.txt", 1)]
        .map(|(name, weight)| Text::new(name, "all", table(weight).as_bytes()));
    assert_eq!(examine(&files).findings[0].summary, expected[0]);

    let own = |id| endpoint("ingress-endpoint", id, "10.255.0.9");
    assert_eq!(found(&format!("w1:\n{}And this is what the third shows\n{}", own("a"), own("b"))).len(), 1);
    assert_healthy(&format!(
        "$ for h in a b; do ssh $h iptables -t mangle -L | grep 9000; done\n{}{}",
        rule(9000, 300),
        rule(9000, 301)
    ));
    assert_healthy(
        &[300, 301].map(|mark| ipvs(&[(mark, &[(5, 1)])]) + &rule(9000, mark)).join("After a restart:\n"),
    );
}

#[test]
fn names_are_shell_quoted_in_commands() {
    let text =
        format!("{}{}{}", SHOP.replace("shop   rep", "a;reboot   rep"), rule(9000, 300), ipvs(&[(300, &[])]));
    assert_eq!(report(&text).findings[0].fix, ["docker service update --force 'a;reboot'"]);
}

proptest! {
    /// Pieces of real output, cut anywhere and joined at random.
    #[test]
    fn fuzz(pieces in prop::collection::vec((any::<prop::sample::Index>(), 0..400_usize, "[\n\"{}\\[\\]:,é|0-9 \\\\-]{0,3}"), 0..30)) {
        let json = r#"[{"Name":"ingress","Scope":"swarm","Services":{"shop":{"VIP":"10.255.0.3","Ports":["Target: 80, Publish: 9000"],"LocalLBIndex":753,"Tasks":[{"Name":"shop.1.oldtask00001aaaaaaaaaaaaa","EndpointIP":"10.255.0.5","Info":{"Host IP":"192.0.2.1"}}]}}}]"#;
        let rest = "\n02:42:0a:ff:00:05 dev vxlan0 dst 192.0.2.2 self permanent\n10.255.0.5 dev vxlan0 lladdr 02:42:0a:ff:00:05 PERMANENT\n\
                    oldtask00001 shop.1 shop:4 w2 Shutdown Running 2 days ago\n-a -f 753 -r 10.255.0.5:0 -m -w 1\n";
        let all = [&two_owners(), OVS_BROKEN, json, rest, &endpoint("ingress-endpoint", "a", "10.255.0.5")].concat();
        let piece = |(start, len, glue): (prop::sample::Index, usize, String)| all[start.index(all.len())..].chars().take(len).chain(glue.chars()).collect::<String>();
        let text = String::from_iter(pieces.into_iter().map(piece));
        for evidence in report(&text).findings.iter().flat_map(|finding| &finding.evidence) {
            prop_assert!(evidence.line.is_some_and(|line| (1..=text.lines().count()).contains(&line)));
        }
    }
}
