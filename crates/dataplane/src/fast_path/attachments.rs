//! Brings every link to the programs that it should have, and tells the programs about the links.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::FastPathStatus;
use selvedge_netlink::route::{LinkLayer, Routing};

use super::{
    Config,
    links::{self, Role, TcLink},
    programs::{LinkTraits, NodeSettings, Programs},
};
use crate::tunnel;

/// A new workload's link gets our qdisc this late. A chained CNI plugin fails if it cannot add its own.
const QDISC_DELAY: Duration = Duration::from_secs(3);

pub struct Attachments {
    pub programs: Arc<Programs>,
    /// The links that have a role, the tunnel and the bridge, as they were last read.
    watched: Vec<TcLink>,
    /// The links that were given the programs, with what the programs know of them.
    attached: HashMap<u32, LinkTraits>,
    /// When each workload's link is due for a qdisc.
    waiting: HashMap<u32, Instant>,
}

#[derive(Default)]
pub struct Outcome {
    pub status: FastPathStatus,
    /// How many programs another program had removed.
    pub removed: usize,
    /// When a link that was left out is due.
    pub due: Option<Instant>,
}

impl Attachments {
    pub fn new(programs: Arc<Programs>) -> Self {
        Self { programs, watched: Vec::new(), attached: HashMap::new(), waiting: HashMap::new() }
    }

    pub fn watches(&self, index: u32) -> bool {
        self.watched.iter().any(|TcLink { link, .. }| link.index == index)
    }

    /// Whether a link's programs have changed without an announcement.
    pub fn is_outdated(&self) -> bool {
        self.watched.iter().any(TcLink::is_outdated)
    }

    /// A program that was removed is attached again only with `repair`.
    pub fn reconcile(&mut self, routing: &mut Routing, config: &Config, repair: bool) -> Result<Outcome> {
        let mut links = links::read(routing)?;
        let addresses = routing.addresses()?;
        let mut outcome = Outcome::default();
        outcome.status.on = true;

        // Fast packets go round these two devices, so neither may have anything that acts on packets.
        let bridge = links::bridge(&addresses, config);
        let tunnel =
            links.iter().map(|TcLink { link, .. }| link).find(|link| link.name == tunnel::Lane::Clear.name());
        let skipped = [tunnel.map(|link| link.index), bridge];
        let [tunnel, bridge] = skipped.map(|index| {
            let device = links.iter().find(|TcLink { link, .. }| Some(link.index) == index)?;
            if device.is_shaped_or_filtered(&self.programs) {
                outcome
                    .status
                    .slow_links
                    .insert(device.link.name.clone(), "it has a qdisc or a tc program".into());
                return None;
            }
            Some((device.link.index, device.link.mac?))
        });
        let is_bridge = |link: &&TcLink| bridge.is_some_and(|(index, _)| index == link.link.index);
        outcome.status.bridge = links.iter().find(is_bridge).map(|TcLink { link, .. }| link.name.clone());
        let roles = links::roles(routing, &links, &addresses, bridge.map(|(index, _)| index), config);
        let is_bare =
            |TcLink { link, .. }: &TcLink| roles.contains_key(&link.index) && link.layer == LinkLayer::None;
        // Behind NAT, the tunnel's packets arrive for the address that the node sends from.
        let is_behind_nat = !addresses.iter().any(|own| own.net.addr() == config.address);
        let private = config
            .peers
            .first()
            .filter(|_| is_behind_nat)
            .and_then(|&peer| routing.route_to(peer).ok()?.source);
        self.programs.set_node(&NodeSettings {
            address: private.unwrap_or(config.address),
            vxlan: config.vxlan,
            tunnel,
            bridge: bridge.map(|(_, mac)| mac),
            all_links_are_ethernet: !links.iter().any(is_bare),
        })?;

        let before = std::mem::take(&mut self.attached);
        for link in &mut links {
            let index = link.link.index;
            let Some(&role) = roles.get(&index) else {
                _ = link.detach(routing);
                continue;
            };
            let known = before.get(&index).copied();
            if role == Role::Workload && known.is_none() && link.lacks_hooks() {
                let due = *self.waiting.entry(index).or_insert_with(|| Instant::now() + QDISC_DELAY);
                if Instant::now() < due {
                    outcome.due = Some(outcome.due.map_or(due, |earlier| earlier.min(due)));
                    continue;
                }
            }
            let removed = known.map_or(0, |_| link.missing(&self.programs));
            outcome.removed += removed;
            let attached = if removed == 0 || repair { link.attach(routing, &self.programs) } else { Ok(()) };
            match attached.and_then(|()| self.describe(link, role, known)) {
                Ok(()) if role == Role::Workload => outcome.status.workload_links += 1,
                Ok(()) => outcome.status.links.push(link.link.name.clone()),
                // A program that stayed might not be the last on its hook.
                Err(error) => {
                    _ = link.detach(routing);
                    outcome.status.slow_links.insert(link.link.name.clone(), format!("{error:#}"));
                }
            }
        }
        for &index in before.keys().filter(|index| !self.attached.contains_key(index)) {
            self.programs.set_link(index, None)?;
        }
        if before.iter().any(|(index, traits)| self.attached.get(index) != Some(traits)) {
            self.programs.flush()?;
        }
        links.retain(|TcLink { link, .. }| {
            roles.contains_key(&link.index) || skipped.contains(&Some(link.index))
        });
        self.watched = links;
        self.waiting.retain(|index, _| roles.contains_key(index));
        Ok(outcome)
    }

    fn describe(&mut self, link: &TcLink, role: Role, known: Option<LinkTraits>) -> Result<()> {
        let traits = link.traits(role, &self.programs);
        if known != Some(traits) {
            self.programs.set_link(link.link.index, Some(traits))?;
        }
        self.attached.insert(link.link.index, traits);
        Ok(())
    }
}
