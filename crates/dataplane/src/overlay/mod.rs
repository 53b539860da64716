//! Keeps the routes to other nodes, and the [tunnel](crate::tunnel) beneath them, as the plan wants them.

mod echo;
mod events;
mod handover;
mod lanes;
mod own_routes;
mod reply_routes;
mod rules;

use std::{
    collections::{HashMap, HashSet},
    iter::successors,
    net::IpAddr,
    time::Instant,
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use selvedge_model::{Family, NodeName, Problem, Repaired, Repairs, Subject, Subnet};
use selvedge_netlink::route::{MAIN_TABLE, NextHop, Route, Routing};
use selvedge_plan::{Delta, EncryptionMode, IPV6_MIN_MTU, Local, OverlayConfig, Peer, Plan, Protection};

pub use self::own_routes::OwnRoutes;
use self::{
    handover::{Carrier, Handover, halves},
    lanes::Lanes,
    reply_routes::ReplyRoutes,
    rules::Rules,
};
use crate::{
    Options,
    allocations::{HANDOVER_METRIC, ROUTE_PROTOCOL},
    event::Notify,
    sysctls,
    tracker::Tracker,
    tunnel::{self, Lane, Tunnel, WireGuard, wireguard::OwnKey},
};

pub struct Overlay {
    routing: Routing,
    notify: Notify,
    state: KernelState,
    /// Present only where another pod network may route the cluster's addresses too.
    handover: Option<Handover>,
    /// The peers whose entries are wanted.
    peers: HashMap<NodeName, Peer>,
    lanes: Lanes,
    routes: Tracker<IpNet, Route>,
    reply_routes: ReplyRoutes,
    rules: Rules,
    /// The kernel's error for each route that is still pending.
    refused: HashMap<IpNet, String>,
    /// Whether the device has been set up for the present configuration. If so, any difference found later is another
    /// program's change, and counts as a repair.
    was_set_up: bool,
}

/// What is known about the overlay in the kernel.
enum KernelState {
    Unknown,
    Removed,
    /// With the link that has the node's address, if one has.
    SetUp(Option<u32>),
}

impl Overlay {
    pub fn open(options: &Options, notify: Notify) -> Result<Self> {
        Ok(Self {
            routing: Routing::open()?,
            notify,
            state: KernelState::Unknown,
            handover: None,
            peers: HashMap::new(),
            lanes: Lanes::new(options),
            routes: Tracker::default(),
            reply_routes: ReplyRoutes::default(),
            rules: Rules::default(),
            refused: HashMap::new(),
            was_set_up: false,
        })
    }

    pub fn invalidate(&mut self) {
        self.state = KernelState::Unknown;
    }

    /// The sysctl that must be on for replies to be routed back to their entry node, if any are.
    pub fn sysctl(&self, config: &OverlayConfig) -> Option<String> {
        let lane = self
            .lanes
            .main()
            .filter(|_| self.reply_routes.is_wanted() && config.subnet(Family::V4).is_some());
        lane.map(|lane| sysctls::src_valid_mark(lane.name()))
    }

    pub fn own_key(&self) -> Option<OwnKey> {
        self.lanes.own_key()
    }

    pub fn wireguard(&mut self) -> Result<&mut WireGuard> {
        self.lanes.wireguard()
    }

    /// Whether packets to this peer still travel in the clear, while keys are exchanged.
    pub fn is_switching(&self, peer: &NodeName) -> bool {
        self.lanes.switching.contains(peer)
    }

    /// Has the next write end a switch to encryption. Returns whether one is going on.
    pub fn abandon_clear_lane(&mut self) -> bool {
        let is_switching = self.lanes.abandon_clear();
        if is_switching {
            self.invalidate();
        }
        is_switching
    }

    pub fn encryption_error(&self) -> Option<&str> {
        self.lanes.error.as_deref()
    }

    pub fn has_refusals(&self) -> bool {
        !self.refused.is_empty() || self.lanes.error.is_some()
    }

    pub fn port(&self) -> Result<u32> {
        Ok(self.routing.port()?)
    }

    /// Handles a route that another program added. If it covers a peer's subnet, the overlay is read back.
    pub fn handle_new_route(&mut self, destination: IpNet) {
        if self
            .peers
            .values()
            .flat_map(|peer| &peer.subnets)
            .any(|subnet| destination.contains(&subnet.net()))
        {
            self.invalidate();
        }
    }

    pub fn due(&self) -> Option<Instant> {
        let times = [self.handover.as_ref().and_then(Handover::due), self.lanes.due()];
        times.into_iter().flatten().min().filter(|_| matches!(self.state, KernelState::SetUp(_)))
    }

    pub fn apply(&mut self, plan: &Plan, local: &Local, delta: &Delta, repairs: &mut Repairs) -> Result<()> {
        self.was_set_up &= !delta.local;
        let Some(config) = &local.overlay else {
            let has_changed =
                !matches!(self.state, KernelState::Removed) || delta.local || !delta.peers.is_empty();
            self.take_down()?;
            return if has_changed && local.network.capabilities.encrypts {
                self.close(plan)
            } else {
                Ok(())
            };
        };
        let tunnel = Tunnel::of(&local.network);
        // Another network may have added its route to a new node before the node appeared in the plan.
        let is_new = |name: &NodeName| !self.peers.contains_key(name);
        let preserves_client_ip = |frontend| {
            plan.frontends.get(frontend).is_some_and(|frontend_plan| frontend_plan.preserves_client_ip)
        };
        if self.due().is_some_and(|due| due <= Instant::now())
            || (self.handover.is_some() && delta.peers.iter().any(is_new))
            || (!self.reply_routes.is_wanted() && delta.frontends.iter().any(preserves_client_ip))
            || (!self.reply_routes.is_wanted()
                && !delta.policy.subjects.is_empty()
                && plan.policy.judges_clients())
        {
            self.invalidate();
        }
        let (underlay, changed) = match std::mem::replace(&mut self.state, KernelState::Unknown) {
            KernelState::SetUp(underlay) => (underlay, delta.peers.clone()),
            _ => {
                let repairs_found = if self.was_set_up { repairs } else { &mut Repairs::default() };
                let underlay = self.read_back(plan, local, config, repairs_found)?;
                self.was_set_up = true;
                (underlay, plan.peers.keys().cloned().collect())
            }
        };
        // All old entries are withdrawn first, because a subnet can move from one peer to another.
        for name in &changed {
            if let Some(old) = self.peers.remove(name) {
                self.lanes.remove_peer(config, name, &old);
                self.withdraw_routes(&old);
                if closes_former_subnets(local) {
                    old.subnets.iter().for_each(|subnet| self.want_unreachable(subnet.net(), config));
                }
            }
        }
        for (name, peer) in changed.iter().filter_map(|name| plan.peers.get_key_value(name)) {
            let lane = self.lanes.add_peer(config, name, peer);
            self.want_routes(tunnel, underlay, config, peer, lane);
            self.peers.insert(name.clone(), peer.clone());
        }
        if !changed.is_empty() {
            self.rules.want_ranges(plan);
        }
        let entries = self.lanes.write_additions(&mut self.routing);
        let routes = self.write_routes();
        let replies =
            self.reply_routes.write(&mut self.routing).and_then(|()| self.rules.write(&mut self.routing));
        // Whatever has failed, a peer that must be encrypted leaves the clear lane.
        self.lanes.write_removals(&mut self.routing).and(entries).and(routes).and(replies)?;
        if let Some(error) =
            self.lanes.error.as_ref().filter(|_| config.encryption == EncryptionMode::Required)
        {
            bail!("it cannot encrypt, and sends nothing in the clear: {error}");
        }
        if let Some(handover) = &self.handover
            && !changed.is_empty()
        {
            handover.probe();
        }
        self.state = KernelState::SetUp(underlay);
        Ok(())
    }

    pub fn problems(&self, plan: &Plan) -> impl Iterator<Item = Problem> {
        self.refused.iter().filter_map(|(destination, reason)| {
            let (name, _) = plan.peers.iter().find(|(_, peer)| leads_to(destination, peer))?;
            Some(Problem::error(
                Subject::Node(name.clone()),
                format!("the kernel refused the route to it: {reason}"),
            ))
        })
    }

    /// A warning for each peer that another network still carries.
    pub fn handover_warnings(&self, local: &Local) -> Vec<Problem> {
        let Some((handover, config)) =
            self.handover.as_ref().filter(|handover| handover.due().is_some()).zip(local.overlay.as_ref())
        else {
            return Vec::new();
        };
        let warning = |(name, peer): (&NodeName, &Peer)| {
            Some(Problem::warning(Subject::Node(name.clone()), handover.pending_reason(peer, config)?))
        };
        self.peers
            .iter()
            .filter(|(_, peer)| peer.protection == Protection::Clear)
            .filter_map(warning)
            .collect()
    }

    /// Keeps running workloads from reaching the other nodes' by the default route, in the clear.
    fn close(&mut self, plan: &Plan) -> Result<()> {
        // These routes are not tracked, so a failure has everything removed and written again.
        self.state = KernelState::Unknown;
        for range in plan.workloads() {
            self.routing.set_route(&self.route(range.net(), NextHop::Unreachable, None))?;
        }
        self.state = KernelState::Removed;
        Ok(())
    }

    fn take_down(&mut self) -> Result<()> {
        if !matches!(self.state, KernelState::Removed) {
            remove(&mut self.routing).context("cannot remove the overlay")?;
            self.peers.clear();
            self.lanes.forget_devices();
            self.refused.clear();
            self.routes = Tracker::default();
            self.reply_routes = ReplyRoutes::default();
            self.rules = Rules::default();
            self.state = KernelState::Removed;
        }
        Ok(())
    }

    /// Sets the device up, and resets the trackers to what the kernel holds.
    fn read_back(
        &mut self,
        plan: &Plan,
        local: &Local,
        config: &OverlayConfig,
        repairs_found: &mut Repairs,
    ) -> Result<Option<u32>> {
        let tunnel = Tunnel::of(&local.network);
        self.lanes.set_up(&mut self.routing, tunnel, config, repairs_found)?;
        let addresses = self.routing.addresses()?;

        if local.network.capabilities.coexists_with_pod_network && self.handover.is_none() {
            self.handover = Some(Handover::open(tunnel, &self.notify)?);
        }
        self.peers.clear();

        let tables = self.routing.tables()?;
        let is_needed = plan.policy.judges_clients()
            || plan.frontends.values().any(|frontend_plan| frontend_plan.preserves_client_ip);
        let found = self.rules.read_back(&mut self.routing, plan, repairs_found);
        self.rules.want_ranges(plan);
        self.reply_routes.require(is_needed, &found);
        self.reply_routes.read_back(&mut self.rules, &tables, config, &self.lanes, repairs_found)?;
        let own_routes = OwnRoutes::read(&mut self.routing)?;
        let main = tables.into_iter().filter(|&(table, _)| table == MAIN_TABLE).map(|(_, route)| route);
        let (own, others): (Vec<_>, Vec<_>) = main.partition(|route| own_routes.contains(route));
        if let Some(handover) = &mut self.handover {
            let lane = self.lanes.in_use().next();
            handover.read_back(
                &mut self.routing,
                [&own, &others],
                config,
                tunnel,
                lane,
                plan.peers.values(),
            )?;
        }
        let former = if closes_former_subnets(local) { former_subnets(&own, plan) } else { Vec::new() };
        repairs_found.note(
            Repaired::Route,
            self.routes.reset(own.into_iter().map(|route| (route.destination, route))),
        );

        // Packets for an unallocated workload address must not leak out by the default route.
        for range in local.workloads.iter().map(|range| range.net()).chain(former) {
            self.want_unreachable(range, config);
        }
        // The host needs some route to a virtual address before its packet can be translated.
        let device = self.lanes.main().and_then(|lane| self.lanes.link(lane));
        for range in &local.network.services {
            let by_device = |(own, device): (Subnet, _)| {
                self.route(range.net(), NextHop::Link(device), Some(own.gateway()))
            };
            self.routes.want(range.net(), config.subnet(range.family()).zip(device).map(by_device));
        }
        Ok(addresses.iter().find(|address| address.net.addr() == config.address).map(|address| address.link))
    }

    fn want_unreachable(&mut self, range: IpNet, config: &OverlayConfig) {
        let source = config.subnet(Family::of(range.addr())).map(Subnet::gateway);
        self.routes.want(range, Some(self.route(range, NextHop::Unreachable, source)));
    }

    /// Without a `lane`, the peer's subnets are unreachable, so that their packets cannot take the default route.
    fn want_routes(
        &mut self,
        tunnel: Tunnel,
        underlay: Option<u32>,
        config: &OverlayConfig,
        peer: &Peer,
        lane: Option<Lane>,
    ) {
        let device = lane.and_then(|lane| self.lanes.link(lane));
        let may_be_clear = peer.protection == Protection::Clear || lane == Some(Lane::Clear);
        for &subnet in &peer.subnets {
            let Some(own) = config.subnet(subnet.family()) else { continue };
            let through_tunnel = device.map_or(NextHop::Unreachable, |device| {
                NextHop::Gateway(device, tunnel.next_hop(peer, subnet))
            });
            let next_hop = match underlay {
                Some(link) if may_be_clear && peer.direct && subnet.family() == Family::of(peer.address) => {
                    NextHop::Gateway(link, peer.address)
                }
                _ => through_tunnel,
            };
            let mtu = device
                .and(peer.mtu)
                .map(|mtu| if subnet.family() == Family::V6 { mtu.max(IPV6_MIN_MTU) } else { mtu });
            let route = Route { mtu, ..self.route(subnet.net(), next_hop, Some(own.gateway())) };
            if let Some(number) = peer.number {
                let back = Route::new(subnet.family().everything(), through_tunnel, ROUTE_PROTOCOL);
                self.reply_routes.want(
                    &mut self.rules,
                    number,
                    subnet.family(),
                    device.map(|_| Route { mtu, ..back }),
                );
            }
            let carrier = self
                .handover
                .as_mut()
                .map_or(Carrier::Ours, |handover| handover.carrier(peer, subnet, config, may_be_clear));
            self.routes.want(subnet.net(), (carrier != Carrier::OtherNetwork).then_some(route));
            for destination in halves(subnet) {
                self.routes.want(
                    destination,
                    (carrier == Carrier::TakenOver).then_some(Route { destination, ..route }),
                );
            }
        }
    }

    fn withdraw_routes(&mut self, peer: &Peer) {
        for &subnet in &peer.subnets {
            if let Some(number) = peer.number {
                self.reply_routes.want(&mut self.rules, number, subnet.family(), None);
            }
            for destination in halves(subnet).chain([subnet.net()]) {
                self.routes.want(destination, None);
            }
        }
    }

    /// A `source` is an address of the tunnel, so a node without one has none.
    fn route(&self, destination: IpNet, next_hop: NextHop, source: Option<IpAddr>) -> Route {
        let metric = self.handover.as_ref().map(|_| HANDOVER_METRIC);
        let source = self.lanes.main().and(source);
        let is_tunnelled = self.lanes.in_use().any(|lane| self.lanes.link(lane) == next_hop.link());
        Route {
            source,
            metric,
            ..Route::new(destination, next_hop, own_routes::protocol(source, is_tunnelled))
        }
    }

    /// A peer's route that the kernel refuses does not block the others, and is retried with every change.
    fn write_routes(&mut self) -> Result<()> {
        let routing = &mut self.routing;
        let unwanted = self
            .routes
            .pending()
            .filter_map(|(&destination, old, new)| Some((destination, *old?)).filter(|_| new.is_none()));
        let unwanted = HashMap::<_, _>::from_iter(unwanted);
        self.refused = self.routes.write_all(|destination, route| match route {
            Some(route) => routing.set_route(route),
            None => routing.delete_exact_route(&unwanted[destination]),
        });
        let of_peer = |net: &IpNet| self.peers.values().any(|peer| leads_to(net, peer));
        match self.refused.iter().find(|(net, _)| !of_peer(net)) {
            Some((destination, error)) => bail!("cannot write the route to {destination}: {error}"),
            None => Ok(()),
        }
    }
}

/// Where no range covers the nodes' subnets, a connection to a deleted node would go on by the default route, in the clear.
fn closes_former_subnets(local: &Local) -> bool {
    local.network.capabilities.encrypts && local.network.workloads.is_empty()
}

/// The destinations of those of our routes that lead to no present peer.
fn former_subnets(routes: &[Route], plan: &Plan) -> Vec<IpNet> {
    let present: HashSet<_> =
        plan.peers.values().flat_map(|peer| &peer.subnets).map(|net| net.net()).collect();
    let is_former = |net: &IpNet| !successors(Some(*net), IpNet::supernet).any(|net| present.contains(&net));
    let to_subnets = routes.iter().filter(|route| !matches!(route.next_hop, NextHop::Link(_)));
    to_subnets.map(|route| route.destination).filter(is_former).collect()
}

fn leads_to(destination: &IpNet, peer: &Peer) -> bool {
    peer.subnets.iter().any(|subnet| subnet.net().contains(destination))
}

/// Removes the overlay objects that are found in the kernel, and returns a description of each.
pub fn remove(routing: &mut Routing) -> Result<Vec<String>> {
    let own = OwnRoutes::read(routing)?;
    let routes = Vec::from_iter(routing.routes()?.into_iter().filter(|route| own.contains(route)));
    for route in &routes {
        routing.delete_exact_route(route)?;
    }
    let mut done = Vec::from_iter((!routes.is_empty()).then(|| format!("removed {} routes", routes.len())));
    let rules = rules::remove(routing)?;
    done.extend((rules > 0).then(|| format!("removed {rules} routing rules")));
    // The kernel deletes the routes for replies with the device.
    done.extend(tunnel::remove(routing)?);
    Ok(done)
}
