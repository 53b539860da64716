//! The workloads of this node.
//!
//! A workload is on disk before it has a link, and has no link by the time it leaves the disk. So after a
//! crash at any point the file lists every address in use, and a listed workload is alive exactly if its
//! link exists.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, bail};
use selvedge_files::Stored;
use selvedge_model::{Cluster, Frontend, Network, Subnet, Workload, WorkloadId};
use selvedge_netlink::route::Routing;
use serde::{Deserialize, Serialize};

use crate::{
    Attach, Attached, Failure, Interface,
    former::{self, Former},
    link::{self, Inside},
    pool::Pool,
};

/// The node's place in its cluster.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub cluster: &'a Cluster,
    pub network: &'a Network,
    pub subnets: &'a [Subnet],
    pub mtu: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    pool: Pool,
    workloads: BTreeMap<WorkloadId, Entry>,
}

impl Stored for State {
    const FORMAT: u32 = 1;
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    workload: Workload,
    /// In the pool.
    place: u64,
    /// What its runtime calls the network.
    network: String,
}

pub struct Workloads {
    path: PathBuf,
    state: State,
    host: Routing,
    changed: BTreeSet<WorkloadId>,
    /// The links that the file knew nothing of, as after its loss.
    strays: Vec<String>,
    former: Former,
}

