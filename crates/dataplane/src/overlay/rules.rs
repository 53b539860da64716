//! Keeps the routing rules, ahead of any other program's that would take the cluster's packets.
//!
//! A VPN typically adds a rule that sends everything to a table of its own. While there is such a rule, ours send the
//! cluster's ranges to the main table first. Rules slow every route lookup, so a host without one gets none.

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use selvedge_model::{Family, Repaired, Repairs};
use selvedge_netlink::route::{Action, Condition, LOCAL_TABLE, MAIN_TABLE, Routing, RoutingRule, RuleOwner};
use selvedge_plan::Plan;

use crate::{
    allocations::{ROUTE_PROTOCOL, RULE_OWNER, RULE_PRIORITY},
    schema::ip,
    tracker::Tracker,
};

/// Every lookup passes the rules one by one, so more ranges than this are covered by wider ones.
const MAX_RANGES: usize = 16;
/// The table after the main one, which is empty on most hosts.
const DEFAULT_TABLE: u32 = MAIN_TABLE - 1;

/// Our priorities, in the order of evaluation. The first four belong to the [`reply_routes`](super::reply_routes).
#[derive(Clone, Copy)]
pub enum Step {
    SkipUnmarked,
    SkipRequests,
    ChooseReplyTable,
    EndOfReplies,
    OwnAddresses,
    Cluster,
}

#[derive(Default)]
pub struct Rules {
    tracker: Tracker<RoutingRule, ()>,
    /// For each family.
    others: [Others; 2],
    /// The rules that are wanted for the cluster's ranges.
    for_ranges: Vec<RoutingRule>,
}

/// What other programs' rules mean for ours.
#[derive(Clone, Copy, Default)]
struct Others {
    /// The priority of the first that would take the cluster's packets.
    first_rival: Option<u32>,
    /// That of the rule for the host's own addresses, which hosts with VRFs move from 0 to the end.
    local_table: u32,
}

impl Rules {
    /// Resets the tracker to what the kernel holds, and returns our rules there.
    pub fn read_back(
        &mut self,
        routing: &mut Routing,
        plan: &Plan,
        differences: &mut Repairs,
    ) -> Vec<RoutingRule> {
        // A kernel without policy routing fails the request, and has no rules.
        let (own, others): (Vec<_>, Vec<_>) =
            routing.rules().unwrap_or_default().into_iter().partition(is_own);
        differences
            .note(Repaired::RoutingRule, self.tracker.reset(own.iter().map(|rule| (rule.clone(), ()))));
        self.for_ranges.clear();
        self.others = [Family::V4, Family::V6].map(|family| {
            let rules = || others.iter().filter(move |rule| rule.ip == ip(family));
            let local_table = rules().find(|rule| rule.action == Action::Table(LOCAL_TABLE));
            Others {
                first_rival: rules().filter(|rule| is_rival(rule, plan)).map(|rule| rule.priority).min(),
                local_table: local_table.map_or(0, |rule| rule.priority),
            }
        });
        own
    }

    /// wg-quick numbers its rules just ahead of all that it finds, so ours have to move.
    pub fn priority(&self, family: Family, step: Step) -> u32 {
        let room = self.others[family as usize]
            .first_rival
            .map(|rival| rival.saturating_sub(Step::Cluster as u32 + 1));
        room.map_or(RULE_PRIORITY, |room| room.clamp(1, RULE_PRIORITY)) + step as u32
    }

    pub fn want(&mut self, family: Family, step: Step, condition: Condition, action: Action, wanted: bool) {
        self.tracker.want(self.rule(family, step, condition, action), wanted.then_some(()));
    }

    fn rule(&self, family: Family, step: Step, condition: Condition, action: Action) -> RoutingRule {
        RoutingRule {
            ip: ip(family),
            priority: self.priority(family, step),
            condition,
            action,
            owner: RULE_OWNER,
        }
    }

    /// Call this after a read-back, and when the peers have changed.
    pub fn want_ranges(&mut self, plan: &Plan) {
        let mut wanted = Vec::new();
        for family in [Family::V4, Family::V6] {
            let Others { first_rival: Some(_), local_table } = self.others[family as usize] else { continue };
            for range in cover(ranges(plan).filter(|range| Family::of(range.addr()) == family).collect()) {
                // Whatever in the range is not the cluster's stays with the other program, unless the host has a route for it.
                let main = Action::LongerPrefixes(MAIN_TABLE, range.prefix_len().saturating_sub(1));
                wanted.push(self.rule(family, Step::Cluster, Condition::To(range), main));
                if local_table >= self.priority(family, Step::Cluster) {
                    wanted.push(self.rule(
                        family,
                        Step::OwnAddresses,
                        Condition::To(range),
                        Action::Table(LOCAL_TABLE),
                    ));
                }
            }
        }
        for old in std::mem::replace(&mut self.for_ranges, wanted) {
            self.tracker.want(old, None);
        }
        for new in &self.for_ranges {
            self.tracker.want(new.clone(), Some(()));
        }
    }

