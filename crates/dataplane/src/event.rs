//! What happens in the kernel between two writes. The data plane's threads report it, and its owner passes it back.

use std::sync::Arc;

use ipnet::IpNet;
use selvedge_netlink::route::RtnetlinkEvent;
use selvedge_plan::policy::Connection;

pub enum Event {
    /// Another program changed our table.
    TableChanged,
    /// Another program changed its own nftables rules, or may have.
    FirewallChanged,
    /// The kernel dropped notifications about nftables.
    NotificationsLost,
    /// Another program lowered a sysctl that we need.
    SysctlLowered,
    /// Another program detached one of the fast path's programs.
    ProgramRemoved,
    /// Another program changed links, addresses, routes or neighbours. These come from the owner's own monitor.
    Rtnetlink(Vec<RtnetlinkEvent>),
    /// Another pod network added a route to this destination.
    RouteAdded(IpNet),
    /// A peer that another pod network carries has answered through our tunnel.
    PeerReached,
    /// Conntrack has no stale entry left from the writes up to this one.
    Collected(Ticket),
    /// Policy is in log-only mode, and would have denied this connection.
    WouldDeny(Connection),
}

/// Identifies a write, together with all writes before it. Later tickets compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);

pub type Notify = Arc<dyn Fn(Event) + Send + Sync>;
