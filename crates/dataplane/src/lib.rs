//! Makes one network namespace match a [`Plan`]: the nftables table, the overlay's device and routes, a few
//! sysctls, and what conntrack remembers.
//!
//! A change is written as a difference. Whatever casts doubt on what the kernel holds (a start, an error,
//! another program's hand) is answered in one way: a new table is built beside the old one, and routes are
//! read back. Packets flow throughout, and go on flowing when the process ends.

mod allocations;
mod conntrack_gc;
mod drift;
mod entry;
mod forwarding;
pub mod inspect;
mod ladder;
mod lease;
mod overlay;
mod ruleset;
mod schema;
pub mod served;
#[cfg(feature = "simulation")]
pub mod simulated;
mod stale;
mod sysctls;
mod table;
mod tracker;
mod transaction;
pub mod tunnel;
mod uninstall;

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_model::{InputFilter, Problem, Repaired, Repairs, Subject};
use selvedge_netlink::{
    nftables::{Nftables, Subscription},
    route::RtnetlinkEvent,
};
use selvedge_plan::{Delta, Local, Plan};

pub use crate::{
    allocations::ROUTE_PROTOCOL,
    conntrack_gc::Ticket,
    uninstall::{remove_tables, uninstall},
};
use crate::{
    conntrack_gc::ConntrackGc,
    drift::SysctlWatcher,
    forwarding::ForwardingGuard,
    overlay::Overlay,
    ruleset::{LoopbackRouting, host::HostRules},
    sysctls::SysctlMinimums,
    table::{Table, TableSpec},
};

#[derive(Clone, Debug)]
pub struct Options {
    /// How the names of the workloads' links begin.
    pub workload_links: &'static str,
    /// Whether conntrack sees the overlay's outer packets.
    pub track_overlay: bool,
    /// Where the values that sysctls had before are noted, for [`uninstall`].
    pub run_dir: PathBuf,
}

/// What the data plane's own threads have to tell its owner.
#[derive(Debug)]
pub enum Notice {
    /// Another program changed our table. Call [`Dataplane::distrust`].
    Drifted,
    /// Another program lowered a sysctl. Call [`Dataplane::distrust_sysctls`].
    Lowered,
    /// Changes to nftables went unseen. Call [`Dataplane::check`].
    Unsure,
    /// The kernel has forgotten everything that the changes up to this ticket made wrong.
    Swept(Ticket),
    /// Another program added a route. Call [`Dataplane::hear_of_route`].
    Routed(IpNet),
    /// A peer that another network carries has answered through ours. Call [`Dataplane::distrust_routes`].
    Reached,
    /// Another program has changed its own nftables rules, or may have.
    FirewallChanged,
}

type Notify = Arc<dyn Fn(Notice) + Send + Sync>;

/// Whether the kernel has a table of ours, which goes on serving while no agent runs.
pub fn is_installed() -> Result<bool> {
    Ok(!table::own_tables(&mut Nftables::open()?)?.is_empty())
}

/// How long a table of ours will still take new connections, if it has a lease.
pub fn lease_left() -> Result<Option<Duration>> {
    let mut nftables = Nftables::open()?;
    Ok(table::own_tables(&mut nftables)?.iter().filter_map(|table| lease::left(&mut nftables, table)).max())
}

pub struct Dataplane {
    options: Options,
    nftables: Nftables,
    subscription: Subscription,
    /// None while it is not known what the kernel holds.
    table: Option<Table>,
    overlay: Overlay,
    conntrack_gc: ConntrackGc,
    lease: Option<Instant>,
    /// None until the kernel has been asked.
    loopback_routing: Option<LoopbackRouting>,
    /// It is replaced only by one that differs.
    host_rules: Arc<HostRules>,
    /// Whether its forwarding guard is up to date.
    knows_forwarding: bool,
    /// None while it is not known whether the sysctls are right. It has the one that the overlay needed then.
    sysctls: Option<Option<String>>,
    sysctl_watcher: Arc<SysctlWatcher>,
    repairs: Repairs,
}

