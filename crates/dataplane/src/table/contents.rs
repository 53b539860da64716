//! Tracks the elements of one table, and updates them incrementally to match the plan. It does no I/O of its own.

use std::{
    collections::{HashMap, hash_map},
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use selvedge_model::{Family, Frontend, NodeName, NodeNumber, Subnet};
use selvedge_netlink::nftables::{Data, Element, Value};
use selvedge_plan::{Delta, FrontendPlan, Local, Peer, Plan, SourceRanges};

use super::gateways::Gateways;
use crate::{
    allocations,
    entry::{self, Entry},
    ladder::{Tier, tier_of},
    ruleset::{PortMatch, source_ranges},
    schema::{At, Set, View},
    tracker::Tracker,
    transaction::{Edit, Target, Writer},
    tunnel::{PeerId, Tunnel},
};

const MIN_CAPACITY: usize = 2048;

/// After any error the table is abandoned for a new generation, so this state never has to recover.
pub struct Contents {
    pub local: Local,
    /// The capacity and use of each preallocated set.
    room: HashMap<(Set, Family), Room>,
    /// The ladders have no rungs above this tier, because the kernel checks each new element against every rung.
    pub top_tier: Tier,

    frontends: Tracker<Frontend, Entry>,
    /// The frontends that the kernel refused. Each may have left elements behind, so only a new generation can retry
    /// it.
    refused: HashMap<Frontend, String>,
    /// The shared objects that each peer needs.
    peers: HashMap<NodeName, Vec<Shared>>,
    gateways: Gateways,
    shared: Tracker<Shared, ()>,
    /// The reference count of each object in `shared`. Never zero.
    users: HashMap<Shared, usize>,
}

struct Room {
    capacity: usize,
    used: usize,
}

/// An object that exists once in the table, however many frontends or peers need it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Shared {
    Peer(IpAddr),
    Workloads(Subnet),
    RoutingReplies(Subnet),
    Hairpin(IpAddr),
    Node(IpAddr),
    /// A peer's conntrack zone, in the map of this family.
    Zone(Family, PeerId, NodeNumber),
    Timeout(Family, Duration, PortMatch),
    Sources(SourceRanges),
}

impl Shared {
    fn edits(&self, wanted: bool) -> Vec<Edit> {
        let edit = if wanted { Edit::Add } else { Edit::Delete };
        let member = |set, address, key: Data| {
            edit(set, Family::of(address), Element::new(key.address(address), Value::None))
        };
        let only = match *self {
            Self::Workloads(range) => edit(Set::Workloads, range.family(), Element::interval(range.net())),
            Self::RoutingReplies(range) => {
                edit(Set::RoutingReplies, range.family(), Element::interval(range.net()))
            }
            Self::Zone(family, peer, number) => {
                let zone = Value::Data(Data::only_zone(allocations::entry_node_zone(number)));
                edit(Set::Zones, family, Element::new(peer.key(), zone))
            }
            Self::Node(address) => member(Set::Nodes, address, Data::default()),
            Self::Peer(address) => member(Set::Peers, address, Data::default()),
            Self::Hairpin(address) => member(Set::Hairpin, address, Data::default().address(address)),
            Self::Timeout(family, timeout, ports) if wanted => Edit::AddTimeout(family, timeout, ports),
            Self::Timeout(family, timeout, _) => Edit::DeleteTimeout(family, timeout),
            Self::Sources(ref sources) if wanted => {
                let elements = source_ranges::set_of(sources).into_iter().flat_map(|set| {
                    sources
                        .ranges()
                        .iter()
                        .map(move |&range| edit(set, sources.family(), Element::interval(range)))
                });
                return [Edit::AddSourceRanges(sources.clone())].into_iter().chain(elements).collect();
            }
            Self::Sources(ref sources) => Edit::DeleteSourceRanges(sources.clone()),
        };
        vec![only]
    }
}

impl Contents {
    /// The contents of an empty table that has room for `plan`.
    pub fn new(plan: &Plan, local: &Local) -> Self {
        Self {
            local: local.clone(),
            room: room_for(plan, local),
            top_tier: plan
                .frontends
                .values()
                .map(|frontend_plan| tier_of(frontend_plan))
                .fold(Tier::Several, Tier::max),
            frontends: Tracker::default(),
            refused: HashMap::new(),
            peers: HashMap::new(),
            gateways: Gateways::default(),
            shared: Tracker::default(),
            users: HashMap::new(),
        }
    }

