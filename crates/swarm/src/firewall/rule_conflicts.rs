//! Finds the operator's rules that would match other packets once Selvedge translates a port.
//!
//! Forward chains see packets after DNAT. Swarm's mesh translates them to one address on the bridge and the published
//! port, and traffic that continues to another node is hidden inside Swarm's overlay. Selvedge translates them to a
//! task's address and target port, or sends them through its overlay device, where the other node's rules see them too.
//! A rule that cannot be shown to be harmless counts as a conflict.

use std::collections::HashSet;

use selvedge_docker::firewall::{OWN_CHAIN, USER_CHAIN, is_dockers};
use selvedge_firewall::{Action, ChainRef, Connection, Field, Interval, Match, Rule, State, Values};
use selvedge_model::{Family, Protocol, Subnet};

use crate::{containers::BRIDGE, heartbeat::FirewallConflict};

/// Limits the number of conflicts, and of port ranges in each, to keep the heartbeat small.
const MAX_CONFLICTS: usize = 64;

/// The device and subnets that Selvedge's translated packets pass through.
pub struct Paths {
    pub device: &'static str,
    pub bridge: Option<Subnet>,
    pub overlay: Option<Subnet>,
}

/// A rule that a packet of a published port may meet.
struct ReachableRule<'a> {
    chain: &'a str,
    rule: &'a Rule,
    /// Whether a packet relayed from another node can reach this rule and may match it.
    is_relayed: bool,
}

pub fn find(base: ChainRef<'_>, paths: &Paths) -> Vec<FirewallConflict> {
    let reachable = reachable_rules(base, paths);
    let blocks = |rule: &Rule| rule.action == Action::Drop;
    if !reachable.iter().any(|reachable| blocks(reachable.rule)) {
        return Vec::new();
    }
    let is_conflict = |&ReachableRule { rule, is_relayed, .. }: &ReachableRule<'_>| {
        (blocks(rule) && is_relayed) || (rule.action != Action::Continue && paths.distinguishes_meshes(rule))
    };
    let mut conflicts = Vec::from_iter(
        reachable.into_iter().filter(is_conflict).take(MAX_CONFLICTS + 1).map(|found| conflict(base, &found)),
    );
    if let Some(rest) = conflicts.get_mut(MAX_CONFLICTS) {
        (rest.protocol, rest.ports) = (None, None);
    }
    conflicts
}

fn reachable_rules<'a>(base: ChainRef<'a>, paths: &Paths) -> Vec<ReachableRule<'a>> {
    let jumps_to = |rule: &Rule, chain| rule.action.chain() == Some(chain);
    let has_docker = is_dockers(base.table) && base.name == "FORWARD";
    let mut reachable = Vec::new();
    let mut seen = HashSet::new();
    let mut queue = Vec::new();
    queue.extend(has_docker.then_some((USER_CHAIN, true)));
    if !has_docker || base.chain.rules.iter().any(|rule| jumps_to(rule, USER_CHAIN)) {
        queue.push((base.name, true));
    }
    while let Some((chain, is_relayed)) = queue.pop() {
        // In FORWARD, the operator's rules are those before the jump to `DOCKER-USER`.
        let rules = base
            .table
            .rules(chain)
            .iter()
            .take_while(|rule| !ends_chain(rule) && !jumps_to(rule, USER_CHAIN));
        // While Docker creates a network, its own rules are briefly ahead of the jump to `DOCKER-USER`.
        let is_docker_rule = |rule: &Rule| {
            let enters_docker = rule.action.chain().is_some_and(|next| next.starts_with("DOCKER"));
            has_docker && chain == base.name && (enters_docker || rule.action == Action::Accept)
        };
        for rule in
            rules.filter(|rule| !jumps_to(rule, OWN_CHAIN) && !is_docker_rule(rule) && paths.may_match(rule))
        {
            let is_relayed = is_relayed && paths.may_match_relayed(rule);
            reachable.push(ReachableRule { chain, rule, is_relayed });
            queue
                .extend(rule.action.chain().map(|next| (next, is_relayed)).filter(|&next| seen.insert(next)));
        }
    }
    reachable
}

