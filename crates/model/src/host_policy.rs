//! What a host's own firewall rules ask for, where Selvedge's rules have to repeat that.

use std::{net::IpAddr, ops::RangeInclusive};

use crate::{Family, Protocol};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostPolicy {
    pub input: InputFilter,
    /// The connections that the host's rules exempt from source NAT. An accept in their chain does not stop ours.
    pub nat_exemptions: Vec<FlowMatch>,
}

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
    /// None matches any, whatever the ports.
    pub protocol: Option<Protocol>,
    /// The interface that the connection arrives on or, for source NAT, leaves by. None matches any.
    pub interface: Option<InterfaceName>,
    /// Interfaces that it must not be.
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
