//! Compares the firewall reader's verdict for each kind of rule with what the kernel does to real connections.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use selvedge_firewall::{Connection, InputPolicy, Packet, Path, Reader};
use selvedge_lab::{Host, Responder};
use selvedge_model::{
    FlowMatch, InterfaceName,
    Protocol::{self, Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, IO_TIMEOUT, Setup},
    list,
};

pub fn tests() -> Vec<Test> {
    list![
        nftables_rules_are_read_as_the_kernel_applies_them["nft"],
        iptables_nft_rules_are_read_as_the_kernel_applies_them["iptables-nft", "ipset"],
        iptables_legacy_rules_are_read_as_the_kernel_applies_them["iptables-legacy", "ipset"],
    ]
}

const PORTS: [(Protocol, u16); 4] = [(Tcp, 80), (Tcp, 81), (Tcp, 443), (Udp, 80)];

/// A host with a process on each of the [`PORTS`], and a client with two addresses of each family.
struct Fixture {
    host: Host,
    client: Host,
    sources: Vec<IpAddr>,
    _responder: Responder,
    _bed: Bed,
}

impl Fixture {
    fn new(env: TestEnv) -> Result<Self> {
        let mut bed = Bed::new(env, Setup { nodes: 0, ..DUAL })?;
        let host = bed.lab.add_host("host")?;
        let client = bed.client.clone();
        let sources = ["198.18.7.1", "198.18.8.200", "2001:db8::7:1", "2001:db8::8:200"];
        for source in sources {
            client.shell(&format!(
                "ip address add {source} dev eth0 {}",
                if source.contains(':') { "nodad" } else { "" }
            ))?;
        }
        // ICMP errors are the expected replies here, so their rate limit is disabled.
        host.shell("cd /proc/sys/net; echo 0 >ipv4/icmp_ratemask; echo >ipv6/icmp/ratemask")?;
        let sources = sources.into_iter().map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self {
            _responder: Responder::start(&host.namespace, "host", &PORTS)?,
            host,
            client,
            sources,
            _bed: bed,
        })
    }

    /// The rules must reject rather than drop, TCP with a reset, so that no call has to time out. `round` makes the
    /// source ports unique.
    fn compare(&self, round: usize) -> Result<()> {
        let ruleset = self.host.namespace.enter(|| Reader::open()?.read())?;
        let policy = InputPolicy::new(&ruleset)?;
        let calls =
            self.sources.iter().flat_map(|&source| PORTS.map(|(protocol, port)| (source, protocol, port)));
        for (index, (source, protocol, port)) in calls.enumerate() {
            let packet = Packet {
                source,
                destination: self.host.addresses[usize::from(source.is_ipv6())],
                protocol,
                source_port: (if index % 2 == 0 { 20_000 } else { 25_000 } + 16 * round + index) as u16,
                port,
                in_interface: "eth0".into(),
                out_interface: String::new(),
            };
            let (from, to) =
                (SocketAddr::new(source, packet.source_port), SocketAddr::new(packet.destination, port));
            let call = || selvedge_lab::Connection::open(protocol, Some(from), to, IO_TIMEOUT)?.round_trip();
            let is_rejected = match self.client.namespace.enter(call) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => true,
                answer => answer.map(|_| false).with_context(|| format!("{packet:?}"))?,
            };
            let paths = ruleset.input_paths(&packet, Connection::NEW);
            let is_blocked = policy.filter().blocked.iter().any(|flows| blocks(flows, &packet));
            ensure!(
                !paths.iter().any(Path::is_uncertain),
                "it is not understood for {packet:?}: {ruleset:x?}"
            );
            ensure!(
                [is_blocked, paths.iter().any(Path::is_dropped)] == [is_rejected; 2],
                "rejected by the kernel: {is_rejected}, and not so by the reader: {packet:?} in {ruleset:x?}"
            );
        }
        Ok(())
    }
}

