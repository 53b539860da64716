//! Picks out the rtnetlink events that may have damaged the overlay.

use selvedge_netlink::route::{MAIN_TABLE, RtnetlinkEvent};
use selvedge_plan::OverlayConfig;

use super::{KernelState, Overlay};

impl Overlay {
    /// Whether the overlay should be read back from the kernel because of `event`.
    pub fn is_affected_by(&self, event: &RtnetlinkEvent, config: &OverlayConfig) -> bool {
        let KernelState::SetUp(underlay) = self.state else { return false };
        let affects_routes = match *event {
            // When a link goes down or loses an address, the kernel deletes its IPv4 routes without an event for them.
            RtnetlinkEvent::Link { ref link, is_toggled, .. } => is_toggled && Some(link.index) == underlay,
            RtnetlinkEvent::Address { address, .. } => address.net.addr() == config.address,
            RtnetlinkEvent::Route { table: MAIN_TABLE, destination, .. } => {
                self.routes.written().contains_key(&destination)
            }
            RtnetlinkEvent::Route { table, .. } => self.reply_routes.has_table(table),
            RtnetlinkEvent::Neighbour { .. } => false,
            RtnetlinkEvent::RoutingRule | RtnetlinkEvent::Lost => true,
        };
        affects_routes || self.lanes.is_affected_by(event, config)
    }
}
