//! The registry of this node's workloads, which is stored in `workloads.json`.
//!
//! A workload is written to the file before its link is created, and removed from the file only after its link is
//! deleted. After a crash at any point, the file therefore lists every address in use, and a listed workload is alive
//! exactly if its link exists. No link survives a power cut, so an unsynced [draft](Stored::draft) is enough and no
//! request waits for the disk.

mod chosen_addresses;
mod endpoints;
mod host_ports;
mod quarantine;
mod repair;
mod siblings;
mod storage;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    ops::Not,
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
use self::{quarantine::Past, storage::Storage};
use crate::{
    Attach, Attached, Failure, Interface, Placement,
    link::{self, ContainerSide},
    netavark,
    pool::Pool,
    previous_network::{self, PreviousNetwork},
};

/// The cluster state and node settings that attaching a workload depends on.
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
    /// Oldest first. The slots of these addresses are also in the pool's free queue.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    quarantine: Vec<Quarantined>,
}

impl Stored for State {
    const FORMAT: u32 = 2;

    /// A release that knows only format 1 would put every workload on the default network, so it must not start.
    fn format(&self) -> u32 {
        if self.workloads.values().all(|entry| entry.workload.networks().is_default()) {
            1
        } else {
            Self::FORMAT
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    workload: Workload,
    /// The workload's slot in the pool.
    #[serde(rename = "place")]
    slot: u64,
    /// The runtime's name for the network.
    network: String,
    /// The path of the network namespace that a Docker endpoint has joined.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sandbox: Option<PathBuf>,
    /// Whether the user chose the addresses.
    #[serde(default, skip_serializing_if = "Not::not")]
    is_chosen: bool,
    #[serde(flatten)]
    past: Past,
}

/// Addresses that Docker has requested for an endpoint that it has not created yet.
struct Reservation {
    expires: Instant,
    is_chosen: bool,
}

pub struct Workloads {
    storage: Storage,
    state: State,
    host: Routing,
    changed: BTreeSet<WorkloadId>,
    /// Workload links that existed at startup but were not in the file, as happens when the file is lost.
    unknown_links: Vec<String>,
    previous_network: PreviousNetwork,
    /// By the first address of the slot.
    reserved: HashMap<IpAddr, Reservation>,
}

impl Workloads {
    pub fn files(state_dir: &Path, run_dir: &Path) -> [PathBuf; 2] {
        Storage::files(state_dir, run_dir)
    }

    /// Loads the registry without writing anything. Every loaded workload counts as changed.
    pub fn open(state_dir: &Path, run_dir: &Path) -> Result<Self> {
        let (storage, state) = Storage::open(state_dir, run_dir)?;
        let changed = state.workloads.keys().cloned().collect();
        let mut host = Routing::open()?;
        let known: HashSet<_> = state.workloads.keys().map(link::host_link).collect();
        let unknown_links = link::all(&mut host)?.into_iter().filter(|name| !known.contains(name)).collect();
        let mut previous_network = PreviousNetwork::default();
        // An error can be ignored here: if the addresses are needed, the next attachment reads them again and reports
        // it.
        _ = previous_network.held(&mut host);
        Ok(Self { storage, state, host, changed, unknown_links, previous_network, reserved: HashMap::new() })
    }

    pub fn get(&self, id: &WorkloadId) -> Option<&Workload> {
        self.state.workloads.get(id).map(|entry| &entry.workload)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&WorkloadId, &Workload)> {
        self.state.workloads.iter().map(|(id, entry)| (id, &entry.workload))
    }

    /// The runtime's name for the network of a workload that a plugin has attached.
    pub fn runtime_network(&self, id: &WorkloadId) -> Option<&str> {
        self.state.workloads.get(id).map(|entry| entry.network.trim_start_matches(netavark::NETWORK_PREFIX))
    }

    pub fn unknown_links(&self) -> &[String] {
        &self.unknown_links
    }

    /// Modifies a workload. `change` must not alter its addresses. The change is written by the next
    /// [`flush`](Self::flush).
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

    /// Syncs the file to disk. This blocks, so call it when no request is waiting for a response.
    pub fn commit(&mut self) {
        self.storage.commit(&self.state);
    }

    /// The last write error, while the file is out of date.
    pub fn write_failure(&self) -> Option<&str> {
        self.storage.failure()
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Returns the workloads that were added, changed or removed since the last call.
    pub fn take_changed(&mut self) -> BTreeSet<WorkloadId> {
        std::mem::take(&mut self.changed)
    }

    /// Gives an interface its addresses and ports. It has no link until it is [connected](Self::connect).
    pub fn register(
        &mut self,
        request: Attach,
        placement: Placement,
        namespace: BorrowedFd<'_>,
        context: &NodeContext<'_>,
    ) -> Result<()> {
        let Attach { interface, network, name, services, weight, host_ports, aliases, ports_are_held, pod } =
            request;
        let id = interface.id();
        ContainerSide::open(namespace, &interface)?.check_name_is_free()?;
        // A restarted container may come back before the kernel has finished with its old namespace.
        self.detach(&id)?;

        let mut pool = self.pool(context);
        let is_chosen = !placement.addresses.is_empty();
        let slot = if is_chosen {
            let slot = self.take_chosen_slot(&mut pool, &placement.addresses, context)?;
            self.check_succession(&pool.addresses(slot), &id, &placement.network.name)?;
            slot
        } else {
            self.take_slot(&mut pool, context)?
        };
        let created = SystemTime::now().into();
        let host_ports = self.ports_to_map(&id, host_ports, &placement.network);
        let workload = Workload {
            name,
            created,
            addresses: pool.addresses(slot),
            services,
            weight,
            host_ports,
            aliases,
            ports_are_held,
            // Only Podman holds ports.
            labels_pending: ports_are_held,
            pod,
            network: placement.network,
            ..Workload::default()
        };
        self.check_host_ports(&workload, context)?;
        self.record(
            &id,
            Entry { workload, slot, network, sandbox: None, is_chosen, past: Past::default() },
            pool,
        )
    }

    /// Creates the link of a registered interface. The caller detaches the workload if this fails.
    pub fn connect(
        &mut self,
        interface: &Interface,
        namespace: BorrowedFd<'_>,
        context: &NodeContext<'_>,
    ) -> Result<Attached> {
        let Entry { workload, .. } =
            self.state.workloads.get(&interface.id()).context("it is not registered")?;
        let mut container = ContainerSide::open(namespace, interface)?;
        container.connect(&mut self.host, &workload.addresses, workload.network.is_internal, context)
    }

    /// Returns a copy of the pool, which the caller stores only if the allocation succeeds.
    fn pool(&self, context: &NodeContext<'_>) -> Pool {
        if self.state.pool.has_subnets(context.subnets) {
            self.state.pool.clone()
        } else {
            Pool::new(context.subnets)
        }
    }

    /// Adds a workload and writes the file, or rolls back if the write fails. `id` must not be registered yet.
    fn record(&mut self, id: &WorkloadId, mut entry: Entry, pool: Pool) -> Result<()> {
        let before = (std::mem::replace(&mut self.state.pool, pool), self.state.quarantine.clone());
        entry.past = self.end_quarantine(&entry.workload.addresses);
        self.state.workloads.insert(id.clone(), entry);
        if let Err(error) = self.storage.draft(&self.state) {
            (self.state.pool, self.state.quarantine) = before;
            self.state.workloads.remove(id);
            self.storage.mark_changed();
            return Err(error);
        }
        self.changed.insert(id.clone());
        self.share_networks();
        Ok(())
    }

    fn take_slot(&mut self, pool: &mut Pool, context: &NodeContext<'_>) -> Result<u64> {
        self.reserved.retain(|_, reservation| reservation.expires > Instant::now());
        let listed = self.iter().flat_map(|(_, workload)| &workload.addresses);
        let listed: HashSet<_> = listed.chain(self.reserved.keys()).copied().collect();
        let quarantined = self.quarantined_addresses(|_| true);
        let withheld = self.quarantined_addresses(|verdict| *verdict != Verdict::LastResort);
        let Self { host, previous_network, .. } = self;
        let mut held = None;
        let mut failure = None;
        let mut in_use = |address, avoid_risky: bool| {
            if listed.contains(&address) {
                return true;
            }
            if previous_network::bridge_of(host, address).is_none() {
                // A host route reveals a container's address even if `workloads.json` was lost.
                return link::link_to(host, address).is_some();
            }
            let held = held
                .get_or_insert_with(|| previous_network.held(host).map_err(|error| failure = Some(error)));
            // On an error, report the address as free to end the search. The error is returned below, so the slot is
            // not used.
            held.as_ref().is_ok_and(|held| {
                held.contains(&address) || (avoid_risky && previous_network.is_risky(address))
            })
        };
        // Each pass accepts more: first the addresses near the previous network's, then quarantined last resorts.
        let slot = [(&quarantined, true), (&quarantined, false), (&withheld, false)]
            .into_iter()
            .find_map(|(skipped, avoid_risky)| pool.take(skipped, |address| in_use(address, avoid_risky)));
        failure.map_or(Ok(slot), Err)?.ok_or_else(|| self.exhaustion_error(pool.size(), context).into())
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
        context: &NodeContext<'_>,
    ) -> Result<Attached, Failure> {
        let Some(Entry { workload, .. }) = self.state.workloads.get(&interface.id()) else {
            let Interface { container, name } = interface;
            return Err(Failure::Unknown(format!(
                "interface {name:?} of container {container} is not attached"
            )));
        };
        let described =
            ContainerSide::open(namespace, interface)?.describe(&mut self.host, &workload.addresses, context);
        Ok(described.with_context(|| format!("workload {:?}", workload.name))?)
    }

    pub fn collect_garbage(&mut self, network: &str, keep: &[Interface]) -> Result<()> {
        let keep: HashSet<_> = keep.iter().map(Interface::id).collect();
        let entries = self.state.workloads.iter();
        let unwanted = entries.filter(|(id, entry)| entry.network == network && !keep.contains(id));
        let ids: Vec<_> = unwanted.map(|(id, _)| id.clone()).collect();
        // Try every workload before returning the first error.
        let results: Vec<_> = ids.iter().map(|id| self.detach(id)).collect();
        results.into_iter().collect()
    }

    /// Forgets the workloads whose link no longer exists, and returns whether there were any. A netlink error does not
    /// count as a missing link.
    pub fn prune_dead(&mut self) -> bool {
        let gone = |id: &&WorkloadId| matches!(self.host.link(&link::host_link(id)), Ok(None));
        let dead: Vec<_> = self.state.workloads.keys().filter(gone).cloned().collect();
        self.forget(&dead);
        self.unknown_links.retain(|name| !matches!(self.host.link(name), Ok(None)));
        !dead.is_empty()
    }

    fn forget(&mut self, ids: &[WorkloadId]) {
        for id in ids {
            self.hand_over_ports(id);
            let Some(entry) = self.state.workloads.remove(id) else { continue };
            let workload = &entry.workload;
            tracing::info!("workload {:?} is gone", workload.name);
            self.state.pool.free(entry.slot, &workload.addresses);
            for &address in &workload.addresses {
                _ = previous_network::remove_neighbour_proxy(&mut self.host, address);
            }
            self.state.quarantine.push(Quarantined::of(id.clone(), entry));
            self.changed.insert(id.clone());
            self.storage.mark_changed();
        }
        self.share_networks();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::State>("1/workloads.json");
        selvedge_files::samples::assert_loads_without_loss::<super::State>("1/workloads-of-docker.json");
        selvedge_files::samples::assert_loads_without_loss::<super::State>("2/workloads.json");
    }
}