impl Dataplane {
    /// Writes nothing until the first [`apply`](Self::apply).
    pub fn open(options: Options, notify: impl Fn(Notice) + Send + Sync + 'static) -> Result<Self> {
        let notify: Notify = Arc::new(notify);
        let mut nftables =
            Nftables::open().context("this kernel has no netfilter netlink (CONFIG_NF_TABLES)")?;
        nftables.tables().context("cannot use nftables, which takes CAP_NET_ADMIN and CONFIG_NF_TABLES")?;
        let (conntrack_gc, gc_port) = ConntrackGc::start(notify.clone())?;
        let subscription = drift::watch(&[nftables.port()?, gc_port], notify.clone())?;
        Ok(Self {
            options,
            nftables,
            subscription,
            table: None,
            sysctls: None,
            sysctl_watcher: SysctlWatcher::watch(notify.clone())?,
            repairs: Repairs::default(),
            overlay: Overlay::open(notify)?,
            conntrack_gc,
            lease: None,
            loopback_routing: None,
            host_rules: Arc::default(),
            knows_forwarding: false,
        })
    }

    /// Brings the kernel to `plan`, of which `delta` is new since the last call. After an error, the next
    /// call makes up for whatever this one left undone.
    pub fn apply(&mut self, plan: &Plan, delta: &Delta) -> Result<Ticket> {
        if delta.local {
            (self.table, self.sysctls) = (None, None);
            self.sysctl_watcher.replace(SysctlMinimums::new());
            self.overlay.invalidate();
        }
        let Some(local) = &plan.local else { return Ok(self.conntrack_gc.request(None)) };
        self.conntrack_gc.prepare(plan, local, delta);

        // Neither waits for the other's success. Routes come first, so that a new backend can be reached.
        let routed = self.overlay.apply(plan, local, delta, &mut self.repairs);
        // Only once the table guards forwarding may the sysctls turn it on.
        let served = (self.read_forwarding(local))
            .and_then(|()| self.apply_table(plan, local, delta))
            .and_then(|()| self.apply_sysctls(local));
        let ticket = self.conntrack_gc.request(self.table.as_ref().map(Table::name));
        routed.and(served).map(|()| ticket)
    }

    /// Writes a table for `plan`, and touches no route or sysctl. The first [`apply`](Self::apply) of any data plane
    /// replaces it.
    pub fn install_table(mut self, plan: &Plan) -> Result<()> {
        plan.local.as_ref().map_or(Ok(()), |local| self.apply_table(plan, local, &Delta::default()))
    }

    /// Has the next [`apply`](Self::apply) write the table afresh.
    pub fn distrust(&mut self) {
        self.repairs.note(Repaired::Table, self.table.take().is_some().into());
    }

    /// Has the next [`apply`](Self::apply) read them back.
    pub fn distrust_sysctls(&mut self) {
        self.sysctls = None;
        self.overlay.invalidate();
    }

    /// Whether the kernel has refused a frontend or a peer's route. The next [`apply`](Self::apply) tries a route again.
    pub fn has_refusals(&self) -> bool {
        self.overlay.has_refusals() || self.table.as_ref().is_some_and(|table| !table.refused().is_empty())
    }

    /// Has it try the frontends too, which takes a new table.
    pub fn retry_refused(&mut self) {
        self.table.take_if(|table| !table.refused().is_empty());
    }

    /// A check that costs the same for a table of any size.
    pub fn has_table(&mut self) -> Result<bool> {
        let tables = table::own_tables(&mut self.nftables)?;
        Ok(self.table.as_ref().is_none_or(|table| tables == [table.name()]))
    }

    /// Whether to call [`distrust_routes`](Self::distrust_routes).
    pub fn is_harmed_by(&self, alteration: &RtnetlinkEvent, plan: &Plan) -> bool {
        let config = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
        config.is_some_and(|config| self.overlay.is_affected_by(alteration, config))
            || self.host_rules.forwarding.is_changed_by(alteration)
    }

    /// What a [`Monitor`](selvedge_netlink::route::Monitor) knows its routes by.
    pub fn routing_port(&self) -> Result<u32> {
        self.overlay.port()
    }

    /// Those since the last call.
    pub fn take_repairs(&mut self) -> Repairs {
        std::mem::take(&mut self.repairs)
    }

    /// From the next [`apply`](Self::apply) on, a [leased](selvedge_model::Capabilities::lease) table takes new
    /// connections until then. Without this it takes none.
    pub fn set_lease(&mut self, until: Instant) {
        self.lease = Some(until);
    }

    /// From the next [`apply`](Self::apply) on, published ports drop what `filter` blocks.
    pub fn set_input_filter(&mut self, filter: InputFilter) {
        if filter != self.host_rules.input {
            self.host_rules =
                Arc::new(HostRules { input: filter, forwarding: self.host_rules.forwarding.clone() });
        }
    }