/// Whether the rule accepts or returns every translated connection, as firewalld's `ct status dnat accept` does.
fn ends_chain(rule: &Rule) -> bool {
    let is_for_all = |found: &Match| {
        matches!(found, Match::In(values) if values.fields == [Field::Connection])
            && may_have(rule, Field::Connection, Connection::TRANSLATED.number())
    };
    matches!(rule.action, Action::Accept | Action::Return) && rule.matches.iter().all(is_for_all)
}

fn conflict(base: ChainRef<'_>, &ReachableRule { chain, rule, .. }: &ReachableRule<'_>) -> FirewallConflict {
    let listed = |field| positive(rule, field).next().map(|values| Vec::from_iter(values.column(field)));
    let ports = [Field::OriginalPort, Field::Port, Field::SourcePort].into_iter().find_map(listed);
    let protocol = match listed(Field::Protocol).as_deref() {
        Some([only]) if only.first == only.last => Protocol::from_number(only.first as u8),
        _ => None,
    };
    let text = rule.text(Family::V4);
    FirewallConflict {
        protocol,
        ports: ports
            .filter(|ranges| ranges.len() <= MAX_CONFLICTS)
            .map(|ranges| ranges.iter().map(|range| (range.first as u16, range.last as u16)).collect()),
        rule: match base.table.chain(chain).filter(|_| !is_dockers(base.table)) {
            Some(chain) => format!("{text} in {chain}"),
            None => format!("-A {chain} {text}"),
        },
    }
}

fn positive(rule: &Rule, field: Field) -> impl Iterator<Item = &Values> {
    rule.values_of(field).filter(|values| !values.is_negated)
}

/// False if the rule matches no packet with this value in the field.
fn may_have(rule: &Rule, field: Field, value: u128) -> bool {
    rule.values_of(field).all(|values| match values.column(field).any(|interval| interval.contains(value)) {
        true => !values.is_negated || values.fields.len() > 1,
        false => values.is_negated,
    })
}

fn matches_interface(values: &Values, field: Field, link: &str) -> bool {
    values.column(field).any(|interval| interval.contains(Interval::interface(link).first))
}

impl Paths {
    /// Whether `values` may include the address of a task or a node. A named set that matches source addresses is
    /// assumed to hold only clients. One that matches destinations may gain such an address later.
    fn may_include_ours(&self, values: &Values, field: Field) -> bool {
        if values.set.is_some() {
            return field == Field::Destination;
        }
        let ours = || self.bridge.iter().chain(&self.overlay).map(|subnet| Interval::network(subnet.net()));
        values.column(field).any(|interval| ours().any(|subnet| subnet.intersection(interval).is_some()))
    }

    fn is_limited_to_others(&self, rule: &Rule, field: Field) -> bool {
        positive(rule, field).any(|values| !self.may_include_ours(values, field))
    }

    /// False if the rule can match no published-port traffic, in either Swarm's mesh or Selvedge's.
    fn may_match(&self, rule: &Rule) -> bool {
        let has_protocol =
            Protocol::ALL.iter().any(|protocol| may_have(rule, Field::Protocol, protocol.number().into()));
        let is_elsewhere = |address, link| {
            self.is_limited_to_others(rule, address)
                || positive(rule, link).any(|values| {
                    !matches_interface(values, link, BRIDGE) && !matches_interface(values, link, self.device)
                })
        };
        // A request ends at a task, and a reply begins at one.
        let may_match_reply =
            !is_elsewhere(Field::Source, Field::InInterface) && rule.values_of(Field::Port).next().is_none();
        has_protocol && (!is_elsewhere(Field::Destination, Field::OutInterface) || may_match_reply)
    }

