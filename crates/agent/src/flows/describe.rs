//! Turns the addresses of a connection into names, and its fate into a reason.

use std::net::IpAddr;

use selvedge_api::flows::{Connection, Denial, End, Outcome};
use selvedge_dataplane::{Fate, FlowKey};
use selvedge_model::{AGENT_PORT, Frontend, MESH_PORT, Protocol};
use selvedge_plan::{FrontendPlan, Planner, policy};
use selvedge_workloads::Workloads;

use crate::catalog::Catalog;

pub struct Context<'a, C> {
    pub catalog: &'a C,
    pub planner: &'a Planner,
    pub local: &'a Workloads,
}

impl<C: Catalog> Context<'_, C> {
    pub fn is_of_cluster(&self, key: &FlowKey) -> bool {
        let is_inside = |address: IpAddr| self.planner.cluster().subnet_owner(address.into()).is_some();
        key.frontend.is_some() || is_inside(key.client) || is_inside(key.destination.ip())
    }

    /// `doctor` sends probes between workloads and gateways, and a suggested policy must not allow those. It sends none
    /// that policy would drop, so such a connection is somebody else's.
    pub fn is_probe(&self, key: &FlowKey) -> bool {
        let cluster = self.planner.cluster();
        let is_gateway = |address: IpAddr| {
            let node = cluster.subnet_owner(address.into()).and_then(|name| cluster.node(name));
            node.is_some_and(|node| node.subnets.iter().any(|subnet| subnet.gateway() == address))
        };
        let has_probe_ends = match key.destination.port() {
            AGENT_PORT => is_gateway(key.destination.ip()) || is_gateway(key.client),
            MESH_PORT => is_gateway(key.destination.ip()),
            _ => false,
        };
        let has_passed = key.fate == Fate::Forwarded || key.fate == Fate::Denied && self.policy_only_logs();
        has_probe_ends && has_passed && key.protocol == Protocol::Tcp.number() && key.frontend.is_none()
    }

    fn policy_only_logs(&self) -> bool {
        self.planner.cluster().network().is_some_and(|network| network.capabilities.policy_only_logs)
    }

    pub fn describe(&self, key: FlowKey) -> Connection {
        let protocol = Protocol::from_number(key.protocol);
        let called =
            key.frontend.or(matches!(key.fate, Fate::Refused | Fate::Dropped).then_some(key.destination));
        let frontend = called.zip(protocol).map(|(to, protocol)| Frontend {
            address: to.ip(),
            protocol,
            port: to.port(),
        });
        let service = frontend.and_then(|frontend| self.catalog.service_at(frontend, self.planner));
        let planned = frontend.and_then(|frontend| self.planned(frontend));
        let (outcome, reason, denial) = match key.fate {
            Fate::Forwarded => (Outcome::Forwarded, None, None),
            Fate::Denied => self.judge(key),
            Fate::Dropped if planned.is_some_and(|planned| !planned.allows_client(key.client)) => {
                (Outcome::Denied, Some("the client is not in the service's source ranges".into()), None)
            }
            Fate::Dropped => (Outcome::Denied, Some("the host's firewall closes the port".into()), None),
            Fate::Refused if planned.is_some_and(|planned| planned.closed) => {
                (Outcome::Denied, Some("the port is not published at this address".into()), None)
            }
            Fate::Refused if service.is_some() || planned.is_some() => {
                (Outcome::Refused, Some("no backend is in rotation".into()), None)
            }
            Fate::Refused => (Outcome::Refused, Some("no service has this address and port".into()), None),
        };
        Connection {
            client: self.end(key.client),
            destination: self.end(key.destination.ip()),
            protocol: protocol.map_or_else(|| protocol_name(key.protocol), |protocol| protocol.to_string()),
            port: protocol.map(|_| key.destination.port()),
            service,
            frontend: key.frontend,
            outcome,
            reason,
            denial,
        }
    }

    fn end(&self, address: IpAddr) -> End {
        let workload = self.catalog.workload_at(address, self.planner.cluster(), self.local);
        End { address, workload, node: None, is_node: false }
    }

    fn planned(&self, frontend: Frontend) -> Option<&FrontendPlan> {
        let frontends = &self.planner.plan().frontends;
        frontends.get(&frontend).or(frontends.get(&frontend.at_any_address())).map(|planned| &**planned)
    }

    /// The kernel's rules do not know which policy they came from, so the connection is judged again.
    fn judge(&self, key: FlowKey) -> (Outcome, Option<String>, Option<Denial>) {
        let network = self.planner.cluster().network();
        let is_virtual = |address| {
            network.iter().flat_map(|network| &network.services).any(|range| range.contains(address))
        };
        let connection = policy::Connection {
            source: key.client,
            destination: key.destination.ip(),
            port: Protocol::from_number(key.protocol).map(|protocol| (protocol, key.destination.port())),
            is_published: key.frontend.is_some_and(|frontend| !is_virtual(frontend.ip())),
        };
        let outcome = if self.policy_only_logs() { Outcome::WouldBeDenied } else { Outcome::Denied };
        match self.planner.decisions(&connection).into_iter().find(|decision| !decision.allowed) {
            Some(policy::Decision { direction, policies, rule, reason, .. }) => {
                (outcome, Some(format!("{direction}: {reason}")), Some(Denial { direction, policies, rule }))
            }
            None => (outcome, Some("a policy or a workload has changed since".into()), None),
        }
    }
}

fn protocol_name(number: u8) -> String {
    match i32::from(number) {
        libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6 => "icmp".into(),
        _ => number.to_string(),
    }
}
