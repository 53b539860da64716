//! What becomes of DNS queries when the agent has been killed, and so could not redirect them.
//!
//! The first query finds the port closed. The kernel's refusal marks the name server as down, and later queries go to
//! the backends of the [standby address](selvedge_model::Network::standby_name_servers), which are other nodes' agents.
//! If there is none, they are refused too. The next agent's table starts without the mark.
//!
//! A table that the agent's socket owns would vanish with the agent and lose no query. But while it exists, a saved
//! ruleset that lists it cannot be loaded, and that would break the host's firewall reloads.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use selvedge_model::{DNS_PORT, Family, Protocol};
use selvedge_netlink::nftables::{
    Data,
    Field::{self, Destination, Unspecified},
    Rule,
    Verdict::{Drop, Jump},
};

use super::{Chain, Stack, chain};
use crate::{
    allocations::NAME_SERVER_ZONE,
    ladder::Tier,
    schema::{At, Set, View},
};

/// After this long without a refusal, the node's own name server is tried again.
const DOWN_TIME: Duration = Duration::from_secs(10);

/// Each method returns nothing unless the node has a name server.
impl Stack {
    /// The cluster's address for DNS, and the address at which this node's agent listens.
    fn name_server(&self) -> Option<(IpAddr, IpAddr)> {
        let range = self.services.first().filter(|_| self.capabilities.name_servers)?;
        Some((range.gateway(), self.subnet?.gateway()))
    }

    fn while_down(&self, rule: Rule) -> Rule {
        rule.in_set(&[Unspecified], &self.set(Set::NameServerDown))
    }

    /// For what the node sends from its gateway address, before NAT.
    pub(super) fn notice_name_server_refusals(&self) -> Vec<Rule> {
        let Some((_, gateway)) = self.name_server() else { return Vec::new() };
        let port = DNS_PORT.to_be_bytes();
        // The ICMP protocol number, the type and code of "port unreachable", and the offsets of the quoted destination
        // and its port.
        let (icmp, unreachable, address_at, port_at) =
            if self.family == Family::V4 { (1, [3, 3], 24, 30) } else { (58, [1, 4], 32, 50) };
        let datagram = (self.rule().protocol(icmp).transport_bytes(0, &unreachable))
            .transport_bytes(address_at, Data::default().address(gateway).bytes())
            .transport_bytes(port_at, &port);
        // Only a reset that answers a SYN has the sequence number 0.
        let reset = (self.rule().protocol(Protocol::Tcp.number()).transport_bytes(0, &port))
            .transport_bytes(4, &[0; 4])
            .transport_bytes(13, &[0x14]);
        [datagram, reset].map(|rule| rule.then(Jump(self.name("dns_refused")))).into()
    }

    /// For a query, before conntrack. A resolver that retries from the same port would otherwise follow its first
    /// query's translation to the closed port.
    pub(super) fn forget_name_server_flows(&self) -> Option<Rule> {
        let (address, _) = self.name_server()?;
        let query = self.rule().within(Destination, address.into()).protocol(Protocol::Udp.number());
        Some(self.while_down(query).set_zone(NAME_SERVER_ZONE))
    }

    /// For a new connection from inside the cluster.
    pub(super) fn divert_to_standby(&self) -> Option<Rule> {
        let (address, _) = self.name_server()?;
        let query = self.rule().within(Destination, address.into()).port(53);
        Some(self.while_down(query).then(Jump(self.name("dns_standby"))))
    }

    /// For a query that is about to be refused. The kernel sends a client one ICMP error a second, and its other
    /// lookups would time out. That limit does not apply to a loopback address, which the agent would never answer.
    pub(super) fn lift_refusal_limit(&self) -> Option<Rule> {
        let (_, gateway) = self.name_server().filter(|_| self.family == Family::V4)?;
        let query = self.rule().within(Destination, gateway.into()).protocol(Protocol::Udp.number());
        Some(self.while_down(query.port(DNS_PORT)).snat_to(Ipv4Addr::LOCALHOST.into()))
    }

    pub(super) fn name_server_chains(&self) -> Vec<Chain> {
        if self.name_server().is_none() {
            return Vec::new();
        }
        let refused = [
            self.rule().in_set(&[Unspecified], &self.set(Set::NameServerRestarting)).then(Drop),
            self.rule().update(&self.set(Set::NameServerDown), &[Unspecified], &[], DOWN_TIME),
        ];
        // A key cannot contain a constant, so the standby address is computed from the name server's.
        let draw = |modulus| {
            let key = [Field::EvenDestination, Field::Protocol, Field::Port, Field::Random { modulus }];
            self.rule().dnat_from(&key, &self.set(Set::Backends(View::Inside, At::Exact)))
        };
        vec![
            chain(self.name("dns_refused"), refused),
            chain(
                self.name("dns_standby"),
                [Tier::Several, Tier::Few].into_iter().flat_map(Tier::rungs).map(draw),
            ),
        ]
    }
}
