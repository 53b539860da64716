//! Serves published ports on 127.0.0.1 without `route_localnet`.
//!
//! The kernel routes no packet from or to 127.0.0.0/8 by another link than `lo`. That sysctl lifts the ban, and then
//! only a firewall rule keeps neighbours from the host's loopback listeners, until somebody flushes it. So the sysctl
//! stays off, and a translated connection shows another address for the time of each route lookup:
//!
//! | | during the lookup | put back |
//! |---|---|---|
//! | a request's source | 0.0.0.0, for which the kernel picks one | before source NAT |
//! | a reply's destination | the address that it was sent to | before local delivery |
//!
//! Without these rules 127.0.0.1 is not served, and nothing is open.

use selvedge_model::Family;
use selvedge_netlink::{
    Result,
    nftables::{
        Batch,
        Field::{Destination, OriginalSource, ReplyDestination, ReplySource, Source, Unspecified},
        Ip, Nftables, Rule,
    },
};

use super::{Stack, loopback};

/// How connections from 127.0.0.1 get past the route lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopbackRouting {
    Rewrite,
    /// The fallback, because recent kernels let no rule write to a header inside a user namespace.
    RouteLocalnet,
}

impl LoopbackRouting {
    /// Tests whether the kernel accepts a rule that rewrites a header, in a table that the same transaction deletes.
    pub fn probe(nftables: &mut Nftables) -> Result<Self> {
        let mut batch = Batch::new("selvedge_probe");
        batch.add_table();
        batch.add_chain("probe", None);
        batch.add_rule("probe", &Rule::on(Ip::V4).set_source(Unspecified));
        batch.delete_table();
        match nftables.commit(batch) {
            Err(error) if error.is(libc::EPERM) => Ok(Self::RouteLocalnet),
            result => result.map(|()| Self::Rewrite),
        }
    }
}

/// Each method returns None unless this stack rewrites loopback addresses.
impl Stack {
    /// For a connection's first packet, just before it is translated.
    pub(super) fn hide_loopback_source(&self) -> Option<Rule> {
        Some(self.rewriting()?.within(Source, loopback(Family::V4)).set_source(Unspecified))
    }

    /// For a connection's later packets, after conntrack and before NAT.
    pub(super) fn hide_loopback_source_again(&self) -> Option<Rule> {
        let request = self.rewriting()?.within(Source, loopback(Family::V4)).translated(true).reply(false);
        Some(request.not_within(ReplySource, loopback(Family::V4)).set_source(Unspecified))
    }

    pub(super) fn restore_loopback_source(&self) -> Option<Rule> {
        let hidden = self.rewriting()?.within(Source, selvedge_model::unspecified(Family::V4).into());
        Some(hidden.within(OriginalSource, loopback(Family::V4)).set_source(OriginalSource))
    }

    /// For a reply, after NAT has given it its loopback destination.
    pub(super) fn hide_loopback_destination(&self) -> Option<Rule> {
        let reply =
            self.rewriting()?.within(Destination, loopback(Family::V4)).not_arrived_on("lo").reply(true);
        Some(reply.set_destination(ReplyDestination))
    }

    pub(super) fn restore_loopback_destination(&self) -> Option<Rule> {
        let reply =
            self.rewriting()?.within(OriginalSource, loopback(Family::V4)).not_arrived_on("lo").reply(true);
        Some(reply.set_destination(OriginalSource))
    }

    fn rewriting(&self) -> Option<Rule> {
        (self.family == Family::V4 && self.loopback_routing == LoopbackRouting::Rewrite).then(|| self.rule())
    }
}
