//! Routing rules, which select a routing table, as `ip rule` shows them.

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelRule, GetRule, NewRule},
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};

use super::{CREATE, Routing};
use crate::{Result, nftables::Ip, socket::unless};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoutingRule {
    pub ip: Ip,
    pub priority: u32,
    pub condition: Condition,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    Always,
    Marked { mark: u32, mask: u32 },
    NotMarked { mark: u32, mask: u32 },
    ArrivedOn(String),
    From(IpNet),
    To(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Table(u32),
    /// Jumps to the rule with this priority.
    Skip(u32),
    Nothing,
}

impl Routing {
    /// The rules that belong to `protocol`.
    pub fn rules(&mut self, protocol: u8) -> Result<Vec<RoutingRule>> {
        self.dump(GetRule(RuleMessage::default()), |reply| match reply {
            NewRule(message) if message.attributes.contains(&RuleAttribute::Protocol(protocol.into())) => {
                read(message)
            }
            _ => None,
        })
    }

    pub fn add_rule(&mut self, rule: &RoutingRule, protocol: u8) -> Result<()> {
        unless(self.change(NewRule(message(rule, protocol)), CREATE), &[libc::EEXIST])
    }

    pub fn delete_rule(&mut self, rule: &RoutingRule, protocol: u8) -> Result<()> {
        unless(self.change(DelRule(message(rule, protocol)), 0), &[libc::ENOENT])
    }
}

fn message(rule: &RoutingRule, protocol: u8) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = if rule.ip == Ip::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
    message.attributes =
        vec![RuleAttribute::Priority(rule.priority), RuleAttribute::Protocol(protocol.into())];
    match rule.condition {
        Condition::Always => {}
        Condition::Marked { mark, mask } | Condition::NotMarked { mark, mask } => {
            message.attributes.extend([RuleAttribute::FwMark(mark), RuleAttribute::FwMask(mask)]);
        }
        Condition::From(net) => {
            message.header.src_len = net.prefix_len();
            message.attributes.push(RuleAttribute::Source(net.addr()));
        }
        Condition::To(net) => {
            message.header.dst_len = net.prefix_len();
            message.attributes.push(RuleAttribute::Destination(net.addr()));
        }
        Condition::ArrivedOn(ref link) => message.attributes.push(RuleAttribute::Iifname(link.clone())),
    }
    message.header.flags.set(RuleFlags::Invert, matches!(rule.condition, Condition::NotMarked { .. }));
    let (action, detail) = match rule.action {
        Action::Table(table) => (RuleAction::ToTable, Some(RuleAttribute::Table(table))),
        Action::Skip(priority) => (RuleAction::Goto, Some(RuleAttribute::Goto(priority))),
        Action::Nothing => (RuleAction::Nop, None),
    };
    message.header.action = action;
    message.attributes.extend(detail);
    message
}

fn read(message: RuleMessage) -> Option<RoutingRule> {
    let ip = match message.header.family {
        AddressFamily::Inet => Ip::V4,
        AddressFamily::Inet6 => Ip::V6,
        _ => return None,
    };
    let mut priority = 0;
    let mut mark = None;
    let mut mask = u32::MAX;
    let mut other = Condition::Always;
    let mut action = Action::Nothing;
    for attribute in message.attributes {
        match attribute {
            RuleAttribute::Priority(number) => priority = number,
            RuleAttribute::FwMark(value) => mark = Some(value),
            RuleAttribute::FwMask(value) => mask = value,
            RuleAttribute::Iifname(name) => other = Condition::ArrivedOn(name),
            RuleAttribute::Source(from) => {
                other = Condition::From(IpNet::new(from, message.header.src_len).ok()?)
            }
            RuleAttribute::Destination(to) => {
                other = Condition::To(IpNet::new(to, message.header.dst_len).ok()?)
            }
            RuleAttribute::Goto(to) => action = Action::Skip(to),
            RuleAttribute::Table(table) if message.header.action == RuleAction::ToTable => {
                action = Action::Table(table)
            }
            _ => {}
        }
    }
    let condition = match mark {
        Some(mark) if message.header.flags.contains(RuleFlags::Invert) => Condition::NotMarked { mark, mask },
        Some(mark) => Condition::Marked { mark, mask },
        None => other,
    };
    Some(RoutingRule { ip, priority, condition, action })
}