    /// Adds rules from the last to the first, and deletes them from the first, so that none is ever without those that it
    /// relies on.
    pub fn write(&mut self, routing: &mut Routing) -> Result<()> {
        let mut pending =
            Vec::from_iter(self.tracker.pending().map(|(rule, _, new)| (rule.clone(), new.is_some())));
        pending.sort_by_key(|(rule, is_new)| {
            (!is_new, if *is_new { u32::MAX - rule.priority } else { rule.priority })
        });
        for (rule, is_new) in pending {
            let written = if is_new { routing.add_rule(&rule) } else { routing.delete_rule(&rule) };
            written.map_err(|error| anyhow!("cannot write routing rule {}, which takes CONFIG_IP_MULTIPLE_TABLES and CONFIG_IPV6_MULTIPLE_TABLES: {error}", rule.priority))?;
        }
        self.tracker.flush(|_, _| true);
        Ok(())
    }
}

/// The previous release's rules have our protocol. They are found here, and so are replaced.
fn is_own(rule: &RoutingRule) -> bool {
    [RULE_OWNER, RuleOwner::Protocol(ROUTE_PROTOCOL)].contains(&rule.owner)
}

/// A rule for a mark, a link or a part of the cluster's ranges is meant for those packets, so it keeps them.
fn is_rival(rule: &RoutingRule, plan: &Plan) -> bool {
    let diverts = match rule.action {
        Action::Table(table) | Action::LongerPrefixes(table, _) => {
            ![LOCAL_TABLE, MAIN_TABLE, DEFAULT_TABLE].contains(&table)
        }
        Action::Refuse => true,
        Action::Skip(_) | Action::Nothing => false,
    };
    diverts
        && match rule.condition {
            Condition::Always | Condition::NotMarked { .. } | Condition::From(_) => true,
            Condition::To(net) => ranges(plan).any(|range| net != range && net.contains(&range)),
            Condition::Marked { .. } | Condition::ArrivedOn(_) | Condition::Other => false,
        }
}

fn ranges(plan: &Plan) -> impl Iterator<Item = IpNet> {
    let own = plan.local.iter().flat_map(|local| {
        let attached = local.overlay.iter().flat_map(|config| &config.attached);
        local.network.services.iter().chain(attached).copied()
    });
    plan.workloads().chain(own).map(|range| range.net())
}

/// At most [`MAX_RANGES`] prefixes that cover all the ranges, which are of one family.
fn cover(ranges: Vec<IpNet>) -> Vec<IpNet> {
    let mut ranges = IpNet::aggregate(&ranges);
    while ranges.len() > MAX_RANGES {
        let longest = ranges.iter().map(IpNet::prefix_len).max();
        let widen = |range: &IpNet| {
            range.supernet().filter(|_| Some(range.prefix_len()) == longest).unwrap_or(*range)
        };
        ranges = IpNet::aggregate(&ranges.iter().map(widen).collect());
    }
    ranges
}

/// Removes our routing rules, and returns their number.
pub fn remove(routing: &mut Routing) -> Result<usize> {
    let rules = Vec::from_iter(routing.rules().unwrap_or_default().into_iter().filter(is_own));
    for rule in &rules {
        routing.delete_rule(rule)?;
    }
    Ok(rules.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_subnets_are_covered_by_a_few_prefixes() {
        let subnet = |number: u32| {
            IpNet::new_assert(std::net::Ipv4Addr::from_bits(0x0a40_0000 + (number << 8)).into(), 24)
        };
        let mut ranges = Vec::from_iter((0..5000).map(|node| subnet(node * 3)));
        ranges.push("192.168.7.0/24".parse().unwrap());
        let covering = cover(ranges.clone());
        assert!(
            covering.len() <= MAX_RANGES && covering.iter().all(|net| net.prefix_len() >= 10),
            "{covering:?}"
        );
        assert!(ranges.iter().all(|range| covering.iter().any(|net| net.contains(range))));
    }
}
