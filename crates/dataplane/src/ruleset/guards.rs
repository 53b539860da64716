//! Drops packets with forged addresses, and tunnel packets that do not come from a peer.

use ipnet::IpNet;
use rustix::process::geteuid;
use selvedge_model::{DNS_PORT, Family, HINT_PORT, HINT_PREFIX, MESH_PORT, Protocol, WIREGUARD_PORT};
use selvedge_netlink::nftables::{
    Field::{Destination, Source},
    Ip, Rule,
    Verdict::{Accept, Drop, Goto, Jump, Return},
};
use selvedge_plan::{EncryptionMode, Local};

use super::{Chain, Stack, chain, loopback};
use crate::{
    Options,
    schema::{Set, ip},
    tunnel::{Tunnel, wireguard},
};

const UDP_PAYLOAD: u32 = 8;
const TCP_FLAGS: u32 = 13;
const SYN_ACK: u8 = 0x12;

/// The rules for each hook.
#[derive(Default)]
pub(super) struct Guards {
    /// These run before conntrack, as do the `output` rules.
    pub prerouting: Vec<Rule>,
    pub input: Option<Rule>,
    pub forward: Option<Rule>,
    pub output: Vec<Rule>,
    /// For the output hook, after conntrack.
    pub tracked_output: Vec<Rule>,
    /// The chains that the rules above jump to.
    pub inner: Vec<Chain>,
}

impl Guards {
    pub fn new(local: &Local, options: &Options, stacks: &[Stack]) -> Self {
        let of_stacks = stacks.iter().flat_map(Stack::guard);
        let Some(config) = &local.overlay else {
            return Self { prerouting: of_stacks.collect(), ..Self::default() };
        };
        let underlay = Family::of(config.address);
        let peers = Set::Peers.name(underlay);
        let tunnel = Tunnel::of(&local.network);
        let outer = || tunnel.match_outer_packets(Rule::on(ip(underlay)));
        let dns_zones = || stacks.iter().filter_map(Stack::forget_name_server_flows);
        let untracked = |rule: Rule| (!options.track_overlay).then(|| rule.notrack().then(Accept));
        // WireGuard's packets, and the VXLAN inside them.
        let encrypted = |peer, inside: Rule| {
            let between_nodes = Rule::on(ip(underlay)).protocol(Protocol::Udp.number()).port(WIREGUARD_PORT);
            let rules = [
                between_nodes.source_port(WIREGUARD_PORT).in_set(&[peer], &peers),
                inside.protocol(Protocol::Udp.number()).port(tunnel.port()),
            ];
            rules.into_iter().filter(|_| config.encryption != EncryptionMode::Off).filter_map(untracked)
        };
        let closed = || {
            (local.network.capabilities.closed_vni)
                .map(|vni| tunnel.match_vni(Rule::default(), vni).then(Drop))
        };

        // A workload may send only from the addresses that are routed to its link: its own, and those of a site whose gateway
        // it is. Its neighbour entries are permanent, so it needs no link-local traffic, and cannot pose as a router.
        let from = |net: IpNet| Rule::on(ip(Family::of(net.addr()))).within(Source, net);
        let own = config.subnets.iter().map(|own| from(own.net()).then(Accept));
        // The reverse-path check passes these on any link.
        let on_link = ["0.0.0.0/8", "::/127", "fe80::/10"].into_iter().flat_map(str::parse);
        let routed = local.families.iter().map(|&family| Rule::on(ip(family)).then(Accept));
        let from_workload = [Rule::default().fails_reverse_path().then(Drop), to_loopback().then(Drop)]
            .into_iter()
            .chain(dns_zones())
            .chain(own)
            .chain(on_link.map(|net| from(net).then(Drop)))
            .chain(routed)
            .chain([Rule::default().then(Drop)]);
        // Hints are not tracked, so that a service that publishes the same port does not translate them. The port alone would
        // also match the replies to a masqueraded client that happens to call from it.
        let hints = config.subnets.iter().map(|own| {
            Rule::on(ip(own.family()))
                .within(Destination, own.gateway().into())
                .protocol(Protocol::Udp.number())
                .port(HINT_PORT)
                .transport_bytes(UDP_PAYLOAD, &HINT_PREFIX[..8])
                .notrack()
        });
        let guard =
            [Rule::default().arrived_on_any(options.workload_links).then(Goto("from_workload".into()))]
                .into_iter()
                .chain(untracked(outer().in_set(&[Source], &peers)))
                .chain(encrypted(Source, Rule::default().arrived_on(wireguard::NAME)))
                .chain(closed())
                .chain(of_stacks)
                .chain(hints)
                .chain(stacks.iter().map(|stack| stack.record_entry_node(underlay)));
        let from_gateways = |chain: &'static str| {
            config.subnets.iter().map(move |own| from(own.gateway().into()).then(Jump(chain.into())))
        };
        let from_gateway = stacks.iter().flat_map(Stack::notice_name_server_refusals);
        // A tunnel datagram forged by a workload would be masqueraded to this node's address, which peers trust. One that
        // stays among workloads is their own business.
        let to_workloads = stacks.iter().flat_map(|stack| {
            let to_workload = || stack.workload(Destination);
            [
                to_workload().leaving_by_any(tunnel.links()),
                to_workload().leaving_by_any(options.workload_links),
            ]
        });
        let forwarded_datagram =
            to_workloads.map(|rule| rule.then(Return)).chain([Rule::default().then(Drop)]);
        Self {
            prerouting: guard.collect(),
            // This runs after translation, so that no service can deliver an outsider's datagram to the tunnel.
            input: Some(outer().not_in_set(&[Source], &peers).then(Drop)),
            forward: Some(tunnel.match_outer_packets(Rule::default()).then(Jump("forwarded_tunnel".into()))),
            output: untracked(outer())
                .into_iter()
                .chain(encrypted(Destination, Rule::default().leaving_by(wireguard::NAME)))
                .chain(closed())
                .chain(dns_zones())
                .chain(from_gateways("from_gateway"))
                .collect(),
            tracked_output: from_gateways("as_agent").collect(),
            inner: vec![
                chain("from_workload", from_workload),
                chain("from_gateway", from_gateway),
                chain("as_agent", impersonations(local)),
                chain("forwarded_tunnel", forwarded_datagram),
            ],
        }
    }
}