    /// The set's preallocated size, or 0 for a set that grows as needed.
    pub fn capacity(&self, set: Set, family: Family) -> usize {
        self.room.get(&(set, family)).map_or(0, |room| room.capacity)
    }

    pub fn refused(&self) -> &HashMap<Frontend, String> {
        &self.refused
    }

    /// The edits that would make an empty table into this one.
    pub fn written(&self) -> impl Iterator<Item = Edit> {
        let frontends =
            self.frontends.written().iter().flat_map(|(&key, entry)| entry::edits(key, None, Some(entry)));
        frontends
            .chain(self.shared.written().keys().flat_map(|shared| shared.edits(true)))
            .chain(self.gateways.written())
    }

    pub fn fill(&mut self, target: impl Target, plan: &Plan) -> Result<()> {
        self.share([], self.local.workloads.clone().into_iter().map(Shared::Workloads));
        self.want(plan, plan.peers.keys(), plan.frontends.keys());
        self.reserve()?;
        self.refused = self.write(target).context("cannot fill the table")?;
        Ok(())
    }

    pub fn update(&mut self, target: impl Target, plan: &Plan, delta: &Delta) -> Result<()> {
        if let Some(frontend) = delta.frontends.iter().find(|frontend| self.refused.contains_key(frontend)) {
            bail!("{frontend} has changed since the kernel refused it");
        }
        self.want(plan, &delta.peers, &delta.frontends);
        self.reserve()?;
        match self.write(target)?.into_iter().next() {
            // The most likely cause is that the table differs from what was written, so it is rebuilt.
            Some((frontend, reason)) => bail!("the kernel refused {frontend}: {reason}"),
            None => Ok(()),
        }
    }

