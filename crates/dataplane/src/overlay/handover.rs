//! Takes peers over from another network, such as flannel, that has routes to their subnets.
//!
//! Its routes are never touched. A peer gets none of ours until the [`Echo`] has come back from it. Then a route to
//! each half of its subnet wins by being more specific. Without those, all is as it was.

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
use crate::{Notice, Notify, allocations::ROUTE_PROTOCOL, sysctls, tunnel::Tunnel};

/// How often peers are asked, and the routes read again, while another network has any.
const PERIOD: Duration = Duration::from_secs(2);

pub struct Handover {
    tunnel: Tunnel,
    echo: Echo,
    /// The link by which other software routes each peer's subnet, if it does.
    rivals: HashMap<Subnet, String>,
    /// Where our own routes led when the kernel was last read. An earlier agent may have taken a peer over.
    found: HashSet<IpNet>,
    /// Since when each peer that has not answered is asked, by its address on the device.
    asked: HashMap<IpAddr, Instant>,
    last_round: Instant,
}

/// Who carries the packets for one of a peer's subnets.
#[derive(Clone, Copy, PartialEq)]
pub enum Carrier {
    Ours,
    OursAheadOfRival,
    Rival,
}

impl Handover {
    pub fn open(tunnel: Tunnel, notify: &Notify) -> Result<Self> {
        let echo = Echo::new(notify.clone());
        let (mut routes, notify) = (NewRoutes::open()?, notify.clone());
        let tell = move |route: Route| {
            if route.protocol != ROUTE_PROTOCOL {
                notify(Notice::Routed(route.destination));
            }
        };
        thread::Builder::new().name("routes".into()).spawn(move || while routes.wait(&tell).is_ok() {})?;
        Ok(Self {
            tunnel,
            echo,
            rivals: HashMap::new(),
            found: HashSet::new(),
            asked: HashMap::new(),
            last_round: Instant::now(),
        })
    }

    /// `routes` are all of the main table. Call [`carrier`](Self::carrier) for every peer afterwards.
    pub fn read_back<'a>(
        &mut self,
        routing: &mut Routing,
        routes: &[Route],
        config: &OverlayConfig,
        tunnel: Tunnel,
        peers: impl Iterator<Item = &'a Peer>,
    ) -> Result<()> {
        self.tunnel = tunnel;
        let device = tunnel.name();
        self.echo
            .follow_device(device)
            .with_context(|| format!("cannot open UDP port {AGENT_PORT} on {device}"))?;
        self.last_round = Instant::now();
        // The two nodes of a pair do not change over at the same instant.
        sysctls::loosen_reverse_path(device)?;
        let (own, others): (Vec<&Route>, _) =
            routes.iter().partition(|route| route.protocol == ROUTE_PROTOCOL);
        self.found = own.iter().map(|route| route.destination).collect();
        let others: HashMap<_, _> =
            others.iter().filter_map(|route| Some((route.destination, route.next_hop.link()?))).collect();
        // A pod network that leaves the rest to a cloud's routers has only a bridge, and the default route.
        let has_bridge = config.subnets.iter().any(|own| others.contains_key(&own.net()));

        let (mut names, before) = (HashMap::new(), std::mem::take(&mut self.asked));
        self.rivals.clear();
        for (peer, &subnet) in peers.flat_map(|peer| peer.subnets.iter().map(move |subnet| (peer, subnet))) {
            let wider = std::iter::successors(Some(subnet.net()), IpNet::supernet);
            let rival =
                wider.filter(|net| has_bridge || net.prefix_len() > 0).find_map(|net| others.get(&net));
            let Some(&index) = rival.filter(|_| config.subnet(subnet.family()).is_some()) else { continue };
            if let Entry::Vacant(name) = names.entry(index) {
                // A link that has just gone has taken its routes with it.
                let Ok(link) = routing.link_at(index) else { continue };
                if matches!(link.kind, LinkKind::Vxlan(_)) {
                    _ = sysctls::loosen_reverse_path(&link.name);
                }
                name.insert(link.name);
            }
            self.rivals.insert(subnet, names[&index].clone());
            self.asked.extend(before.get_key_value(&on_device(self.tunnel, peer, config)));
        }
        Ok(())
    }

    pub fn carrier(&mut self, peer: &Peer, subnet: Subnet, config: &OverlayConfig) -> Carrier {
        let address = on_device(self.tunnel, peer, config);
        if !self.rivals.contains_key(&subnet) {
            return Carrier::Ours;
        }
        if peer.overlay_pending {
            self.echo.forget(address);
            self.asked.remove(&address);
            return Carrier::Rival;
        }
        let is_found = |&subnet: &Subnet| halves(subnet).all(|half| self.found.contains(&half));
        if peer.subnets.iter().any(is_found) || self.echo.has_answered(address) {
            self.asked.remove(&address);
            return Carrier::OursAheadOfRival;
        }
        self.asked.entry(address).or_insert_with(Instant::now);
        Carrier::Rival
    }

    /// Call this once the neighbours are written.
    pub fn ask(&self) {
        for &peer in self.asked.keys() {
            self.echo.ask(peer);
        }
    }

    /// When the kernel should be read again.
    pub fn due(&self) -> Option<Instant> {
        (!self.rivals.is_empty() || !self.echo.is_open()).then(|| self.last_round + PERIOD)
    }

    /// The link by which the peer is still reached, if that is another network's, and why.
    pub fn obstacle(&self, peer: &Peer, config: &OverlayConfig) -> Option<String> {
        let (device, port) = (self.tunnel.name(), self.tunnel.port());
        let link = peer.subnets.iter().find_map(|subnet| self.rivals.get(subnet))?;
        let why = if peer.overlay_pending {
            "it does not run Selvedge's overlay yet".into()
        } else if !self.echo.is_open() {
            format!(
                "another process has UDP port {AGENT_PORT}, which is needed to try the overlay; `ss -uanp` names it"
            )
        } else if self.asked.get(&on_device(self.tunnel, peer, config))?.elapsed() < PERIOD {
            "the overlay to it is being tried".into()
        } else {
            format!(
                "nothing comes back from it through the overlay; let UDP port {port} through between \
                 nodes, and UDP port {AGENT_PORT} on {device}, or choose another --vxlan-port"
            )
        };
        Some(format!("it is still reached by {link}: {why}"))
    }
}

/// An address of the peer's that a socket on the device reaches with no route.
fn on_device(tunnel: Tunnel, peer: &Peer, config: &OverlayConfig) -> IpAddr {
    let shared = peer.subnets.iter().find(|subnet| config.subnet(subnet.family()).is_some());
    tunnel.next_hop(peer, *shared.unwrap_or(&peer.subnets[0]))
}

pub fn halves(subnet: Subnet) -> impl Iterator<Item = IpNet> {
    subnet.net().subnets(subnet.net().prefix_len() + 1).into_iter().flatten()
}
