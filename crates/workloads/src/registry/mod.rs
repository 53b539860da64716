//! The workloads of this node.
//!
//! A workload is in the file before it has a link, and has no link by the time it leaves the file. So after a
//! crash at any point the file lists every address in use, and a listed workload is alive exactly if its
//! link exists. No link outlives a power cut, so a [draft](Stored::draft) will do, and nobody waits for the disk.

mod endpoints;
mod host_ports;
mod quarantine;
mod repair;
mod storage;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result};
use selvedge_files::Stored;
use selvedge_model::{Cluster, Network, Subnet, Workload, WorkloadId};
use selvedge_netlink::route::Routing;
use serde::{Deserialize, Serialize};

pub use self::quarantine::{QuarantineKey, Quarantined, Verdict};
use self::storage::Storage;
use crate::{
    Attach, Attached, Failure, Interface,
    former::{self, Former},
    link::{self, Inside},
    pool::Pool,
};

/// The node's place in its cluster.
#[derive(Clone, Copy)]
pub struct NodeContext<'a> {
    pub cluster: &'a Cluster,
    pub network: &'a Network,
    pub subnets: &'a [Subnet],
    pub mtu: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    pool: Pool,
    workloads: BTreeMap<WorkloadId, Entry>,
    /// The oldest first. Their places are in the pool's queue too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    quarantine: Vec<Quarantined>,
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
    storage: Storage,
    state: State,
    host: Routing,
    changed: BTreeSet<WorkloadId>,
    /// The links that the file knew nothing of, as after its loss.
    unknown_links: Vec<String>,
    former: Former,
    /// Until when, by the first of a place's addresses.
    reserved: HashMap<IpAddr, Instant>,
}

impl Workloads {
    pub fn files(state_dir: &Path, run_dir: &Path) -> [PathBuf; 2] {
        Storage::files(state_dir, run_dir)
    }

    /// Writes nothing. Every workload that it finds counts as changed.
    pub fn open(state_dir: &Path, run_dir: &Path) -> Result<Self> {
        let (storage, state) = Storage::open(state_dir, run_dir)?;
        let changed = state.workloads.keys().cloned().collect();
        let mut host = Routing::open()?;
        let known: HashSet<_> = state.workloads.keys().map(link::host_link).collect();
        let unknown_links = link::all(&mut host)?.into_iter().filter(|name| !known.contains(name)).collect();
        let mut former = Former::default();
        // If this matters and fails, so does the next attachment.
        _ = former.held(&mut host);
        Ok(Self { storage, state, host, changed, unknown_links, former, reserved: HashMap::new() })
    }

    pub fn get(&self, id: &WorkloadId) -> Option<&Workload> {
        self.state.workloads.get(id).map(|entry| &entry.workload)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&WorkloadId, &Workload)> {
        self.state.workloads.iter().map(|(id, entry)| (id, &entry.workload))
    }

    pub fn unknown_links(&self) -> &[String] {
        &self.unknown_links
    }

    /// Changes what is known of a workload, which must keep its addresses. Call [`flush`](Self::flush) when there is time.
    pub fn update(&mut self, id: &WorkloadId, change: impl FnOnce(&mut Workload)) {
        let Some(Entry { workload, .. }) = self.state.workloads.get_mut(id) else { return };
        let before = workload.clone();
        change(workload);
        if *workload != before {
            self.changed.insert(id.clone());
            self.storage.mark_changed();
        }
    }

    /// Writes what has changed, and retries a write that has failed.
    pub fn flush(&mut self) {
        self.storage.flush(&self.state);
    }

    /// Waits for the disk, so call it when nobody waits for an answer.
    pub fn commit(&mut self) {
        self.storage.commit(&self.state);
    }

    /// Why the file is out of date, if it is.
    pub fn write_failure(&self) -> Option<&str> {
        self.storage.failure()
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// The workloads that came, changed or went since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<WorkloadId> {
        std::mem::take(&mut self.changed)
    }

    pub fn attach(
        &mut self,
        request: Attach,
        namespace: BorrowedFd<'_>,
        site: &NodeContext<'_>,
    ) -> Result<Attached> {
        let Attach { interface, network, name, services, weight, host_ports, aliases, ports_are_held } =
            request;
        let id = interface.id();
        let mut inside = Inside::open(namespace, &interface)?;
        inside.check_vacant()?;
        // A restarted container may come back before the kernel has finished with its old namespace.
        self.detach(&id)?;

        let mut pool = self.pool(site);
        let place = self.take_place(&mut pool, site)?;
        let (created, addresses) = (SystemTime::now().into(), pool.addresses(place));
        let workload = Workload {
            name,
            created,
            addresses: addresses.clone(),
            services,
            weight,
            host_ports,
            aliases,
            ports_are_held,
            ..Workload::default()
        };
        self.check_host_ports(&workload, site)?;
        self.record(&id, Entry { workload, place, network }, pool)?;

        inside.connect(&mut self.host, &addresses, site).or_else(|error| self.detach(&id).and(Err(error)))
    }