    fn want<'a>(
        &mut self,
        plan: &Plan,
        peers: impl IntoIterator<Item = &'a NodeName>,
        frontends: impl IntoIterator<Item = &'a Frontend>,
    ) {
        for name in peers {
            let new = plan.peers.get(name).map(|peer| self.needs_of_peer(peer));
            self.gateways.want(&self.local, name, plan.peers.get(name));
            let old = self.peers.remove(name);
            self.share(old.into_iter().flatten(), new.iter().flatten().cloned());
            self.peers.extend(new.map(|needs| (name.clone(), needs)));
        }
        for &frontend in frontends {
            let old = self.frontends.written().get(&frontend);
            let new =
                plan.frontends.get(&frontend).map(|frontend_plan| Entry::new(frontend_plan.clone(), old));
            let [had, has] = [old, new.as_ref()].map(|entry| -> Vec<_> {
                entry.iter().flat_map(|entry| self.needs(frontend.family(), &entry.frontend_plan)).collect()
            });
            self.share(had, has);
            self.frontends.want(frontend, new);
        }
    }

    fn needs_of_peer(&self, peer: &Peer) -> Vec<Shared> {
        let subnets = self.local.workloads_of(peer).iter().copied();
        let served = subnets.filter(|subnet| self.local.families.contains(&subnet.family()));
        let mut needs: Vec<_> = served.map(Shared::Workloads).collect();
        if peer.routes_replies && self.local.has_policy {
            let served = peer.subnets.iter().filter(|subnet| self.local.families.contains(&subnet.family()));
            needs.extend(served.copied().map(Shared::RoutingReplies));
        }
        if let Some(config) = &self.local.overlay {
            let served =
                peer.addresses().filter(|&address| self.local.families.contains(&Family::of(address)));
            needs.extend(served.map(Shared::Node).chain([Shared::Peer(peer.address)]));
            needs.extend(peer.number.map(|number| {
                Shared::Zone(
                    Family::of(config.address),
                    Tunnel::of(&self.local.network).peer_id(peer),
                    number,
                )
            }));
        }
        needs
    }

    fn needs(&self, family: Family, frontend_plan: &FrontendPlan) -> impl Iterator<Item = Shared> {
        let backends = frontend_plan.pools().flat_map(|pool| &pool.members).map(|member| member.address.ip());
        // Without an overlay configuration, the workload ranges are the best available guess at which backends are
        // local.
        let here = self.local.overlay.as_ref().map_or(&self.local.workloads, |config| &config.subnets);
        let local = backends.filter(move |&backend| here.iter().any(|subnet| subnet.contains(backend)));
        let timeout = frontend_plan
            .affinity
            .map(|timeout| Shared::Timeout(family, timeout, PortMatch::of(self.local.network.capabilities)));
        local.map(Shared::Hairpin).chain(timeout).chain(frontend_plan.sources.clone().map(Shared::Sources))
    }

    fn share(
        &mut self,
        released: impl IntoIterator<Item = Shared>,
        needed: impl IntoIterator<Item = Shared>,
    ) {
        for shared in needed {
            *self.users.entry(shared.clone()).or_default() += 1;
            self.shared.want(shared, Some(()));
        }
        for shared in released {
            if let hash_map::Entry::Occupied(mut users) = self.users.entry(shared) {
                *users.get_mut() -= 1;
                if *users.get() == 0 {
                    self.shared.want(users.remove_entry().0, None);
                }
            }
        }
    }

    /// Accounts for the pending frontends in the preallocated sets. They must fit even if every addition is written
    /// before any removal.
    fn reserve(&mut self) -> Result<()> {
        let mut peaks: HashMap<_, _> = self.room.iter().map(|(&set, room)| (set, room.used)).collect();
        for (frontend, old, new) in self.frontends.pending() {
            if new.is_some_and(|entry| tier_of(&entry.frontend_plan) > self.top_tier) {
                bail!("{frontend} needs a longer ladder");
            }
            let [old, new] =
                [old, new].map(|entry| demands(*frontend, entry.map(|entry| &*entry.frontend_plan)));
            for ((key, old), (_, new)) in old.into_iter().zip(new) {
                *peaks.entry(key).or_default() += new.saturating_sub(old);
                let room = self.room.entry(key).or_insert(Room { capacity: 0, used: 0 });
                room.used = room.used + new - old;
            }
        }
        match peaks.into_iter().find(|(key, peak)| *peak > self.room[key].capacity) {
            Some(((set, family), _)) => bail!("{} is full", set.name(family)),
            None => Ok(()),
        }
    }

    /// Returns the frontends that the kernel refused.
    fn write(&mut self, target: impl Target) -> Result<HashMap<Frontend, String>> {
        let shared = |wanted: bool| {
            let pending = self.shared.pending().filter(|(.., new)| new.is_some() == wanted);
            pending.flat_map(|(shared, ..)| shared.edits(wanted)).collect()
        };
        let mut writer = Writer::new(target);
        writer.write(None, shared(true))?;
        writer.write(None, self.gateways.take_edits())?;
        // Removals come last, so that a port that moves from any address to one address is never closed at that
        // address.
        for removals in [false, true] {
            for (&frontend, old, new) in
                self.frontends.pending().filter(|(.., new)| new.is_none() == removals)
            {
                writer.write(Some(frontend), entry::edits(frontend, old, new))?;
            }
        }
        writer.write(None, shared(false))?;
        let refused = writer.finish()?;
        self.shared.flush(|_, _| true);
        self.frontends.flush(|frontend, _| !refused.contains_key(frontend));
        for &frontend in refused.keys() {
            self.frontends.want(frontend, None);
        }
        Ok(refused)
    }
}

/// How many elements a frontend takes in each set that is allocated in advance.
fn demands(frontend: Frontend, frontend_plan: Option<&FrontendPlan>) -> [((Set, Family), usize); 3] {
    let mut shares = frontend_plan.into_iter().flat_map(FrontendPlan::pools).map(|pool| pool.total_shares());
    let [inside, outside] =
        View::BOTH.map(|view| (Set::Backends(view, At::of(frontend)), shares.next().unwrap_or(0)));
    [(Set::Frontends, frontend_plan.iter().count()), inside, outside]
        .map(|(set, count)| ((set, frontend.family()), count))
}

/// Sizes the preallocated sets. A full set requires a new table, so to keep the amortised cost of an element constant,
/// each set has room for twice its initial contents, and for at least a sixteenth of the total.
fn room_for(plan: &Plan, local: &Local) -> HashMap<(Set, Family), Room> {
    let sets = Set::FOR_SERVICES.into_iter().filter(|set| matches!(set, Set::Frontends | Set::Backends(..)));
    let mut needs: HashMap<_, _> =
        sets.flat_map(|set| local.families.iter().map(move |&family| ((set, family), 0))).collect();
    for (set, count) in
        plan.frontends.iter().flat_map(|(&frontend, frontend_plan)| demands(frontend, Some(frontend_plan)))
    {
        needs.entry(set).and_modify(|need| *need += count);
    }
    let least = MIN_CAPACITY.max(needs.values().sum::<usize>() / 16);
    needs.into_iter().map(|(set, need)| (set, Room { capacity: least.max(2 * need), used: 0 })).collect()
}
