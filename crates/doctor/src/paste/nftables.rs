//! `nft list ruleset`, whole or in fragments.

use super::{
    Line,
    damage::Damage,
    firewall::{Action, FirewallRule, protocol, set_mark, translate},
    words::is_unclosed,
};
use crate::facts::{Location, Owner, Tool};

const FAMILIES: [&str; 6] = ["ip", "ip6", "inet", "bridge", "arp", "netdev"];

pub fn read<'a>(_: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    Some(match words {
        ["table", family, _, "{"] if FAMILIES.contains(family) => Line::Table(Tool::Nftables),
        ["chain", name, "{"] => Line::Chain(Tool::Nftables, name),
        ["set" | "map", _, "{"] | ["type", _, "hook", ..] => Line::Other(Tool::Nftables),
        // An element of kube-proxy's map `no-endpoint-services`.
        [.., ":", "goto", chain] | [.., ":", "goto", chain, "}"] if chain.starts_with("reject-chain") => {
            let (address, name, port) = words.windows(5).find_map(|key| match *key {
                [address, ".", name, ".", port] => Some((address, name, port)),
                _ => None,
            })?;
            let mut rule = FirewallRule { protocol: protocol(name)?, ..FirewallRule::default() };
            rule.match_destination(address);
            rule.match_ports([port]);
            FirewallRule { action: Action::RejectForNoEndpoints, ..rule }.into_line(Tool::Nftables)
        }
        // nft cannot always translate the rules of iptables-nft.
        [.., "xt", "target", "\"DNAT\"" | "\"MARK\""] => Line::Damaged(Tool::Nftables, Damage::Untranslated),
        ["ip" | "ip6", "saddr" | "daddr" | "protocol" | "nexthdr", ..]
        | ["tcp" | "udp" | "sctp" | "th", "dport" | "sport" | "flags", ..]
        | ["meta", "l4proto" | "mark" | "nfproto", ..]
        | ["ct", "state" | "status" | "mark", ..]
        | ["iifname" | "oifname" | "iif" | "oif" | "fib", _, ..]
        | ["counter", "packets", ..]
        | ["jump" | "goto", _] => parse_rule(words)
            .filter(|_| !words.iter().any(|word| is_unclosed(word)))
            .map_or(Line::Incomplete(Tool::Nftables), |rule| rule.into_line(Tool::Nftables)),
        _ => return None,
    })
}

/// None if the rule is incomplete.
fn parse_rule<'a>(mut words: &[&'a str]) -> Option<FirewallRule<'a>> {
    let mut rule = FirewallRule::default();
    loop {
        let used = match words {
            [] => return Some(rule),
            ["jump" | "goto"]
            | ["meta", "mark", "set"]
            | ["dnat"]
            | ["dnat", "to" | "ip" | "ip6"]
            | ["dnat", "ip" | "ip6", "to"] => return None,
            ["ct", "status", rest @ ..] => {
                rule.has_other_matches = true;
                2 + rest
                    .iter()
                    .take_while(|word| ["!", "!=", "&", "==", "dnat", "snat"].contains(word))
                    .count()
            }
            ["jump" | "goto", chain, ..] => {
                return Some(FirewallRule { action: Action::SendTo(Owner::Chain(chain)), ..rule });
            }
            ["dnat", "to", value, rest @ ..] | ["dnat", "ip" | "ip6", "to", value, rest @ ..] => {
                let is_expression = rest.first().is_some_and(|word| *word != "comment");
                let action = if is_expression { Action::Other } else { translate(value)? };
                return Some(FirewallRule { action, ..rule });
            }
            ["meta", "mark", "set", value, ..] => {
                return Some(FirewallRule { action: set_mark(value).unwrap_or(Action::Other), ..rule });
            }
            ["accept" | "drop" | "reject" | "return" | "masquerade" | "snat" | "dnat" | "vmap", ..] => {
                return Some(FirewallRule { action: Action::Other, ..rule });
            }
            ["counter", "packets", _, "bytes", _, ..] => 5,
            // Docker excludes packets from the bridge itself from its published ports.
            ["iifname", "!=", _, ..] | ["meta", "l4proto", "tcp" | "udp" | "sctp", ..] => 3,
            ["ip6", "saddr", "!=", "fe80::/10", ..] => 4,
            ["counter", ..] => 1,
            ["ip" | "ip6", "daddr", address, ..] if !address.starts_with(['!', '@', '{', '.']) => {
                rule.match_destination(address);
                3
            }
            [name @ ("tcp" | "udp" | "sctp"), "dport", rest @ ..] if !rest.is_empty() => {
                let count = if rest[0] == "{" { rest.iter().position(|word| *word == "}")? + 1 } else { 1 };
                rule.protocol = protocol(name)?;
                rule.match_ports(rest[..count].iter().map(|port| port.trim_end_matches(',')));
                2 + count
            }
            _ => {
                rule.has_other_matches = true;
                1
            }
        };
        words = &words[used..];
    }
}
