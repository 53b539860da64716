//! Routing rules, which select a routing table, as `ip rule` shows them.

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelRule, GetRule, NewRule},
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};

use super::{CREATE, KERNEL_PROTOCOL, Routing};
use crate::{Result, nftables::Ip, socket::unless};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoutingRule {
    pub ip: Ip,
    pub priority: u32,
    pub condition: Condition,
    pub action: Action,
    pub owner: RuleOwner,
}

/// Says which program a rule belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RuleOwner {
    Protocol(u8),
    /// The rule has the kernel's protocol, which is the only one that systemd-networkd does not delete. Its owner knows
    /// it by `suppress_ifgroup TAG`, which has no effect while no link is in that group.
    Tag(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    Always,
    Marked {
        mark: u32,
        mask: u32,
    },
    NotMarked {
        mark: u32,
        mask: u32,
    },
    ArrivedOn(String),
    From(IpNet),
    To(IpNet),
    /// An outgoing link or a VRF. Such a rule can only be read.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Table(u32),
    /// Looks only at the table's routes whose prefix is longer than this: `suppress_prefixlength`.
    LongerPrefixes(u32, u8),
    /// Ends the lookup without a route.
    Refuse,
    /// Jumps to the rule with this priority.
    Skip(u32),
    Nothing,
}

impl Routing {
    pub fn rules(&mut self) -> Result<Vec<RoutingRule>> {
        self.dump(GetRule(RuleMessage::default()), |reply| {
            if let NewRule(message) = reply { read(message) } else { None }
        })
    }

    pub fn add_rule(&mut self, rule: &RoutingRule) -> Result<()> {
        unless(self.change(NewRule(message(rule)), CREATE), &[libc::EEXIST])
    }

    pub fn delete_rule(&mut self, rule: &RoutingRule) -> Result<()> {
        unless(self.change(DelRule(message(rule)), 0), &[libc::ENOENT])
    }
}

fn message(rule: &RoutingRule) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = if rule.ip == Ip::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
    message.attributes = match rule.owner {
        RuleOwner::Protocol(protocol) => vec![RuleAttribute::Protocol(protocol.into())],
        RuleOwner::Tag(tag) => {
            vec![RuleAttribute::Protocol(KERNEL_PROTOCOL.into()), RuleAttribute::SuppressIfGroup(tag)]
        }
    };
    message.attributes.push(RuleAttribute::Priority(rule.priority));
    match rule.condition {
        Condition::Always | Condition::Other => {}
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
        Action::LongerPrefixes(table, length) => {
            message.attributes.push(RuleAttribute::SuppressPrefixLen(length.into()));
            (RuleAction::ToTable, Some(RuleAttribute::Table(table)))
        }
        Action::Refuse => (RuleAction::Unreachable, None),
        Action::Skip(priority) => (RuleAction::Goto, Some(RuleAttribute::Goto(priority))),
        Action::Nothing => (RuleAction::Nop, None),
    };
    message.header.action = action;
    message.attributes.extend(detail);
    message
}

/// Of several conditions, the one that is most likely to be the narrowest is kept.
fn read(message: RuleMessage) -> Option<RoutingRule> {
    let ip = match message.header.family {
        AddressFamily::Inet => Ip::V4,
        AddressFamily::Inet6 => Ip::V6,
        _ => return None,
    };
    let (mut priority, mut protocol, mut tag) = (0, 0, None);
    let (mut mark, mut mask, mut link, mut to, mut from) = (None, u32::MAX, None, None, None);
    let (mut target, mut suppressed) = (0, None);
    for attribute in message.attributes {
        match attribute {
            RuleAttribute::Priority(number) => priority = number,
            RuleAttribute::Protocol(number) => protocol = number.into(),
            RuleAttribute::SuppressIfGroup(group) => tag = Some(group),
            RuleAttribute::FwMark(value) => mark = Some(value),
            RuleAttribute::FwMask(value) => mask = value,
            RuleAttribute::Iifname(name) => link = Some(Condition::ArrivedOn(name)),
            RuleAttribute::Oifname(_) | RuleAttribute::L3MDev(true) => link = Some(Condition::Other),
            RuleAttribute::Source(address) => from = IpNet::new(address, message.header.src_len).ok(),
            RuleAttribute::Destination(address) => to = IpNet::new(address, message.header.dst_len).ok(),
            RuleAttribute::Goto(number) | RuleAttribute::Table(number) => target = target.max(number),
            RuleAttribute::SuppressPrefixLen(length) => suppressed = u8::try_from(length).ok(),
            _ => {}
        }
    }
    let is_inverted = message.header.flags.contains(RuleFlags::Invert);
    let condition = match mark {
        Some(mark) if is_inverted => Condition::NotMarked { mark, mask },
        None if is_inverted => Condition::Always,
        Some(mark) => Condition::Marked { mark, mask },
        None => link.or(to.map(Condition::To)).or(from.map(Condition::From)).unwrap_or(Condition::Always),
    };
    let action = match message.header.action {
        RuleAction::ToTable => {
            suppressed.map_or(Action::Table(target), |length| Action::LongerPrefixes(target, length))
        }
        RuleAction::Goto => Action::Skip(target),
        RuleAction::Nop => Action::Nothing,
        _ => Action::Refuse,
    };
    let owner =
        tag.filter(|_| protocol == KERNEL_PROTOCOL).map_or(RuleOwner::Protocol(protocol), RuleOwner::Tag);
    Some(RoutingRule { ip, priority, condition, action, owner })
}