/// While the agent is not running, any user could bind its ports and answer in its name. A client that only happens to call
/// from one of them is let through.
fn impersonations(local: &Local) -> impl Iterator<Item = Rule> {
    let from = |protocol: Protocol, port| Rule::default().protocol(protocol.number()).source_port(port);
    let accepting = |port| from(Protocol::Tcp, port).transport_byte_is(TCP_FLAGS, SYN_ACK, SYN_ACK);
    let mut rules = vec![
        from(Protocol::Udp, HINT_PORT).transport_bytes(UDP_PAYLOAD, &HINT_PREFIX[..8]),
        accepting(MESH_PORT),
    ];
    if local.network.capabilities.name_servers {
        rules.extend([from(Protocol::Udp, DNS_PORT).reply(true), accepting(DNS_PORT)]);
    }
    rules.into_iter().map(|rule| rule.not_from_user(geteuid().as_raw()).then(Drop))
}

fn to_loopback() -> Rule {
    Rule::on(Ip::V4).within(Destination, loopback(Family::V4))
}

impl Stack {
    fn guard(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        // The source address decides whether a client is inside the cluster, so outsiders must not use a workload's.
        // Where other software routes those addresses too, they may arrive on any link, and only the host's own
        // reverse-path filter applies, unless they would be arriving in the clear.
        if self.capabilities.exclusive_ranges || self.capabilities.encrypts {
            let claimed = self
                .rule()
                .not_arrived_on_any(self.tunnel.links())
                .in_set(&[Source], &self.set(Set::Workloads));
            rules.push(claimed.fails_reverse_path().then(Drop));
        }
        if self.family == Family::V4 {
            // Destination NAT runs before the kernel's martian check, and would expose a port that is published on
            // 127.0.0.1. With `route_localnet` on, the kernel does not check at all.
            let from_loopback = self.rule().within(Source, loopback(Family::V4));
            rules.extend([to_loopback(), from_loopback].map(|rule| rule.not_arrived_on("lo").then(Drop)));
        }
        rules
    }
}
