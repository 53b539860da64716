//! The fixed rules of network policy, which lead a connection's first packet to the [class](super::policy_class) of each
//! of its ends. A table has them only while the cluster has a policy.
//!
//! They run in the forward and input hooks, so they see the destination after translation and the source before it. What
//! the node itself sends passes neither hook on its way to a workload, and so is exempt.
//!
//! The two directions are in separate base chains, so that `accept` ends only one of them. If egress jumped to ingress
//! instead, the kernel would validate all ingress rules once for each egress rule.

use selvedge_model::{Family, Protocol, Subnet, policy::Direction};
use selvedge_netlink::nftables::{
    Field::{self, Destination, OriginalDestination, Source},
    Ip, Rule,
    Verdict::{Accept, Drop, Goto, Jump},
};
use selvedge_plan::Local;

use super::{
    Chain, chain,
    flows::{self, Fate},
};
use crate::{
    allocations::POLICY_LOG_GROUP,
    schema::{Set, ip},
};

const MIDSTREAM: &str = "policy_midstream";
const CUT: &str = "policy_cut";

/// The chain in which a direction starts. Emptying it turns that direction off.
pub fn entry_chain(direction: Direction) -> String {
    format!("policy_{direction}")
}

/// The chain that counts and drops what a direction denies.
pub fn denied_chain(direction: Direction) -> String {
    format!("policy_{direction}_denied")
}

/// The fields that hold the subject's address and the peer's.
pub(super) fn subject_and_peer(direction: Direction) -> (Field, Field) {
    match direction {
        Direction::Ingress => (Destination, Source),
        Direction::Egress => (Source, Destination),
    }
}

/// Adds the condition that this node has translated the connection from an address that is not a virtual one.
pub(super) fn published(rule: Rule, family: Family, services: &[Subnet]) -> Rule {
    let ranges = services.iter().filter(|range| range.family() == family);
    ranges.fold(rule.translated(true), |rule, range| rule.not_within(OriginalDestination, range.net()))
}

/// Must be the last rule of its base chain. Invalid and untracked packets are judged too, each by itself.
pub(super) fn enter(rule: Rule, direction: Direction) -> Rule {
    rule.not_established().then(Goto(entry_chain(direction)))
}

/// Each chain comes after those that it jumps to.
pub(super) fn chains(local: &Local) -> Vec<Chain> {
    let only_logs = local.network.capabilities.policy_only_logs;
    let mut chains = if only_logs { Vec::new() } else { midstream_chains(local).into() };
    for direction in Direction::BOTH {
        let denied = Rule::default().count();
        let denied = if only_logs { denied.log(POLICY_LOG_GROUP).then(Accept) } else { denied.then(Drop) };
        chains.push(chain(denied_chain(direction), [flows::record(Fate::Denied), denied]));

        let mut rules = Vec::new();
        if local.network.capabilities.coexists_with_pod_network && local.families.contains(&Family::V6) {
            rules.extend(neighbour_discovery().map(|rule| rule.then(Accept)));
        }
        if direction == Direction::Egress {
            for server in local.network.name_servers() {
                let query = Rule::on(ip(Family::of(server))).within(OriginalDestination, server.into());
                rules.push(query.translated(true).then(Accept));
            }
            rules.extend(
                midstream().into_iter().filter(|_| !only_logs).map(|rule| rule.then(Jump(MIDSTREAM.into()))),
            );
        }
        let (subject, _) = subject_and_peer(direction);
        for &family in &local.families {
            rules.push(Rule::on(ip(family)).verdict_from(&[subject], &Set::Subjects(direction).name(family)));
        }
        // Every known workload has an element. So one that is being attached is closed from the moment its link exists.
        for subnet in local.overlay.iter().flat_map(|config| &config.subnets) {
            let unknown = Rule::on(ip(subnet.family())).within(subject, subnet.net());
            rules.push(unknown.then(Goto(denied_chain(direction))));
        }
        chains.push(chain(entry_chain(direction), rules));
    }
    chains
}

/// Pods that another network has attached are on a bridge, and must find each other and the node. A routed packet never
/// has the hop limit 255.
fn neighbour_discovery() -> [Rule; 2] {
    const ICMPV6: u8 = 58;
    const SOLICITATION: u8 = 135;
    const ADVERTISEMENT: u8 = 136;
    [SOLICITATION, ADVERTISEMENT]
        .map(|kind| Rule::on(Ip::V6).protocol(ICMPV6).transport_bytes(0, &[kind]).hop_limit(255))
}

/// Matches a packet that conntrack takes for a new connection although it opens none: TCP without SYN, or SCTP without
/// INIT.
fn midstream() -> [Rule; 2] {
    const SYN: u8 = 2;
    const INIT: u8 = 1;
    [(Protocol::Tcp, 13, SYN, SYN), (Protocol::Sctp, 12, u8::MAX, INIT)].map(
        |(protocol, offset, mask, opening)| {
            Rule::default()
                .protocol(protocol.number())
                .transport_byte_differs(offset, mask, opening)
                .new_flow()
        },
    )
}

/// A connection is [revoked](crate::revocation) by deleting its conntrack entry. The server's next packet would then
/// start a new entry in the opposite direction, which policy might allow, and the connection would go on.
fn midstream_chains(local: &Local) -> [Chain; 2] {
    let of_isolated = local.families.iter().flat_map(|&family| {
        [Source, Destination].map(|end| {
            Rule::on(ip(family)).in_set(&[end], &Set::Isolated.name(family)).then(Goto(CUT.into()))
        })
    });
    let cut = [Rule::default().protocol(Protocol::Tcp.number()).reset(), Rule::default().then(Drop)];
    [chain(CUT, cut), chain(MIDSTREAM, of_isolated)]
}