fn blocks(flows: &FlowMatch, packet: &Packet) -> bool {
    let names = |name: &InterfaceName| match name {
        InterfaceName::Exact(name) => packet.in_interface == *name,
        InterfaceName::Prefix(prefix) => packet.in_interface.starts_with(prefix),
    };
    flows.protocol == Some(packet.protocol)
        && flows.interface.as_ref().is_none_or(names)
        && !flows.except_interfaces.iter().any(names)
        && flows.sources.iter().any(|range| range.contains(&packet.source))
        && flows.destinations.iter().any(|range| range.contains(&packet.destination))
        && flows.source_ports.iter().any(|range| range.contains(&packet.source_port))
        && flows.ports.iter().any(|range| range.contains(&packet.port))
}

const NFT_OBJECTS: &str = r#"
    set hosts { type ipv4_addr; elements = { 198.18.7.1, 192.0.2.1 }; }
    set networks { type ipv6_addr; flags interval; elements = { 2001:db8::8:0/112, 2001:db8::9:0/112, ff00::/8 }; }
    set empty { type inet_service; }
    set pairs { type ipv4_addr . inet_proto . inet_service; elements = { 198.18.7.1 . tcp . 80, 198.18.8.200 . udp . 80 }; }
    set ranges { type ipv4_addr . inet_service; flags interval; elements = { 198.18.8.0/24 . 81-500 }; }
    set links { type ifname; flags interval; elements = { "et*", "wg0" }; }
    set seen { type ipv4_addr; flags dynamic; }
    counter total { }
    chain refuse { counter; meta l4proto tcp reject with tcp reset; reject; }
    chain nothing { }
    chain web { tcp dport 80 return; tcp dport 81 accept; udp dport 80 goto refuse; }
"#;

const NFT_RULES: &[&str] = &[
    "tcp dport 80 jump refuse",
    "tcp dport != 80 reject with tcp reset",
    "th dport > 80 jump refuse",
    "tcp dport < 81 jump refuse; udp dport >= 80 udp dport <= 80 jump refuse",
    "tcp dport { 22, 81-443 } jump refuse",
    "tcp dport != { 80, 443 } jump refuse",
    "tcp dport != 81-442 tcp sport 24000-30000 jump refuse",
    "meta l4proto { udp, sctp } jump refuse",
    "ip protocol udp jump refuse; ip6 nexthdr tcp jump refuse",
    "meta nfproto ipv6 jump refuse",
    "meta protocol ip jump refuse",
    "ip saddr 198.18.7.0/24 jump refuse; ip6 saddr 2001:db8::8:0/112 jump refuse",
    "ip saddr 198.18.8.128/25 jump refuse; ip6 saddr != 2001:db8::7:0/117 jump refuse",
    "ip saddr 198.18.7.2-198.18.9.0 ip daddr 198.18.0.0/23 jump refuse",
    "ip saddr 198.18.7.1 ip daddr $host jump refuse",
    "ip saddr @hosts jump refuse; ip6 saddr @networks jump refuse",
    "ip saddr != @hosts jump refuse; ip6 saddr != @networks jump refuse",
    "tcp dport @empty accept; udp dport != @empty accept; jump refuse",
    "ip saddr . meta l4proto . th dport @pairs jump refuse",
    "ip saddr . tcp dport @ranges jump refuse",
    "ip saddr . tcp dport != @ranges jump refuse",
    "iifname . tcp dport { \"eth0\" . 80, \"eth1\" . 81 } jump refuse",
    "iifname \"eth0\" tcp dport 80 jump refuse; iifname \"eth\" jump refuse; iifname != \"eth*\" jump refuse",
    "iifname \"e*\" iifname != \"eth1\" tcp dport 81 jump refuse",
    "iifname @links udp dport 80 jump refuse; iifname { \"lo\", \"eth0\" } tcp dport 80 jump refuse",
    "iif \"eth0\" tcp dport 80 jump refuse; iif != { \"lo\", \"eth0\" } jump refuse; oifname \"eth0\" jump refuse",
    "jump web; tcp dport 80-81 jump refuse",
    "tcp dport 81 goto nothing; goto web; jump refuse",
    "tcp dport 80 return; jump refuse",
    "tcp dport vmap { 80 : accept, 81 : jump nothing, 400-500 : goto nothing }; jump refuse",
    "th dport vmap { 81 : accept, * : jump refuse }",
    "ip saddr . tcp dport vmap { 198.18.7.1 . 80 : goto refuse }; iifname vmap { \"eth0\" : jump web }",
    "ct state vmap { invalid : drop, new : jump web, untracked : drop }",
    "ct state { invalid, untracked } accept; ct state != new accept; ct status dnat accept; tcp dport 80 jump refuse",
    "ct state new,untracked ct direction original tcp dport 81 jump refuse",
    "meta l4proto tcp ct original proto-dst 80 jump refuse; ct original ip saddr 198.18.7.1 jump refuse",
    "tcp flags & (fin|syn|rst|ack) != syn drop; tcp flags syn / syn,ack tcp dport 81 jump refuse",
    "tcp flags == 0 drop; ip frag-off & 0x1fff != 0 drop; exthdr frag exists drop; rt type 0 drop; tcp dport 80 jump refuse",
    "fib daddr type != local drop; fib saddr type local drop; fib daddr type { local, broadcast } tcp dport 80 jump refuse",
    "meta pkttype { broadcast, multicast } accept; meta pkttype host udp dport 80 jump refuse",
    "meta mark 1 accept; ct mark & 0x10 != 0 accept; meta mark set ct mark; meta mark 0 tcp dport 80 jump refuse",
    "limit rate 1/minute counter; counter name total; add @seen { ip saddr }; tcp dport 80 jump refuse",
];