    /// A copy, to be kept only if all goes well.
    fn pool(&self, site: &NodeContext<'_>) -> Pool {
        if self.state.pool.is_of(site.subnets) { self.state.pool.clone() } else { Pool::new(site.subnets) }
    }

    /// `id` is a new one.
    fn record(&mut self, id: &WorkloadId, entry: Entry, pool: Pool) -> Result<()> {
        let before = (std::mem::replace(&mut self.state.pool, pool), self.state.quarantine.clone());
        self.end_quarantine(&entry.workload.addresses);
        self.state.workloads.insert(id.clone(), entry);
        if let Err(error) = self.storage.draft(&self.state) {
            (self.state.pool, self.state.quarantine) = before;
            self.state.workloads.remove(id);
            self.storage.mark_changed();
            return Err(error);
        }
        self.changed.insert(id.clone());
        Ok(())
    }

    fn take_place(&mut self, pool: &mut Pool, site: &NodeContext<'_>) -> Result<u64> {
        self.reserved.retain(|_, until| *until > Instant::now());
        let listed = self.iter().flat_map(|(_, workload)| &workload.addresses);
        let listed: HashSet<_> = listed.chain(self.reserved.keys()).copied().collect();
        let quarantined = self.quarantined_addresses(|_| true);
        let withheld = self.quarantined_addresses(|verdict| *verdict != Verdict::LastResort);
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
        let place = [(&quarantined, true), (&quarantined, false), (&withheld, false)]
            .into_iter()
            .find_map(|(skipped, is_choosy)| pool.take(skipped, |address| in_use(address, is_choosy)));
        failure.map_or(Ok(place), Err)?.ok_or_else(|| self.why_exhausted(pool.size(), site).into())
    }

    /// Succeeds if there is no such workload.
    pub fn detach(&mut self, id: &WorkloadId) -> Result<()> {
        let name = link::host_link(id);
        self.host.delete_link(&name).with_context(|| format!("cannot remove link {name}"))?;
        self.unknown_links.retain(|unknown| *unknown != name);
        self.forget(std::slice::from_ref(id));
        Ok(())
    }

    pub fn check(
        &mut self,
        interface: &Interface,
        namespace: BorrowedFd<'_>,
        site: &NodeContext<'_>,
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

    pub fn collect_garbage(&mut self, network: &str, keep: &[Interface]) -> Result<()> {
        let keep: HashSet<_> = keep.iter().map(Interface::id).collect();
        let entries = self.state.workloads.iter();
        let unwanted = entries.filter(|(id, entry)| entry.network == network && !keep.contains(id));
        let ids: Vec<_> = unwanted.map(|(id, _)| id.clone()).collect();
        // One that cannot be removed does not save the others.
        let results: Vec<_> = ids.iter().map(|id| self.detach(id)).collect();
        results.into_iter().collect()
    }

    /// Forgets the workloads of which the kernel says that their link is gone. An error is no such answer.
    /// Tells whether there were any.
    pub fn prune_dead(&mut self) -> bool {
        let gone = |id: &&WorkloadId| matches!(self.host.link(&link::host_link(id)), Ok(None));
        let dead: Vec<_> = self.state.workloads.keys().filter(gone).cloned().collect();
        self.forget(&dead);
        self.unknown_links.retain(|name| !matches!(self.host.link(name), Ok(None)));
        !dead.is_empty()
    }

    fn forget(&mut self, ids: &[WorkloadId]) {
        for id in ids {
            let Some(Entry { workload, place, .. }) = self.state.workloads.remove(id) else { continue };
            tracing::info!("workload {:?} is gone", workload.name);
            self.state.pool.free(place, &workload.addresses);
            for &address in &workload.addresses {
                _ = former::stand_down(&mut self.host, address);
            }
            self.state.quarantine.push(Quarantined::new(workload.addresses, workload.created));
            self.changed.insert(id.clone());
            self.storage.mark_changed();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_release_wrote_opens_whole() {
        selvedge_files::samples::assert_opens_whole::<super::State>("1/workloads.json");
        selvedge_files::samples::assert_opens_whole::<super::State>("1/workloads-of-docker.json");
    }
}
