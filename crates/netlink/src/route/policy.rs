//! The rules that choose a routing table.

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelRule, GetRule, NewRule},
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};

use super::{CREATE, Routing};
use crate::{Result, nftables::Ip, socket::unless};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Policy {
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
    To(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Table(u32),
    /// To the rule with this priority.
    Skip(u32),
    Nothing,
}

impl Routing {
    /// Those that belong to `protocol`.
    pub fn policies(&mut self, protocol: u8) -> Result<Vec<Policy>> {
        self.dump(GetRule(RuleMessage::default()), |reply| match reply {
            NewRule(rule) if rule.attributes.contains(&RuleAttribute::Protocol(protocol.into())) => {
                read(rule)
            }
            _ => None,
        })
    }

    pub fn add_policy(&mut self, policy: &Policy, protocol: u8) -> Result<()> {
        unless(self.change(NewRule(message(policy, protocol)), CREATE), &[libc::EEXIST])
    }

    pub fn delete_policy(&mut self, policy: &Policy, protocol: u8) -> Result<()> {
        unless(self.change(DelRule(message(policy, protocol)), 0), &[libc::ENOENT])
    }
}

fn message(policy: &Policy, protocol: u8) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = if policy.ip == Ip::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
    rule.attributes =
        vec![RuleAttribute::Priority(policy.priority), RuleAttribute::Protocol(protocol.into())];
    match policy.condition {
        Condition::Always => {}
        Condition::Marked { mark, mask } | Condition::NotMarked { mark, mask } => {
            rule.attributes.extend([RuleAttribute::FwMark(mark), RuleAttribute::FwMask(mask)]);
        }
        Condition::To(net) => {
            rule.header.dst_len = net.prefix_len();
            rule.attributes.push(RuleAttribute::Destination(net.addr()));
        }
        Condition::ArrivedOn(ref link) => rule.attributes.push(RuleAttribute::Iifname(link.clone())),
    }
    rule.header.flags.set(RuleFlags::Invert, matches!(policy.condition, Condition::NotMarked { .. }));
    let (action, detail) = match policy.action {
        Action::Table(table) => (RuleAction::ToTable, Some(RuleAttribute::Table(table))),
        Action::Skip(priority) => (RuleAction::Goto, Some(RuleAttribute::Goto(priority))),
        Action::Nothing => (RuleAction::Nop, None),
    };
    rule.header.action = action;
    rule.attributes.extend(detail);
    rule
}

fn read(rule: RuleMessage) -> Option<Policy> {
    let ip = match rule.header.family {
        AddressFamily::Inet => Ip::V4,
        AddressFamily::Inet6 => Ip::V6,
        _ => return None,
    };
    let (mut priority, mut mark, mut mask, mut other, mut action) =
        (0, None, u32::MAX, Condition::Always, Action::Nothing);
    for attribute in rule.attributes {
        match attribute {
            RuleAttribute::Priority(number) => priority = number,
            RuleAttribute::FwMark(value) => mark = Some(value),
            RuleAttribute::FwMask(value) => mask = value,
            RuleAttribute::Iifname(name) => other = Condition::ArrivedOn(name),
            RuleAttribute::Destination(to) => {
                other = Condition::To(IpNet::new(to, rule.header.dst_len).ok()?)
            }
            RuleAttribute::Goto(to) => action = Action::Skip(to),
            RuleAttribute::Table(table) if rule.header.action == RuleAction::ToTable => {
                action = Action::Table(table)
            }
            _ => {}
        }
    }
    let condition = match mark {
        Some(mark) if rule.header.flags.contains(RuleFlags::Invert) => Condition::NotMarked { mark, mask },
        Some(mark) => Condition::Marked { mark, mask },
        None => other,
    };
    Some(Policy { ip, priority, condition, action })
}
