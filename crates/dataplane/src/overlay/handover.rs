//! Takes peers over from another network, such as flannel, that has routes to their subnets.
//!
//! The other network's routes are never changed. A peer gets no route of ours until it has replied to the [`Echo`].
//! Then routes to the two halves of its subnet win by being more specific. Removing those routes restores the old path.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_model::{AGENT_PORT, Subnet};
use selvedge_netlink::route::{LinkKind, NewRoutes, Route, Routing};
use selvedge_plan::{OverlayConfig, Peer};

use super::echo::Echo;
use crate::{
    allocations::ROUTE_PROTOCOL,
    event::{Event, Notify},
    sysctls,
    tunnel::{Lane, Tunnel},
};

/// How often peers are probed and the routes are read again, while another network has routes to any peer.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Handover {
    tunnel: Tunnel,
    echo: Echo,
    /// For each peer subnet that other software routes, the link that its route uses.
    foreign_routes: HashMap<Subnet, String>,
    /// The destinations of our own routes when the kernel was last read. They show which peers an earlier agent took
    /// over.
    found: HashSet<IpNet>,
    /// When probing began for each peer that has not replied, keyed by the peer's address on the tunnel.
    probing_since: HashMap<IpAddr, Instant>,
    last_round: Instant,
}

/// The network that carries the packets for one of a peer's subnets.
#[derive(Clone, Copy, PartialEq)]
pub enum Carrier {
    Ours,
    TakenOver,
    OtherNetwork,
}

impl Handover {
    pub fn open(tunnel: Tunnel, notify: &Notify) -> Result<Self> {
        let echo = Echo::new(notify.clone());
        let mut routes = NewRoutes::open()?;
        let notify = notify.clone();
        let report = move |route: Route| {
            if route.protocol != ROUTE_PROTOCOL {
                notify(Event::RouteAdded(route.destination));
            }
        };
        thread::Builder::new().name("routes".into()).spawn(move || while routes.wait(&report).is_ok() {})?;
        Ok(Self {
            tunnel,
            echo,
            foreign_routes: HashMap::new(),
            found: HashSet::new(),
            probing_since: HashMap::new(),
            last_round: Instant::now(),
        })
    }

    /// Our `own` routes and the `others` must make up the main table. Call [`carrier`](Self::carrier) for every peer afterwards.
    pub fn read_back<'a>(
        &mut self,
        routing: &mut Routing,
        [own, others]: [&[Route]; 2],
        config: &OverlayConfig,
        tunnel: Tunnel,
        lane: Option<Lane>,
        peers: impl Iterator<Item = &'a Peer>,
    ) -> Result<()> {
        self.tunnel = tunnel;
        self.last_round = Instant::now();
        if let Some(device) = lane.map(Lane::name) {
            self.echo
                .follow_device(device)
                .with_context(|| format!("cannot open UDP port {AGENT_PORT} on {device}"))?;
            // The two nodes of a pair do not switch over at the same instant, so the path is asymmetric for a while.
            sysctls::loosen_reverse_path(device)?;
        }
        self.found = own.iter().map(|route| route.destination).collect();
        let others: HashMap<_, _> =
            others.iter().filter_map(|route| Some((route.destination, route.next_hop.link()?))).collect();
        // A pod network that relies on a cloud's routers has only a local bridge, and reaches peers by the default
        // route.
        let has_bridge = config.subnets.iter().any(|own| others.contains_key(&own.net()));

        let mut names = HashMap::new();
        let before = std::mem::take(&mut self.probing_since);
        self.foreign_routes.clear();
        for (peer, &subnet) in peers.flat_map(|peer| peer.subnets.iter().map(move |subnet| (peer, subnet))) {
            let wider = std::iter::successors(Some(subnet.net()), IpNet::supernet);
            let foreign_link =
                wider.filter(|net| has_bridge || net.prefix_len() > 0).find_map(|net| others.get(&net));
            let Some(&index) = foreign_link.filter(|_| config.subnet(subnet.family()).is_some()) else {
                continue;
            };
            if let Entry::Vacant(name) = names.entry(index) {
                // If the link was just deleted, its routes were deleted too.
                let Ok(link) = routing.link_at(index) else { continue };
                if matches!(link.kind, LinkKind::Vxlan(_)) {
                    _ = sysctls::loosen_reverse_path(&link.name);
                }
                name.insert(link.name);
            }
            self.foreign_routes.insert(subnet, names[&index].clone());
            self.probing_since.extend(before.get_key_value(&on_device(self.tunnel, peer, config)));
        }
        Ok(())
    }

    /// The other network does not encrypt, so it loses a peer at once unless their traffic `may_be_clear`.
    pub fn carrier(
        &mut self,
        peer: &Peer,
        subnet: Subnet,
        config: &OverlayConfig,
        may_be_clear: bool,
    ) -> Carrier {
        let address = on_device(self.tunnel, peer, config);
        if !self.foreign_routes.contains_key(&subnet) {
            return Carrier::Ours;
        }
        if peer.overlay_pending && may_be_clear {
            self.echo.forget(address);
            self.probing_since.remove(&address);
            return Carrier::OtherNetwork;
        }
        let is_found = |&subnet: &Subnet| halves(subnet).all(|half| self.found.contains(&half));
        if !may_be_clear || peer.subnets.iter().any(is_found) || self.echo.has_replied(address) {
            self.probing_since.remove(&address);
            return Carrier::TakenOver;
        }
        self.probing_since.entry(address).or_insert_with(Instant::now);
        Carrier::OtherNetwork
    }

    /// Probes the peers that have not replied yet. Call this after their neighbour entries are written.
    pub fn probe(&self) {
        for &peer in self.probing_since.keys() {
            self.echo.probe(peer);
        }
    }

    /// When the kernel should be read again.
    pub fn due(&self) -> Option<Instant> {
        (!self.foreign_routes.is_empty() || !self.echo.is_open()).then(|| self.last_round + PROBE_INTERVAL)
    }

    /// If another network still carries the peer's traffic, a message that names the link and the reason.
    pub fn pending_reason(&self, peer: &Peer, config: &OverlayConfig) -> Option<String> {
        let device = Lane::Clear.name();
        let port = self.tunnel.port();
        let link = peer.subnets.iter().find_map(|subnet| self.foreign_routes.get(subnet))?;
        let reason = if peer.overlay_pending {
            "it does not run Selvedge's overlay yet".into()
        } else if !self.echo.is_open() {
            format!(
                "another process has UDP port {AGENT_PORT}, which is needed to try the overlay; `ss -uanp` names it"
            )
        } else if self.probing_since.get(&on_device(self.tunnel, peer, config))?.elapsed() < PROBE_INTERVAL {
            "the overlay to it is being tried".into()
        } else {
            format!(
                "nothing comes back from it through the overlay; let UDP port {port} through between \
                 nodes, and UDP port {AGENT_PORT} on {device}, or choose another --vxlan-port"
            )
        };
        Some(format!("it is still reached by {link}: {reason}"))
    }
}

/// An address of the peer that a socket bound to the tunnel's device reaches without a route.
fn on_device(tunnel: Tunnel, peer: &Peer, config: &OverlayConfig) -> IpAddr {
    let shared = peer.subnets.iter().find(|subnet| config.subnet(subnet.family()).is_some());
    tunnel.next_hop(peer, *shared.unwrap_or(&peer.subnets[0]))
}

pub fn halves(subnet: Subnet) -> impl Iterator<Item = IpNet> {
    subnet.net().subnets(subnet.net().prefix_len() + 1).into_iter().flatten()
}