fn nftables_rules_are_read_as_the_kernel_applies_them(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    for (round, rules) in NFT_RULES.iter().enumerate() {
        let file = format!(
            "flush ruleset; define host = {}
             table inet host {{ {NFT_OBJECTS}
               chain early {{ type filter hook prerouting priority 10; fib saddr . iif oif missing ip saddr 0.0.0.0/0 drop; }}
               chain input {{ type filter hook input priority 0; ct state established accept; meta l4proto 58 accept; {rules}; }}
             }}",
            fixture.host.addresses[0]
        );
        let loaded =
            fixture.host.namespace.run(fixture.host.command("nft").args(["-f", "-"]), file.as_bytes());
        loaded.and_then(|_| fixture.compare(round)).context(*rules)?;
    }
    Ok(())
}

const IP_SETS: &str = "
    create hosts4 hash:ip netmask 24\n add hosts4 198.18.7.0
    create hosts6 hash:ip family inet6\n add hosts6 2001:db8::7:1
    create nets4 hash:net\n add nets4 198.18.0.0/16\n add nets4 198.18.7.0/24 nomatch
    create nets6 hash:net family inet6\n add nets6 2001:db8::8:0/112
    create pairs4 hash:net,port\n add pairs4 198.18.8.0/24,udp:80\n add pairs4 198.18.7.1,tcp:81
    create pairs6 hash:ip,port family inet6\n add pairs6 2001:db8::7:1,tcp:443
    create links4 hash:net,iface\n add links4 198.18.7.0/24,eth0\n add links4 198.18.8.0/24,eth1
    create links6 hash:net,iface family inet6\n add links6 2001:db8::8:0/112,eth0
    create ports bitmap:port range 1-1024\n add ports 80
    create both list:set\n add both hosts4\n add both nets6
";