    /// Has the next [`apply`](Self::apply) read the overlay back.
    pub fn distrust_routes(&mut self) {
        self.knows_forwarding = false;
        self.overlay.invalidate();
    }

    pub fn hear_of_route(&mut self, destination: IpNet) {
        self.overlay.handle_new_route(destination);
    }

    /// When [`apply`](Self::apply) should be called even if nothing has changed.
    pub fn due(&self) -> Option<Instant> {
        self.overlay.due()
    }

    /// Reads everything back. The next [`apply`](Self::apply) mends what differs, and if nothing does, it
    /// writes nothing.
    pub fn check(&mut self) -> Result<()> {
        self.distrust_sysctls();
        if let Some(table) = self.table.take() {
            if table.is_intact(&mut self.nftables)? {
                self.table = Some(table);
            } else if table.refused().is_empty() {
                self.repairs.note(Repaired::Table, 1);
            }
        }
        Ok(())
    }

    /// What the kernel refused.
    pub fn problems(&self, plan: &Plan) -> Vec<Problem> {
        let refused = self.table.iter().flat_map(Table::refused).filter_map(|(frontend, why)| {
            let service = Subject::Service(plan.frontends.get(frontend)?.service.clone());
            Some(Problem::error(service, format!("the kernel refused {frontend}: {why}")))
        });
        refused.chain(self.overlay.problems(plan)).collect()
    }

    /// A warning for each peer that another network still carries.
    pub fn not_taken_over(&self, plan: &Plan) -> Vec<Problem> {
        plan.local.iter().flat_map(|local| self.overlay.handover_warnings(local)).collect()
    }

    fn read_forwarding(&mut self, local: &Local) -> Result<()> {
        if self.knows_forwarding && self.sysctls.is_some() {
            return Ok(());
        }
        let forwarding = ForwardingGuard::read(local, &self.options.run_dir)?;
        if forwarding != self.host_rules.forwarding {
            if self.host_rules.forwarding.families.is_empty() {
                tracing::info!(
                    "this host did not route before, so it forwards only for the cluster and for bridges"
                );
            }
            self.host_rules = Arc::new(HostRules { input: self.host_rules.input.clone(), forwarding });
        }
        self.knows_forwarding = true;
        Ok(())
    }

    fn loopback_routing(&mut self) -> Result<LoopbackRouting> {
        let probe = || LoopbackRouting::probe(&mut self.nftables).context("cannot write to nftables");
        let known = self.loopback_routing.map_or_else(probe, Ok)?;
        Ok(*self.loopback_routing.insert(known))
    }

    fn apply_table(&mut self, plan: &Plan, local: &Local, delta: &Delta) -> Result<()> {
        if let Some(mut table) = self.table.take() {
            let updated = (table.set_host_rules(&mut self.nftables, &self.host_rules, &self.options))
                .and_then(|()| table.update(&mut self.nftables, plan, delta))
                .and_then(|()| table.set_lease(&mut self.nftables, self.lease));
            match updated {
                Ok(()) => {
                    self.table = Some(table);
                    return Ok(());
                }
                Err(why) => tracing::info!("table {} needs a successor: {why:#}", table.name()),
            }
        }
        let loopback_routing = self.loopback_routing()?;
        let (options, host_rules, lease) = (&self.options, &self.host_rules, self.lease);
        let spec = TableSpec { plan, local, options, loopback_routing, host_rules, lease };
        let (table, dropped) = Table::next_generation(&mut self.nftables, &self.subscription, spec)?;
        self.conntrack_gc.invalidate_all(dropped);
        self.table = Some(table);
        Ok(())
    }

    fn apply_sysctls(&mut self, local: &Local) -> Result<()> {
        let of_overlay = local.overlay.as_ref().and_then(|config| self.overlay.sysctl(config));
        if self.sysctls.as_ref() != Some(&of_overlay) {
            let (mut minimums, raised) =
                sysctls::apply(local, self.loopback_routing()?, &self.options.run_dir)?;
            minimums.extend(of_overlay.clone().map(|name| (name, 1)));
            let were_right = self.sysctl_watcher.replace(minimums);
            self.repairs.note(Repaired::Sysctl, if were_right { raised } else { 0 });
            self.sysctls = Some(of_overlay);
        }
        Ok(())
    }
}