impl Workloads {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("workloads.json")
    }

    /// Changes nothing. Every workload that it finds counts as changed.
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = Self::path(state_dir);
        let state: State = State::load(&path)?.unwrap_or_default();
        let changed = state.workloads.keys().cloned().collect();
        let mut host = Routing::open()?;
        let known: HashSet<_> = state.workloads.keys().map(link::host_link).collect();
        let strays = link::all(&mut host)?.into_iter().filter(|name| !known.contains(name)).collect();
        let mut former = Former::default();
        // If this matters and fails, so does the next attachment.
        _ = former.held(&mut host);
        Ok(Self { path, state, host, changed, strays, former })
    }

    pub fn get(&self, id: &WorkloadId) -> Option<&Workload> {
        self.state.workloads.get(id).map(|entry| &entry.workload)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&WorkloadId, &Workload)> {
        self.state.workloads.iter().map(|(id, entry)| (id, &entry.workload))
    }

    pub fn strays(&self) -> &[String] {
        &self.strays
    }

    /// The workloads that came or went since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<WorkloadId> {
        std::mem::take(&mut self.changed)
    }

    pub fn attach(
        &mut self,
        request: Attach,
        namespace: BorrowedFd<'_>,
        site: &Site<'_>,
    ) -> Result<Attached> {
        let Attach { interface, network, name, services, weight, host_ports } = request;
        let id = interface.id();
        let mut inside = Inside::open(namespace, &interface)?;
        inside.check_vacant()?;
        // A restarted container may come back before the kernel has finished with its old namespace.
        self.detach(&id)?;

        let mut state = self.state.clone();
        if !state.pool.is_of(site.subnets) {
            state.pool = Pool::new(site.subnets);
        }
        let Some(place) = self.take_place(&mut state.pool)? else {
            bail!("all {} addresses of this node's subnet {} are in use", state.pool.size(), site.subnets[0]);
        };
        let (created, addresses) = (SystemTime::now().into(), state.pool.addresses(place));
        let workload = Workload { name, created, addresses: addresses.clone(), services, weight, host_ports };
        self.check_host_ports(&workload, site)?;
        state.workloads.insert(id.clone(), Entry { workload, place, network });
        state.save(&self.path)?;
        self.state = state;
        self.changed.insert(id.clone());

        inside.connect(&mut self.host, &addresses, site).or_else(|error| self.detach(&id).and(Err(error)))
    }

    fn take_place(&mut self, pool: &mut Pool) -> Result<Option<u64>> {
        let listed: HashSet<_> = self.iter().flat_map(|(_, workload)| workload.addresses.clone()).collect();
        let Self { host, former, .. } = self;
        let (mut held, mut failure) = (None, None);
        let mut in_use = |address, is_choosy: bool| {
            if listed.contains(&address) {
                return true;
            }
            if former::bridge_of(host, address).is_none() {
                // The routes know of containers even if this file was lost.
                return link::link_to(host, address).is_some();
            }
            let held = held.get_or_insert_with(|| former.held(host).map_err(|why| failure = Some(why)));
            // A failure ends the search here, and the place is not used.
            held.as_ref()
                .is_ok_and(|held| held.contains(&address) || (is_choosy && former.is_doubtful(address)))
        };
        let place = pool.take(|at| in_use(at, true)).or_else(|| pool.take(|at| in_use(at, false)));
        failure.map_or(Ok(place), Err)
    }

    /// Succeeds if there is no such workload.
    pub fn detach(&mut self, id: &WorkloadId) -> Result<()> {
        let name = link::host_link(id);
        self.host.delete_link(&name).with_context(|| format!("cannot remove link {name}"))?;
        self.strays.retain(|stray| *stray != name);
        self.forget(std::slice::from_ref(id));
        Ok(())
    }

    pub fn check(
        &mut self,
        interface: &Interface,
        namespace: BorrowedFd<'_>,
        site: &Site<'_>,
    ) -> Result<Attached, Failure> {
        let Some(Entry { workload, .. }) = self.state.workloads.get(&interface.id()) else {
            let Interface { container, name } = interface;
            return Err(Failure::Unknown(format!(
                "interface {name:?} of container {container} is not attached"
            )));
        };
        let described =
            Inside::open(namespace, interface)?.describe(&mut self.host, &workload.addresses, site);
        Ok(described.with_context(|| format!("workload {:?}", workload.name))?)
    }

    pub fn collect(&mut self, network: &str, keep: &[Interface]) -> Result<()> {
        let keep: HashSet<_> = keep.iter().map(Interface::id).collect();
        let entries = self.state.workloads.iter();
        let unwanted = entries.filter(|(id, entry)| entry.network == network && !keep.contains(id));
        let ids: Vec<_> = unwanted.map(|(id, _)| id.clone()).collect();
        // One that cannot be removed does not save the others.
        let results: Vec<_> = ids.iter().map(|id| self.detach(id)).collect();
        results.into_iter().collect()
    }

    /// Forgets the workloads of which the kernel says that their link is gone. An error is no such answer.
    pub fn reap(&mut self) {
        let gone = |id: &&WorkloadId| matches!(self.host.link(&link::host_link(id)), Ok(None));
        let dead: Vec<_> = self.state.workloads.keys().filter(gone).cloned().collect();
        self.forget(&dead);
        self.strays.retain(|name| !matches!(self.host.link(name), Ok(None)));
    }

    /// If the file cannot be written it lists too much, which the next start puts right.
    fn forget(&mut self, ids: &[WorkloadId]) {
        let before = self.state.workloads.len();
        for (id, entry) in ids.iter().filter_map(|id| self.state.workloads.remove_entry(id)) {
            tracing::info!("workload {:?} is gone", entry.workload.name);
            self.state.pool.free(entry.place, &entry.workload.addresses);
            for &address in &entry.workload.addresses {
                _ = former::stand_down(&mut self.host, address);
            }
            self.changed.insert(id);
        }
        if self.state.workloads.len() < before
            && let Err(error) = self.state.save(&self.path)
        {
            tracing::warn!("{error:#}");
        }
    }

    fn check_host_ports(&self, workload: &Workload, site: &Site<'_>) -> Result<()> {
        let frontends = |workload: &Workload| -> Vec<Frontend> {
            workload.host_port_service().into_iter().flat_map(|s| s.ports).map(|port| port.frontend).collect()
        };
        let mut wanted = HashSet::new();
        if let Some(twice) = frontends(workload).into_iter().find(|&frontend| !wanted.insert(frontend)) {
            bail!("{twice} is mapped twice");
        }
        // Runtimes map a port at the wildcard of each family, whichever the network has.
        for address in
            workload.host_ports.iter().filter_map(|port| port.address).filter(|at| !at.is_unspecified())
        {
            site.network.check_published_at(address).context("hostIP")?;
        }
        let ports: HashSet<_> = wanted.iter().map(|frontend| frontend.at_any_address()).collect();
        let overlaps = |other: &Frontend| {
            wanted.contains(other) || wanted.contains(&other.at_any_address()) || ports.contains(other)
        };
        for (_, other) in self.iter() {
            if let Some(taken) = frontends(other).into_iter().find(overlaps) {
                bail!("{taken} is already mapped to workload {:?}", other.name);
            }
        }
        for frontend in wanted.union(&ports) {
            // The claims of workloads were dealt with above, and the cluster may not know yet that one is gone.
            let mut owners = site.cluster.claims(frontend).map(|(name, ..)| name);
            if let Some(owner) = owners.find(|name| !name.is_of_host_ports()) {
                bail!("{frontend} is already published by {}", owner.described());
            }
        }
        Ok(())
    }
}