/// `@` stands for 4 or 6, and `NEAR` and `FAR` for networks with the client's first and second address.
const IPTABLES_RULES: &[&[&str]] = &[
    &["-p tcp --dport 80 -j refuse"],
    &["-p tcp ! --dport 81:443 -j refuse", "-p udp --sport 24000: -j refuse"],
    &["! -p tcp -j refuse", "-p tcp ! --sport 24000:30000 -m comment --comment text -j refuse"],
    &["-s NEAR -j refuse"],
    &["! -s NEAR ! -d FAR -p tcp -j refuse"],
    &[
        "-i eth0 -p udp -j refuse",
        "-i eth -j refuse",
        "! -i eth+ -j refuse",
        "-i e+ -p tcp --dport 81 -j refuse",
    ],
    &["-p tcp -m multiport --dports 22,81:100,443 -j refuse"],
    &[
        "-p tcp -m multiport ! --ports 81,24000:30000 -j refuse",
        "-p udp -m multiport --sports 1:65000 -j refuse",
    ],
    &["-p tcp --tcp-flags ALL NONE -j DROP", "-p tcp ! --syn -j DROP", "-p tcp --syn --dport 80 -j refuse"],
    &["-m conntrack --ctstate INVALID,DNAT,UNTRACKED -j ACCEPT", "-p tcp -m state --state NEW -j refuse"],
    &[
        "-m conntrack ! --ctstate NEW -j ACCEPT",
        "-m conntrack --ctproto tcp --ctorigdstport 81:500 --ctorigsrc FAR -j refuse",
    ],
    &[
        "-m conntrack --ctdir REPLY -j ACCEPT",
        "-m conntrack --ctdir ORIGINAL ! --ctstatus ASSURED -p udp -j refuse",
    ],
    &["-m iprange --src-range RANGE -p tcp -j refuse", "-m iprange ! --src-range RANGE -p udp -j refuse"],
    &[
        "-m addrtype ! --dst-type LOCAL -j DROP",
        "-m addrtype --src-type LOCAL -j DROP",
        "-m addrtype --dst-type LOCAL -p udp -j refuse",
    ],
    &["-m pkttype --pkt-type multicast -j ACCEPT", "-m pkttype --pkt-type unicast -p udp -j refuse"],
    &[
        "-m mark --mark 1 -j ACCEPT",
        "-m connmark --mark 2/2 -j ACCEPT",
        "-m mark ! --mark 1 -p udp -j refuse",
    ],
    &["-p tcp", "-m limit --limit 1/min -j NFLOG", "-p udp -m recent --set -j refuse"],
    &["-j web", "-p tcp --dport 80:81 -j refuse"],
    &["-p tcp --dport 443 -g nothing", "-s FAR -g web", "-j refuse"],
    &["-p udp -j RETURN", "-j nothing", "-j refuse"],
    &["-m set --match-set hosts@ src -j refuse"],
    &["-m set ! --match-set nets@ src -j refuse"],
    &["-m set --match-set pairs@ src,dst -j refuse", "-m set --match-set pairs@ src -j refuse"],
    &["-m set --match-set links@ src,src -j refuse", "-m set --match-set ports dst -j refuse"],
    &["-m set --match-set both src -j refuse"],
];

fn iptables_nft_rules_are_read_as_the_kernel_applies_them(env: TestEnv) -> Result<()> {
    compare_iptables(env, "nft")
}

fn iptables_legacy_rules_are_read_as_the_kernel_applies_them(env: TestEnv) -> Result<()> {
    compare_iptables(env, "legacy")
}

fn compare_iptables(env: TestEnv, backend: &str) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let host = &fixture.host;
    host.namespace.run(host.command("ipset").arg("restore"), IP_SETS.as_bytes())?;
    let families = [
        ("iptables", ["4", "198.18.7.0/25", "198.18.8.0/24", "198.18.7.0-198.18.8.199"]),
        ("ip6tables", ["6", "2001:db8::7:0/113", "2001:db8::8:0/112", "2001:db8::7:0-2001:db8::8:1ff"]),
    ];
    for (round, rules) in IPTABLES_RULES.iter().enumerate() {
        for (program, values) in families {
            let mut file = format!(
                "*filter\n:web -\n:nothing -\n:refuse -\n-A refuse -p tcp -j REJECT --reject-with tcp-reset\n-A refuse -j REJECT\n\
                 -A web -p tcp --dport 80 -j RETURN\n-A web -p tcp --dport 81 -j ACCEPT\n\
                 -A web -p udp -j refuse\n-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT\n-A INPUT -p 58 -j ACCEPT\n\
                 -A INPUT {}\nCOMMIT\n",
                rules.join("\n-A INPUT ")
            );
            for (name, value) in ["@", "NEAR", "FAR", "RANGE"].into_iter().zip(values) {
                file = file.replace(name, value);
            }
            let mut restore = host.command(format!("{program}-{backend}-restore"));
            restore.env("XTABLES_LOCKFILE", host.path("xtables.lock"));
            host.namespace.run(&mut restore, file.as_bytes()).context(file)?;
        }
        fixture.compare(round).with_context(|| format!("{rules:?}"))?;
    }
    Ok(())
}