    fn may_match_relayed(&self, rule: &Rule) -> bool {
        let is_translated =
            |state| may_have(rule, Field::Connection, Connection { state, is_translated: true }.number());
        may_have(rule, Field::InInterface, Interval::interface(self.device).first)
            && !self.is_limited_to_others(rule, Field::Source)
            && !self.is_limited_to_others(rule, Field::Destination)
            && [State::New, State::Established].into_iter().any(is_translated)
            && !rule.matches.contains(&Match::Never)
    }

    /// Whether the rule matches on a port, interface or address that differs between Swarm's mesh and Selvedge's.
    fn distinguishes_meshes(&self, rule: &Rule) -> bool {
        let by_port = |field| rule.values_of(field).next().is_some();
        let by_link = |field| {
            rule.values_of(field).any(|values| {
                matches_interface(values, field, BRIDGE) != matches_interface(values, field, self.device)
            })
        };
        let by_address = |field| rule.values_of(field).any(|values| self.may_include_ours(values, field));
        [Field::Port, Field::SourcePort].into_iter().any(by_port)
            || [Field::InInterface, Field::OutInterface].into_iter().any(by_link)
            || [Field::Source, Field::Destination].into_iter().any(by_address)
    }
}

#[cfg(test)]
mod tests {
    use selvedge_firewall::{
        Action::{Accept, Drop, Jump, Return},
        Backend, Base, Chain, Ruleset, Table,
    };
    use selvedge_model::Protocol::{Tcp, Udp};
    use selvedge_netlink::nftables::Hook;

    use super::*;

