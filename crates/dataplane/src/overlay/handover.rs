//! Takes peers over from another network, such as flannel, that has routes to their subnets.
//!
//! Its routes are never touched. Ours lie behind them, and carry only the [`Echo`] until that has come back.
//! Then a route to each half of the subnet wins by being more specific. Without those, all is as it was.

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
use selvedge_plan::Peer;

use super::{DEVICE, ROUTE_PROTOCOL, echo::Echo};
use crate::{Notice, Notify, sysctls};

/// Behind the default of either family.
pub const METRIC: u32 = 2048;

/// How often peers are asked, and the routes read again, while another network has any.
const PERIOD: Duration = Duration::from_secs(2);

pub struct Handover {
    echo: Echo,
    /// The link of each of other software's routes.
    rivals: HashMap<IpNet, String>,
    /// Where our own routes led when the kernel was last read. An earlier agent may have taken a peer over.
    found: HashSet<IpNet>,
    /// The gateways of the peers that have a rival, and since when each is asked, if it is.
    contested: HashMap<IpAddr, Option<Instant>>,
    last_round: Instant,
}

impl Handover {
    pub fn open(notify: &Notify) -> Result<Self> {
        let echo = Echo::open(notify.clone())
            .with_context(|| format!("cannot open UDP port {AGENT_PORT} on {DEVICE}"))?;
        let (mut routes, notify) = (NewRoutes::open()?, notify.clone());
        let tell = move |route: Route| {
            if route.protocol != ROUTE_PROTOCOL {
                notify(Notice::Routed(route.destination));
            }
        };
        thread::Builder::new().name("routes".into()).spawn(move || while routes.wait(&tell).is_ok() {})?;
        let (rivals, found, contested) = Default::default();
        Ok(Self { echo, rivals, found, contested, last_round: Instant::now() })
    }

    /// `routes` are all of the main table. Call [`admits`](Self::admits) for every peer afterwards.
    pub fn read_back(
        &mut self,
        routing: &mut Routing,
        routes: &[Route],
        peers: &HashSet<IpNet>,
    ) -> Result<()> {
        self.echo.follow_device()?;
        self.last_round = Instant::now();
        // The two nodes of a pair do not change over at the same instant.
        sysctls::loosen_reverse_path(DEVICE)?;
        let (own, others): (Vec<&Route>, _) =
            routes.iter().partition(|route| route.protocol == ROUTE_PROTOCOL);
        self.found = own.iter().map(|route| route.destination).collect();
        self.rivals.clear();
        let mut names = HashMap::new();
        for route in others.into_iter().filter(|route| peers.contains(&route.destination)) {
            let Some(index) = route.next_hop.link().filter(|_| route.metric < Some(METRIC)) else { continue };
            if let Entry::Vacant(name) = names.entry(index) {
                // A link that has just gone has taken its routes with it.
                let Ok(link) = routing.link_at(index) else { continue };
                if matches!(link.kind, LinkKind::Vxlan(_)) {
                    _ = sysctls::loosen_reverse_path(&link.name);
                }
                name.insert(link.name);
            }
            self.rivals.insert(route.destination, names[&index].clone());
        }
        let gateways: HashSet<_> = self.rivals.keys().map(|&net| Subnet::from(net).gateway()).collect();
        self.contested.retain(|gateway, _| gateways.contains(gateway));
        Ok(())
    }

    pub fn has_rival(&self, subnet: Subnet) -> bool {
        self.rivals.contains_key(&subnet.net())
    }

    /// Whether the peer's subnet has a rival that our routes may now come before.
    pub fn admits(&mut self, peer: &Peer, subnet: Subnet) -> bool {
        let gateway = subnet.gateway();
        if !self.has_rival(subnet) {
            return false;
        }
        if peer.awaited {
            self.echo.forget(gateway);
            self.contested.insert(gateway, None);
            return false;
        }
        let is_taken =
            halves(subnet).all(|half| self.found.contains(&half)) || self.echo.has_answered(gateway);
        let asked = self.contested.entry(gateway).or_default();
        *asked = (!is_taken).then(|| asked.unwrap_or_else(Instant::now));
        is_taken
    }

    /// Call this once the routes are written.
    pub fn ask(&self) {
        self.contested.iter().filter(|(_, asked)| asked.is_some()).for_each(|(&peer, _)| self.echo.ask(peer));
    }

    /// When the kernel should be read again.
    pub fn due(&self) -> Option<Instant> {
        (!self.rivals.is_empty()).then(|| self.last_round + PERIOD)
    }

    /// The link by which the peer is still reached, if that is another network's, and why.
    pub fn obstacle(&self, peer: &Peer, port: u16) -> Option<String> {
        peer.subnets.iter().find_map(|subnet| {
            let link = self.rivals.get(&subnet.net())?;
            let why = if peer.awaited {
                "it does not run Selvedge's overlay yet".into()
            } else if self.contested.get(&subnet.gateway())?.as_ref()?.elapsed() < PERIOD {
                "the overlay to it is being tried".into()
            } else {
                format!(
                    "nothing comes back from it through the overlay; let UDP port {port} through between \
                     nodes, and UDP port {AGENT_PORT} on {DEVICE}, or choose another --vxlan-port"
                )
            };
            Some(format!("it is still reached by {link}: {why}"))
        })
    }
}

pub fn halves(subnet: Subnet) -> impl Iterator<Item = IpNet> {
    subnet.net().subnets(subnet.net().prefix_len() + 1).into_iter().flatten()
}
