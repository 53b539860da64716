//! Finds the connections that the host's own rules exempt from source NAT, as this one does:
//!
//! ```text
//! iptables -t nat -I POSTROUTING -d 192.168.0.0/16 -j ACCEPT
//! ```
//!
//! Such a rule keeps a connection from the masquerading that other networks append to the same chain. The kernel would
//! still run Selvedge's chain, which therefore has to repeat it.

use anyhow::{Result, ensure};
use selvedge_model::{Family, FlowMatch, Protocol};
use selvedge_netlink::nftables::Hook;

use crate::{
    Action, Chain, Connection, Field, Interval, Rule, Ruleset, Table,
    diagram::{Budget, Diagram},
    evaluate::{self, Context},
    field::{addresses, ports},
    input::{MAX_CLASSES, by_interface},
    outcome::Outcome,
};

/// A connection is exempt only if it is so whichever way the rules that cannot be evaluated decide.
pub fn nat_exemptions(ruleset: &Ruleset) -> Result<Vec<FlowMatch>> {
    let (mut found, budget) = (Vec::new(), &mut Budget::default());
    for table in ruleset.source_nat_tables.iter().map(only_exemptions) {
        let context = Context::new(ruleset, table.family, Hook::Postrouting, Connection::NEW, false);
        let bases = table.chains.iter().filter(|(_, chain)| chain.base.is_some());
        for base in bases.filter_map(|(name, _)| table.chain(name)) {
            let outcomes = evaluate::rules(base, context, budget)?;
            let exempt = outcomes.map(budget, |outcome| Outcome::of_match(outcome == Outcome::ACCEPT))?;
            add_flows(table.family, &exempt, &mut found)?;
        }
    }
    Ok(found)
}

/// Rewrites a table so that a rule accepts only if it is an exemption.
fn only_exemptions(table: &Table) -> Table {
    let mut table = table.clone();
    for Chain { base, rules } in table.chains.values_mut() {
        for rule in rules {
            let ends_base_chain =
                rule.action == Action::Accept || rule.action == Action::Return && base.is_some();
            // A connection that another rule translates does not reach our chain anyway.
            if rule.translates || matches!(rule.action, Action::Unknown(_)) {
                rule.action = Action::Continue;
            } else if ends_base_chain {
                rule.action = if names_its_traffic(rule) { Action::Accept } else { Action::Drop };
            }
        }
    }
    table
}

/// An accept of anything else only spells out the chain's policy, or skips work.
fn names_its_traffic(rule: &Rule) -> bool {
    [Field::Source, Field::Destination, Field::OutInterface]
        .iter()
        .any(|&field| rule.values_of(field).next().is_some())
}

fn add_flows(family: Family, exempt: &Diagram, found: &mut Vec<FlowMatch>) -> Result<()> {
    let any_port = ports(&[Interval::new(0_u8, u16::MAX)]);
    for (sources, rest) in exempt.groups(Field::Source, Field::Source.max(family)) {
        // iptables cannot test the incoming interface here, so a rule that does is taken for another interface's.
        for (interfaces, rest) in by_interface(rest.at(Field::InInterface, u128::MAX), Field::OutInterface) {
            for (destinations, rest) in rest.groups(Field::Destination, Field::Destination.max(family)) {
                if rest.is(Outcome::NONE) {
                    continue;
                }
                let flows = FlowMatch {
                    family,
                    protocol: None,
                    interface: interfaces.name.clone(),
                    except_interfaces: interfaces.except.clone(),
                    sources: addresses(&sources, family),
                    destinations: addresses(&destinations, family),
                    source_ports: any_port.clone(),
                    ports: any_port.clone(),
                };
                if rest.is(Outcome::ANY) {
                    found.push(flows);
                } else {
                    add_by_port(&flows, rest, found);
                }
                ensure!(found.len() <= MAX_CLASSES, "its source NAT has more than {MAX_CLASSES} exemptions");
            }
        }
    }
    Ok(())
}

fn add_by_port(flows: &FlowMatch, exempt: &Diagram, found: &mut Vec<FlowMatch>) {
    for protocol in Protocol::ALL {
        let of_protocol = exempt.at(Field::Protocol, protocol.number().into());
        for (source_ports, rest) in of_protocol.groups(Field::SourcePort, u16::MAX.into()) {
            let groups = rest.groups(Field::Port, u16::MAX.into()).into_iter();
            found.extend(groups.filter(|(_, leaf)| leaf.is(Outcome::ANY)).map(|(exempt_ports, _)| {
                FlowMatch {
                    protocol: Some(protocol),
                    source_ports: ports(&source_ports),
                    ports: ports(&exempt_ports),
                    ..flows.clone()
                }
            }));
        }
    }
}
