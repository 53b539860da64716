//! A rule of iptables or nftables, and the facts that follow from it.

use std::{collections::HashMap, sync::LazyLock};

use selvedge_model::Protocol;

use super::Line;
use crate::{
    chains::{host_port_parent, service_hash},
    facts::{Claim, FIRST_MARK, Facts, Host, Location, Owner, Port, Subject, Tool, VirtualService},
};

#[derive(Default)]
pub struct FirewallRule<'a> {
    /// None if the line does not name it.
    pub chain: Option<&'a str>,
    pub destination: Option<Host<'a>>,
    pub protocol: Option<Protocol>,
    pub ports: Vec<Port<'a>>,
    /// Whether it applies to only some of the packets for its destination and ports.
    pub has_other_matches: bool,
    pub action: Action<'a>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Action<'a> {
    #[default]
    None,
    SendTo(Owner<'a>),
    /// kube-proxy's rule for a service that has no endpoints.
    RejectForNoEndpoints,
    /// Sets some bits of the mark. That is a flag, and does not select a service.
    Flag {
        mask: u32,
    },
    Other,
}

impl<'a> FirewallRule<'a> {
    pub fn match_destination(&mut self, word: &'a str) {
        self.has_other_matches |= word.starts_with('!');
        self.destination = (!is_anywhere(word)).then(|| Host::parse(word));
    }

    /// Ranges are left out.
    pub fn match_ports(&mut self, ports: impl IntoIterator<Item = &'a str>) {
        self.ports = ports.into_iter().filter_map(port).collect();
        self.has_other_matches |= self.ports.is_empty();
    }

    pub fn into_line(self, tool: Tool) -> Line<'a> {
        // A protocol is only ever matched in front of these chains together with a port.
        let lacks_port = matches!(self.action, Action::SendTo(Owner::Chain(to)) if is_owners(to))
            && self.protocol.is_some()
            && self.ports.is_empty()
            && !self.has_other_matches;
        if lacks_port { Line::Incomplete(tool) } else { Line::Rule(tool, self) }
    }

    /// Whether this is more likely the start of a longer rule than a whole one.
    pub fn looks_cut(&self) -> bool {
        match self.action {
            Action::None => true,
            Action::Flag { mask } => mask.count_ones() % 4 == 0 && (mask + 1).is_power_of_two(),
            // In `iptables-save`, whose lines name their chain, a mask follows the mark.
            Action::SendTo(Owner::Mark(mark)) => mark < FIRST_MARK && self.chain.is_none(),
            Action::SendTo(Owner::Translation(to)) => Host::parse(to).address().is_some(),
            Action::SendTo(Owner::Chain(to)) => ["MARK", "DNAT"].iter().any(|target| target.starts_with(to)),
            Action::RejectForNoEndpoints | Action::Other => false,
        }
    }

    /// `chain` is the one whose header came last.
    pub fn add_to(self, facts: &mut Facts<'a>, at: Location<'a>, chain: Option<&'a str>) {
        let Self { destination, protocol, .. } = self;
        let chain = self.chain.or(chain);
        let mut ports = self.ports.iter().filter_map(|&port| Some((port, protocol?))).peekable();
        let owner = match self.action {
            Action::SendTo(owner) => owner,
            Action::RejectForNoEndpoints => {
                let frontends = ports.map(|port| Subject { host: destination, port: Some(port) });
                return facts.virtual_services.extend(frontends.map(|frontend| VirtualService {
                    at,
                    mark: None,
                    frontend: Some(frontend),
                    backends: Vec::new(),
                    is_complete: true,
                }));
            }
            _ => return facts.others += 1,
        };
        facts.chains.add_hop(at, chain, owner);
        let claim = |port| Claim { at, chain, destination, port, owner };
        let is_one_address = destination.is_some_and(|host| !host.to_string().contains('/'));
        match owner {
            _ if self.has_other_matches => facts.others += 1,
            Owner::Chain(to) if !is_owners(to) => facts.others += 1,
            _ if ports.peek().is_some() => facts.claims.extend(ports.map(Some).map(claim)),
            Owner::Mark(_) if is_one_address => facts.claims.push(claim(None)),
            _ => facts.others += 1,
        }
    }
}

/// Describes kube-proxy's chains as the virtual services that they stand for.
pub fn add_virtual_services(facts: &mut Facts<'_>) {
    for claim in &facts.claims {
        if let Owner::Chain(chain) = claim.owner
            && service_hash(chain).is_some()
            && let Some(backends) = facts.chains.backends(claim.at.listing, chain)
        {
            let frontend = Some(claim.subject());
            let service = VirtualService { at: claim.at, mark: None, frontend, backends, is_complete: false };
            facts.virtual_services.push(service);
        }
    }
}

fn is_owners(chain: &str) -> bool {
    host_port_parent(chain).is_some() || service_hash(chain).is_some()
}

pub fn is_anywhere(word: &str) -> bool {
    ["anywhere", "0.0.0.0/0", "::/0"].contains(&word)
}

/// The outer None means that the word is not a protocol. The inner None means `all`, or a protocol without ports.
pub fn protocol(word: &str) -> Option<Option<Protocol>> {
    match word.parse::<u8>() {
        Ok(number) => Some(Protocol::from_number(number)),
        Err(_) if ["all", "icmp", "ipv6-icmp"].contains(&word) => Some(None),
        Err(_) => word.parse().ok().map(Some),
    }
}

/// `VALUE` or `VALUE/MASK`.
pub fn set_mark(word: &str) -> Option<Action<'static>> {
    let hex = |word: &str| u32::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let (value, mask) = word.split_once('/').unwrap_or((word, "0xffffffff"));
    let mark = hex(value).or(value.parse().ok())?;
    Some(match hex(mask)? {
        u32::MAX => Action::SendTo(Owner::Mark(mark)),
        mask => Action::Flag { mask },
    })
}

/// `ADDRESS[:PORT]`. Either may be a range, and the address may be missing.
pub fn translate(word: &str) -> Option<Action<'_>> {
    let first = word.split('-').next()?;
    let is_whole = first.starts_with(':') || Host::of_socket(first).address().is_some();
    (is_whole && !word.ends_with(':')).then_some(Action::SendTo(Owner::Translation(word)))
}

/// None for a range.
pub fn port(word: &str) -> Option<Port<'_>> {
    static NAMES: LazyLock<HashMap<String, u16>> = LazyLock::new(|| {
        let services = std::fs::read_to_string("/etc/services").unwrap_or_default();
        let entry = |line: &str| {
            let mut words = line.split_whitespace();
            Some((words.next()?.to_owned(), words.next()?.split('/').next()?.parse().ok()?))
        };
        services.lines().filter_map(entry).collect()
    });
    let number = word.parse().ok().or_else(|| NAMES.get(word).copied());
    let is_name = word.starts_with(char::is_alphabetic) && !word.contains(':');
    number.map(Port::Number).or(is_name.then_some(Port::Name(word)))
}
