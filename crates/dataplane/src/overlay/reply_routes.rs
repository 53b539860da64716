//! Routes replies back to the node through which their client entered, for connections that preserve the client's
//! address.
//!
//! Each peer has a routing table with one route, which the [mark](crate::ruleset::entry_node) of its connections
//! selects. Routing rules slow every route lookup, so none are added until a frontend or network policy needs them. After that
//! they stay, because connections outlive their frontend.

use std::collections::HashMap;

use anyhow::{Context, Result};
use selvedge_model::{Family, NodeNumber, Repaired, Repairs};
use selvedge_netlink::route::{Action, Condition, Route, Routing, RoutingRule};

use selvedge_plan::OverlayConfig;

use crate::{
    allocations::{
        ENTRY_NODE_MARK_BITS, ENTRY_NODE_MARKS, REPLY_TABLES, ROUTE_PROTOCOL, entry_node_mark, reply_table,
        rule_priority::{CHOOSE_TABLE, END, SKIP_REQUESTS, SKIP_UNMARKED},
    },
    schema::ip,
    sysctls,
    tracker::Tracker,
    tunnel::Tunnel,
};

#[derive(Default)]
pub struct ReplyRoutes {
    is_wanted: bool,
    rules: Tracker<RoutingRule, ()>,
    /// Keyed by routing table and family.
    routes: Tracker<(u32, Family), Route>,
}

impl ReplyRoutes {
    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    pub fn has_table(&self, table: u32) -> bool {
        [Family::V4, Family::V6].iter().any(|&family| self.routes.written().contains_key(&(table, family)))
    }

    /// Resets the trackers to what the kernel holds. `tables` must list every route with its table.
    pub fn read_back(
        &mut self,
        routing: &mut Routing,
        tables: &[(u32, Route)],
        config: &OverlayConfig,
        tunnel: Tunnel,
        is_needed: bool,
        differences: &mut Repairs,
    ) -> Result<()> {
        // A kernel without policy routing fails the request, and has no rules.
        let found = routing.rules(ROUTE_PROTOCOL).unwrap_or_default();
        let had_rules = !self.rules.written().is_empty();
        self.is_wanted |= is_needed || !found.is_empty();
        differences.note(Repaired::RoutingRule, self.rules.reset(found.into_iter().map(|rule| (rule, ()))));
        let routes =
            own(tables).map(|&(table, route)| ((table, Family::of(route.destination.addr())), route));
        differences.note(Repaired::Route, self.routes.reset(routes));
        for family in config.subnets.iter().map(|subnet| subnet.family()).filter(|_| self.is_wanted) {
            let unmarked = Condition::NotMarked { mark: ENTRY_NODE_MARKS.value, mask: ENTRY_NODE_MARKS.mask };
            let fixed = [
                (SKIP_UNMARKED, unmarked, Action::Skip(END)),
                // Requests are marked only so that they pass a strict reverse-path filter.
                (SKIP_REQUESTS, Condition::ArrivedOn(tunnel.name().into()), Action::Skip(END)),
                (END, Condition::Always, Action::Nothing),
            ];
            // A strict reverse-path filter looks up a reply's source with the reply's mark, so local subnets must skip
            // our tables.
            let here = config.subnets.iter().chain(&config.attached).filter(|net| net.family() == family);
            let here = here.map(|net| (SKIP_REQUESTS, Condition::To(net.net()), Action::Skip(END)));
            for (priority, condition, action) in fixed.into_iter().chain(here) {
                self.rules.want(RoutingRule { ip: ip(family), priority, condition, action }, Some(()));
            }
            if family == Family::V4 {
                differences.note(
                    Repaired::Sysctl,
                    (sysctls::enable_src_valid_mark(tunnel.name())? && had_rules).into(),
                );
            }
        }
        Ok(())
    }

    /// Adds or withdraws a peer's routing rule and table. `route` is the default route through that peer.
    pub fn want(&mut self, number: NodeNumber, route: Route, wanted: bool) {
        let table = reply_table(number);
        let family = Family::of(route.destination.addr());
        let condition = Condition::Marked { mark: entry_node_mark(number), mask: ENTRY_NODE_MARK_BITS };
        let wanted = wanted && self.is_wanted;
        let rule =
            RoutingRule { ip: ip(family), priority: CHOOSE_TABLE, condition, action: Action::Table(table) };
        self.rules.want(rule, wanted.then_some(()));
        self.routes.want((table, family), wanted.then_some(route));
    }

    pub fn write(&mut self, routing: &mut Routing) -> Result<()> {
        let routes = self.routes.write_all(|&(table, family), route| match route {
            Some(route) => routing.set_route_in(table, route),
            None => routing.delete_route_in(table, family.everything(), ROUTE_PROTOCOL),
        });
        let rules: HashMap<_, _> = self.rules.write_all(|rule, wanted| match wanted {
            Some(()) => routing.add_rule(rule, ROUTE_PROTOCOL),
            None => routing.delete_rule(rule, ROUTE_PROTOCOL),
        });
        let failure = routes.into_values().chain(rules.into_values()).next();
        (failure.map_or(Ok(()), |reason| Err(anyhow::anyhow!(reason))))
            .context("cannot route replies back, which takes CONFIG_IP_MULTIPLE_TABLES and CONFIG_IPV6_MULTIPLE_TABLES")
    }
}

fn own(tables: &[(u32, Route)]) -> impl Iterator<Item = &(u32, Route)> {
    tables.iter().filter(|(table, route)| REPLY_TABLES.contains(table) && route.protocol == ROUTE_PROTOCOL)
}

/// Removes our routing rules, and returns their number. The kernel deletes their routes with the tunnel's device.
pub fn remove(routing: &mut Routing) -> Result<usize> {
    let rules = routing.rules(ROUTE_PROTOCOL).unwrap_or_default();
    for rule in &rules {
        routing.delete_rule(rule, ROUTE_PROTOCOL)?;
    }
    Ok(rules.len())
}
