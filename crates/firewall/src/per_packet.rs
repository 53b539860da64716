//! Finds a rule that must see every packet of a connection that the cluster forwards, such as a rate limit.
//!
//! The fast path shows the firewall about one packet of a flow each second. That is enough for a rule that treats all of
//! a flow's packets alike, but it would let the others past such a rule.

use std::{collections::HashSet, fmt};

use selvedge_model::{Family, Protocol};
use selvedge_netlink::nftables::Hook;

use crate::{Action, ChainRef, Connection, Field, Match, PerPacket, Rule, Ruleset, State};

pub struct Found<'a> {
    pub chain: ChainRef<'a>,
    pub kind: PerPacket,
}

impl fmt::Display for Found<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            PerPacket::Limit => "limits or samples",
            PerPacket::Contents => "tests the length or contents of",
            PerPacket::Queue => "has a program inspect",
        };
        write!(f, "a rule in {} {what} the packets of established connections", self.chain)
    }
}

/// What is known of some packets. Any other field may have any value.
type Known = [(Field, u128)];

/// `tunnel` is the UDP port of the overlay's outer packets, and the state that conntrack gives them.
pub fn find(ruleset: &Ruleset, (port, outer_state): (u16, State)) -> Option<Found<'_>> {
    let connection = |state, is_translated| (Field::Connection, Connection { state, is_translated }.number());
    let protocol = |protocol: Protocol| (Field::Protocol, protocol.number().into());
    let mut packets = Vec::new();
    for hook in [Hook::Prerouting, Hook::Forward, Hook::Postrouting] {
        for is_translated in [false, true] {
            let of = |inner| (hook, vec![connection(State::Established, is_translated), protocol(inner)]);
            packets.extend([Protocol::Tcp, Protocol::Udp].map(of));
        }
    }
    for (hook, is_local) in
        [(Hook::Prerouting, 1), (Hook::Input, 1), (Hook::Output, 0), (Hook::Postrouting, 0)]
    {
        let known = [connection(outer_state, false), protocol(Protocol::Udp), (Field::Port, port.into())];
        packets.push((hook, [&known[..], &[(Field::IsLocal, is_local)]].concat()));
    }
    let mut bases = packets.iter().flat_map(|(hook, known)| {
        let filters =
            [Family::V4, Family::V6].into_iter().flat_map(|family| ruleset.base_chains(family, *hook));
        let at_ingress =
            ruleset.ingress_tables.iter().filter(|_| *hook == Hook::Prerouting).flat_map(|table| {
                table
                    .chains
                    .keys()
                    .filter_map(|name| table.chain(name))
                    .filter(|chain| chain.chain.base.is_some())
            });
        filters.chain(at_ingress).map(move |base| (base, known))
    });
    let search = |(base, known): (_, &Vec<_>)| {
        Search { known, ended: HashSet::new(), entered: HashSet::new() }.chain(base).err()
    };
    bases.find_map(search)
}

struct Search<'a> {
    known: &'a Known,
    entered: HashSet<String>,
    /// The chains that no packet returns from.
    ended: HashSet<String>,
}

impl Search<'_> {
    /// Returns whether a packet may return from the chain. The error is the first rule that is found.
    fn chain<'a>(&mut self, chain: ChainRef<'a>) -> Result<bool, Found<'a>> {
        if !self.entered.insert(chain.name.into()) {
            return Ok(!self.ended.contains(chain.name));
        }
        let mut may_return = false;
        for rule in &chain.chain.rules {
            let outcome = self.matches(rule);
            if outcome == Some(false) || rule.action == Action::Continue && !rule.sets_mark {
                continue;
            }
            if let Some(kind) = rule.per_packet {
                return Err(Found { chain, kind });
            }
            let next = rule.action.chain().and_then(|name| chain.table.chain(name));
            let returns = next.map_or(Ok(rule.action == Action::Return), |next| self.chain(next))?;
            if rule.action == Action::Continue || returns && matches!(rule.action, Action::Jump(_)) {
                continue;
            }
            may_return |= returns;
            if outcome == Some(true) && !matches!(rule.action, Action::Unknown(_)) {
                self.ended.extend((!may_return).then(|| chain.name.into()));
                return Ok(may_return);
            }
        }
        Ok(true)
    }

    /// None if the rule matches some of the packets and not others.
    fn matches(&self, rule: &Rule) -> Option<bool> {
        // Such rules are for the packets that open or close a connection, which always take the slow path.
        if rule.matches_midstream == Some(false) {
            return Some(false);
        }
        let mut outcome = rule.matches_midstream.is_none().then_some(true);
        for found in &rule.matches {
            let holds = match found {
                Match::Never => rule.matches_midstream.is_none().then_some(false),
                Match::In(values) if values.fields.len() == 1 => {
                    let known = self.known.iter().find(|(field, _)| *field == values.fields[0]);
                    known.map(|&(_, value)| {
                        values.rows.iter().any(|row| row.contains(value)) != values.is_negated
                    })
                }
                Match::In(_) | Match::Unknown(_) => None,
            };
            if holds == Some(false) {
                return holds;
            }
            outcome = outcome.and(holds);
        }
        outcome
    }
}
