//! What a host's input firewall blocks, in a form that can be applied ahead of destination NAT.

use std::{net::IpAddr, ops::RangeInclusive};

use crate::{Family, Protocol};

/// The new connections that the host's firewall would block if they were for a local process. The filter is empty for a
/// host that accepts everything, and does not depend on which ports are published.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InputFilter {
    /// A connection is blocked if it matches any of these.
    pub blocked: Vec<FlowMatch>,
}

/// The connections that meet all of these conditions. Each list of ranges is sorted and not empty, and no two of its
/// ranges overlap or touch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowMatch {
    pub family: Family,
    pub protocol: Protocol,
    /// The interface that the connection arrives on. None matches any.
    pub interface: Option<InterfaceName>,
    /// Interfaces that the connection must not arrive on.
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
