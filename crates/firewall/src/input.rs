//! Which new connections the host lets its own processes receive, for all clients and ports at once.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, ensure};
use selvedge_model::{Family, FlowMatch, InputFilter, InterfaceName, Protocol};

use crate::{
    Connection, Field, Interval, Ruleset,
    diagram::{Budget, Diagram},
    evaluate,
    field::{addresses, interface_name, merged, ports},
    outcome::Outcome,
};

/// Each class of blocked connections becomes a rule of the data plane.
pub(crate) const MAX_CLASSES: usize = 20_000;
/// A list of sources with more intervals than this is merged with other lists if that shortens it.
const LONG_LIST: usize = 64;

/// What the input firewall does with new connections. Empty for a host that accepts everything.
#[derive(Debug, Default)]
pub struct InputPolicy {
    /// The classes of a family are disjoint and cover all of its packets. A family that is not filtered has none.
    pub(crate) classes: Vec<Class>,
    filter: InputFilter,
}

/// Connections that the firewall tells apart by their destination port only.
#[derive(Debug)]
pub(crate) struct Class {
    pub family: Family,
    pub sources: Arc<[Interval]>,
    pub interfaces: Interfaces,
    pub destinations: Vec<Interval>,
    pub protocol: Protocol,
    pub source_ports: Vec<Interval>,
    /// Tests only [`Field::Port`].
    pub by_port: Diagram,
}

#[derive(Clone, Debug)]
pub(crate) struct Interfaces {
    /// None for any.
    pub name: Option<InterfaceName>,
    pub except: Vec<InterfaceName>,
}

impl InputPolicy {
    pub fn new(ruleset: &Ruleset) -> Result<Self> {
        let mut policy = Self::default();
        let budget = &mut Budget::default();
        for family in [Family::V4, Family::V6] {
            let mut verdicts = Diagram::Leaf(Outcome::ACCEPT);
            for (base, context) in ruleset.input_chains(family, Connection::NEW) {
                let next = evaluate::base_chain(base, context, budget)?;
                verdicts = verdicts.combine(&next, budget, &Outcome::then_base_chain)?;
            }
            if verdicts.is(Outcome::ACCEPT) {
                continue;
            }
            for (sources, rest) in verdicts.groups(Field::Source, Field::Source.max(family)) {
                add_classes(family, sources.into(), rest, &mut policy.classes)?;
            }
            let blocked = verdicts.map(budget, |outcome| Outcome::of_match(outcome == Outcome::DROP))?;
            policy.filter.blocked.extend(flow_matches(family, &blocked, budget)?);
        }
        Ok(policy)
    }

    /// The connections that are certainly dropped, whichever way the rules that cannot be evaluated decide.
    pub fn filter(&self) -> &InputFilter {
        &self.filter
    }

    pub fn accepts_everything(&self) -> bool {
        self.classes.is_empty()
    }
}

fn flow_matches(family: Family, blocked: &Diagram, budget: &mut Budget) -> Result<Vec<FlowMatch>> {
    let groups = blocked.groups(Field::Source, Field::Source.max(family));
    let mut classes = Vec::new();
    for (sources, rest) in groups.iter().filter(|(_, rest)| !rest.is(Outcome::NONE)) {
        // The complement of a ban list has as many intervals as the list. Ports that are closed to the complement are
        // closed to the banned clients too, so the union of both can be used, and that has few intervals.
        let mut widened = Vec::new();
        for (others, theirs) in groups.iter().filter(|_| sources.len() > LONG_LIST) {
            let only_ours = |ours, theirs| Outcome::of_match(ours == Outcome::ANY && theirs == Outcome::NONE);
            if rest.combine(theirs, budget, &only_ours)?.is(Outcome::NONE) {
                widened.extend(others);
            }
        }
        let widened = merged(widened);
        let shorter = if (1..sources.len()).contains(&widened.len()) { &widened } else { sources };
        add_classes(family, shorter[..].into(), rest, &mut classes)?;
    }
    Ok(classes.into_iter().filter_map(flow_match).collect())
}

/// None if the class has no blocked port.
fn flow_match(class: Class) -> Option<FlowMatch> {
    let Class { family, protocol, interfaces, .. } = class;
    let groups = class.by_port.groups(Field::Port, u16::MAX.into());
    let (blocked, _) = groups.into_iter().find(|(_, leaf)| leaf.is(Outcome::ANY))?;
    Some(FlowMatch {
        family,
        protocol: Some(protocol),
        interface: interfaces.name,
        except_interfaces: interfaces.except,
        sources: addresses(&class.sources, family),
        destinations: addresses(&class.destinations, family),
        source_ports: ports(&class.source_ports),
        ports: ports(&blocked),
    })
}

/// Adds the classes of `diagram`, which is the sub-diagram for `sources`.
fn add_classes(
    family: Family,
    sources: Arc<[Interval]>,
    diagram: &Diagram,
    classes: &mut Vec<Class>,
) -> Result<()> {
    for (interfaces, rest) in by_interface(diagram, Field::InInterface) {
        for (destinations, rest) in rest.groups(Field::Destination, Field::Destination.max(family)) {
            for protocol in Protocol::ALL {
                let rest = rest.at(Field::Protocol, protocol.number().into());
                for (source_ports, by_port) in rest.groups(Field::SourcePort, u16::MAX.into()) {
                    ensure!(
                        classes.len() < MAX_CLASSES,
                        "its rules tell more than {MAX_CLASSES} classes of connections apart"
                    );
                    classes.push(Class {
                        family,
                        sources: sources.clone(),
                        interfaces: interfaces.clone(),
                        destinations: destinations.clone(),
                        protocol,
                        source_ports,
                        by_port: by_port.clone(),
                    });
                }
            }
        }
    }
    Ok(())
}

/// Turns the intervals of interfaces back into names and prefixes. Any two of these are either nested or disjoint.
pub(crate) fn by_interface(diagram: &Diagram, field: Field) -> Vec<(Interfaces, &Diagram)> {
    let ends = diagram.edges(field, u128::MAX).into_iter().flat_map(|(edge, _)| [edge.first, edge.last]);
    let names = BTreeSet::from_iter(ends.map(interface_name).filter(|name| !name.is_empty()));
    // In this order, a prefix comes directly before all that it covers.
    let candidates =
        names.into_iter().flat_map(|name| [InterfaceName::Prefix(name.clone()), InterfaceName::Exact(name)]);

    // The last value of a prefix's interval is not a valid name, so it represents the names that no narrower entry
    // covers.
    let any = (Interfaces { name: None, except: Vec::new() }, diagram.at(field, u128::MAX));
    let mut found = vec![any];
    for name in candidates {
        let interval = Interval::of_name(&name);
        let rest = diagram.at(field, interval.last);
        let covers =
            |outer: &InterfaceName| Interval::of_name(outer).intersection(interval) == Some(interval);
        let outer = found.iter_mut().rfind(|(outer, _)| outer.name.as_ref().is_none_or(covers));
        if let Some((outer, _)) = outer.filter(|(_, of_outer)| *of_outer != rest) {
            outer.except.push(name.clone());
            found.push((Interfaces { name: Some(name), except: Vec::new() }, rest));
        }
    }
    found
}

impl Interfaces {
    pub fn contains(&self, interface: &str) -> bool {
        let covers =
            |name: &InterfaceName| Interval::of_name(name).contains(Interval::interface(interface).first);
        self.name.as_ref().is_none_or(covers) && !self.except.iter().any(covers)
    }
}
