//! What a host's input firewall keeps out, in a form that can be applied ahead of destination NAT.

use std::{net::IpAddr, ops::RangeInclusive};

use crate::{Family, Protocol};

/// The new connections that the host would not let a process of its own receive. It is empty for a host that lets
/// everything in, and says nothing of which ports are published.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InputFilter {
    /// A connection is blocked if it matches any of these.
    pub blocked: Vec<FlowMatch>,
}

/// The connections that meet all of these conditions. Each list of ranges is sorted, is not empty, and has no two
/// that overlap or touch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowMatch {
    pub family: Family,
    pub protocol: Protocol,
    /// The link that it arrives on. None for any.
    pub interface: Option<InterfaceName>,
    /// Links that it does not arrive on.
    pub except_interfaces: Vec<InterfaceName>,
    pub sources: Vec<RangeInclusive<IpAddr>>,
    pub destinations: Vec<RangeInclusive<IpAddr>>,
    pub source_ports: Vec<RangeInclusive<u16>>,
    pub ports: Vec<RangeInclusive<u16>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum InterfaceName {
    Exact(String),
    /// `eth*` in nftables, and `eth+` in iptables.
    Prefix(String),
}