    type Line = (&'static str, Vec<Match>, Action);

    fn user<const N: usize>(matches: [Match; N], action: Action) -> Line {
        (USER_CHAIN, matches.into(), action)
    }

    fn net(field: Field, network: &str) -> Match {
        Match::within(field, [Interval::network(network.parse().unwrap())], false)
    }

    fn link(field: Field, name: &str) -> Match {
        Match::within(field, [Interval::interface(name)], false)
    }

    fn eth0() -> Match {
        link(Field::InInterface, "eth0")
    }

    fn is(field: Field, value: u16) -> Match {
        Match::within(field, [Interval::point(value)], false)
    }

    fn tcp() -> Match {
        is(Field::Protocol, 6)
    }

    fn changed(mut found: Match, change: impl Fn(&mut Values)) -> Match {
        if let Match::In(values) = &mut found {
            change(values);
        }
        found
    }

    fn not(found: Match) -> Match {
        changed(found, |values| values.is_negated = true)
    }

    fn in_set(field: Field) -> Match {
        changed(Match::within(field, [], false), |values| values.set = Some("listed".into()))
    }

    fn connections(holds: fn(&Connection) -> bool) -> Match {
        Match::within(
            Field::Connection,
            Connection::all().filter(holds).map(|case| Interval::point(case.number())),
            false,
        )
    }

    /// Returns whether a conflict covers each of 8000/tcp, 9000/tcp and 8000/udp. A table named `filter` counts as
    /// Docker's.
    fn covered_in(name: &str, lines: &[Line]) -> [bool; 3] {
        let base = Some(Base { hook: Hook::Forward, priority: 0, is_nat: false, drops_by_default: false });
        let chains =
            [("FORWARD".into(), Chain { base, rules: Vec::new() }), (USER_CHAIN.into(), Chain::default())]
                .into();
        let mut table =
            Table { backend: Backend::IptablesNft, family: Family::V4, name: name.into(), chains };
        for (chain, matches, action) in lines.iter().cloned() {
            table.chains.entry(chain.into()).or_default().rules.push(Rule {
                matches,
                action,
                ..Rule::default()
            });
        }
        let (bridge, overlay) = ("172.18.0.0/16".parse().ok(), "10.32.0.0/12".parse().ok());
        let conflicts = crate::firewall::find_conflicts(
            &Ruleset { tables: vec![table], ..Ruleset::default() },
            "selvedge0",
            bridge,
            overlay,
        );
        [(Tcp, 8000), (Tcp, 9000), (Udp, 8000)]
            .map(|(protocol, port)| conflicts.iter().any(|conflict| conflict.covers(protocol, port)))
    }

    fn covered(lines: &[Line]) -> [bool; 3] {
        covered_in("filter", lines)
    }

    #[test]
    fn rules_about_the_client_are_no_conflict() {
        let known = connections(|case| matches!(case.state, State::Related | State::Established));
        for lines in [
            &[user([net(Field::Source, "192.0.2.7/32")], Drop)][..],
            &[user([not(net(Field::Source, "192.0.2.0/24")), eth0()], Drop)],
            &[user([eth0(), tcp(), is(Field::OriginalPort, 8000)], Drop)],
            &[user([known], Return), user([eth0()], Jump("WALL".into())), ("WALL", vec![], Drop)],
            &[user([net(Field::Destination, "192.0.2.254/32")], Drop)],
            &[user([in_set(Field::Source)], Drop)],
            &[user([connections(|case| case.state == State::Invalid)], Drop)],
            &[user([tcp(), is(Field::Port, 8000)], Accept)],
            &[user([], Return), user([tcp(), is(Field::Port, 8000)], Drop)],
        ] {
            assert_eq!(covered(lines), [false; 3], "{lines:?}");
        }
    }

    #[test]
    fn rules_about_the_destination_conflict_with_their_ports() {
        assert_eq!(covered(&[user([eth0(), tcp(), is(Field::Port, 8000)], Drop)]), [true, false, false]);
        let listed =
            Match::within(Field::Port, [Interval::point(22_u16), Interval::new(8990_u16, 9010_u16)], false);
        assert_eq!(
            covered(&[user([eth0(), tcp(), listed], Return), user([eth0()], Drop)]),
            [false, true, false]
        );
        assert_eq!(covered(&[user([eth0(), tcp(), not(is(Field::Port, 443))], Drop)]), [true, true, false]);
        let wall = ("WALL", vec![is(Field::Protocol, 17), is(Field::Port, 8000)], Drop);
        assert_eq!(covered(&[user([eth0()], Jump("WALL".into())), wall]), [false, false, true]);
        let outsiders = not(net(Field::Source, "192.0.2.0/24"));
        assert_eq!(
            covered(&[user([outsiders, tcp(), is(Field::OriginalPort, 8000)], Drop)]),
            [true, false, false]
        );
        assert_eq!(covered(&[user([eth0(), link(Field::OutInterface, BRIDGE)], Drop)]), [true; 3]);
        assert_eq!(covered(&[user([eth0(), in_set(Field::Destination)], Drop)]), [true; 3]);
        assert_eq!(covered(&[user([eth0(), net(Field::Destination, "172.18.0.8/30")], Drop)]), [true; 3]);
        assert_eq!(covered(&[user([eth0(), net(Field::Destination, "172.16.0.0/12")], Drop)]), [true; 3]);
        let block = ("FORWARD", vec![eth0(), tcp(), is(Field::Port, 8000)], Drop);
        let jump = ("FORWARD", vec![], Jump(USER_CHAIN.into()));
        assert_eq!(covered(&[block.clone(), jump.clone()]), [true, false, false]);
        assert_eq!(covered(&[jump, block]), [false; 3]);
        let between = vec![link(Field::InInterface, BRIDGE), link(Field::OutInterface, BRIDGE)];
        assert_eq!(covered(&[("FORWARD", between, Drop)]), [false; 3]);
    }

    #[test]
    fn other_tables_are_followed_through_their_jumps() {
        let jump = ("FORWARD", vec![], Jump("inner".into()));
        let block = ("inner", vec![eth0(), tcp(), is(Field::Port, 8000)], Drop);
        assert_eq!(covered_in("own", &[jump.clone(), block]), [true, false, false]);
        let rest = ("inner", vec![], Drop);
        assert_eq!(covered_in("own", &[jump.clone(), rest.clone()]), [true; 3]);
        let translated = ("FORWARD", vec![connections(|case| case.is_translated)], Accept);
        assert_eq!(covered_in("own", &[translated, jump, rest]), [false; 3]);
    }
}
