//! Routes replies back to the node through which their client entered, for connections that preserve the client's
//! address.
//!
//! Each peer has a routing table with one route, which the [mark](crate::ruleset::entry_node) of its connections
//! selects. Routing rules slow every route lookup, so none are added until a frontend or network policy needs them. After that
//! they stay, because connections outlive their frontend.

use anyhow::{Context, Result};
use selvedge_model::{Family, NodeNumber, Repaired, Repairs};
use selvedge_netlink::route::{Action, Condition, Route, Routing, RoutingRule};

use selvedge_plan::OverlayConfig;

use super::{
    lanes::Lanes,
    rules::{Rules, Step},
};
use crate::{
    allocations::{
        ENTRY_NODE_MARK_BITS, ENTRY_NODE_MARKS, REPLY_TABLES, ROUTE_PROTOCOL, entry_node_mark, reply_table,
    },
    sysctls,
    tracker::Tracker,
};

#[derive(Default)]
pub struct ReplyRoutes {
    is_wanted: bool,
    is_set_up: bool,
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

    /// Call this before a read-back. `found` are our rules in the kernel.
    pub fn require(&mut self, is_needed: bool, found: &[RoutingRule]) {
        self.is_wanted |= is_needed || found.iter().any(|rule| matches!(rule.action, Action::Skip(_)));
    }

    /// Resets the tracker to what the kernel holds. `tables` must list every route with its table.
    pub fn read_back(
        &mut self,
        rules: &mut Rules,
        tables: &[(u32, Route)],
        config: &OverlayConfig,
        lanes: &Lanes,
        differences: &mut Repairs,
    ) -> Result<()> {
        let was_set_up = std::mem::replace(&mut self.is_set_up, self.is_wanted);
        let routes =
            own(tables).map(|&(table, route)| ((table, Family::of(route.destination.addr())), route));
        differences.note(Repaired::Route, self.routes.reset(routes));
        for family in config.subnets.iter().map(|subnet| subnet.family()).filter(|_| self.is_wanted) {
            let unmarked = Condition::NotMarked { mark: ENTRY_NODE_MARKS.value, mask: ENTRY_NODE_MARKS.mask };
            let skip = Action::Skip(rules.priority(family, Step::EndOfReplies));
            rules.want(family, Step::SkipUnmarked, unmarked, skip, true);
            // Requests are marked only so that they pass a strict reverse-path filter.
            for lane in lanes.in_use() {
                rules.want(family, Step::SkipRequests, Condition::ArrivedOn(lane.name().into()), skip, true);
            }
            // That filter looks up a reply's source with the reply's mark, so local subnets must skip our tables.
            for net in config.subnets.iter().chain(&config.attached).filter(|net| net.family() == family) {
                rules.want(family, Step::SkipRequests, Condition::To(net.net()), skip, true);
            }
            rules.want(family, Step::EndOfReplies, Condition::Always, Action::Nothing, true);
            for lane in lanes.in_use().filter(|_| family == Family::V4) {
                differences.note(
                    Repaired::Sysctl,
                    (sysctls::enable_src_valid_mark(lane.name())? && was_set_up).into(),
                );
            }
        }
        Ok(())
    }

    /// Adds or withdraws a peer's routing rule and table. `route` is the default route through that peer.
    pub fn want(&mut self, rules: &mut Rules, number: NodeNumber, family: Family, route: Option<Route>) {
        let table = reply_table(number);
        let condition = Condition::Marked { mark: entry_node_mark(number), mask: ENTRY_NODE_MARK_BITS };
        let route = route.filter(|_| self.is_wanted);
        rules.want(family, Step::ChooseReplyTable, condition, Action::Table(table), route.is_some());
        self.routes.want((table, family), route);
    }

    pub fn write(&mut self, routing: &mut Routing) -> Result<()> {
        let routes = self.routes.write_all(|&(table, family), route| match route {
            Some(route) => routing.set_route_in(table, route),
            None => routing.delete_route_in(table, family.everything(), ROUTE_PROTOCOL),
        });
        let failure = routes.into_values().next();
        (failure.map_or(Ok(()), |reason| Err(anyhow::anyhow!(reason))))
            .context("cannot route replies back, which takes CONFIG_IP_MULTIPLE_TABLES and CONFIG_IPV6_MULTIPLE_TABLES")
    }
}

fn own(tables: &[(u32, Route)]) -> impl Iterator<Item = &(u32, Route)> {
    tables.iter().filter(|(table, route)| REPLY_TABLES.contains(table) && route.protocol == ROUTE_PROTOCOL)
}
