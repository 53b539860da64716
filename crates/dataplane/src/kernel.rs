//! The data plane that programs the kernel of the calling thread's network namespace.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_model::{FastPathStatus, NodeName, Problem, Repaired, Repairs, Subject, policy::Direction};
use selvedge_netlink::{
    nftables::{Nftables, Subscription},
    route::RtnetlinkEvent,
};
use selvedge_plan::{Delta, Local, Plan};

use crate::{
    conntrack_gc::ConntrackGc,
    denial_log,
    drift::{self, SysctlWatcher},
    event::{Event, Notify, Ticket},
    fast_path::FastPath,
    forwarding::ForwardingGuard,
    frontend_addresses::FrontendAddresses,
    interface::{Dataplane, Desired, Dirty, Status},
    lease,
    options::Options,
    overlay::Overlay,
    preferred_sources::PreferredSources,
    revocation::Revocation,
    ruleset::{LoopbackRouting, host::HostRules},
    sysctls::{self, SysctlMinimums},
    table::{self, Table, TableSpec},
    tunnel::wireguard::OwnKey,
};

/// Whether the kernel has one of our tables. Such a table keeps serving while no agent runs.
pub fn is_installed() -> Result<bool> {
    Ok(!table::own_tables(&mut Nftables::open()?)?.is_empty())
}

/// How long our table will still take new connections, if it has a lease.
pub fn lease_left() -> Result<Option<Duration>> {
    let mut nftables = Nftables::open()?;
    Ok(table::own_tables(&mut nftables)?.iter().filter_map(|table| lease::left(&mut nftables, table)).max())
}

pub struct KernelDataplane {
    options: Options,
    nftables: Nftables,
    subscription: Subscription,
    /// None while the kernel's table is unknown or uncertain.
    table: Option<Table>,
    overlay: Overlay,
    fast_path: FastPath,
    conntrack_gc: ConntrackGc,
    collected: Ticket,
    /// Only while the cluster has a policy that is enforced.
    revocation: Option<Revocation>,
    has_denial_log: bool,
    notify: Notify,
    lease: Option<Instant>,
    frontend_addresses: FrontendAddresses,
    /// None until the kernel has been probed.
    loopback_routing: Option<LoopbackRouting>,
    /// Replaced only by rules that differ, so that the table can compare pointers.
    host_rules: Arc<HostRules>,
    /// Whether what `host_rules` has from the host's links and routes is up to date.
    knows_host: bool,
    /// None while the sysctls are uncertain. Otherwise the extra sysctl, if any, that the overlay needed when they were set.
    sysctls: Option<Option<String>>,
    sysctl_watcher: Arc<SysctlWatcher>,
    repairs: Repairs,
}

impl Dataplane for KernelDataplane {
    fn apply(&mut self, desired: Desired<'_>) -> Result<Ticket> {
        let Desired { plan, delta, dirty, lease, host_policy } = desired;
        self.invalidate(dirty);
        self.lease = lease;
        if let Some(policy) = host_policy.filter(|policy| *policy != self.host_rules.policy) {
            self.host_rules = Arc::new(HostRules { policy, ..HostRules::clone(&self.host_rules) });
        }
        if delta.local {
            (self.table, self.sysctls, self.revocation) = (None, None, None);
            self.sysctl_watcher.replace(SysctlMinimums::new());
            self.overlay.invalidate();
        }
        let Some(local) = &plan.local else { return Ok(self.conntrack_gc.request(None)) };
        self.conntrack_gc.prepare(plan, local, delta);
        let watched = self.watch_policy(plan, local, delta);

        // A failure of one part does not hold up the others. Routes come first, so that a new backend can be reached.
        let routed = self.overlay.apply(plan, local, delta, &mut self.repairs);
        // The sysctls may turn forwarding on only once the table guards it.
        let served = self
            .read_host(local)
            // The table misses this change, so it must be rebuilt.
            .inspect_err(|_| self.table = None)
            .and_then(|()| self.apply_table(plan, local, delta))
            .and_then(|()| self.apply_sysctls(local));
        let assigned = match lease.filter(|_| local.network.capabilities.assigns_frontend_addresses) {
            Some(lease) => {
                self.frontend_addresses.apply(plan, delta, lease).context("cannot assign a virtual address")
            }
            None => Ok(()),
        };
        let ticket = self.conntrack_gc.request(self.table.as_ref().map(Table::name));
        if let Some(revocation) = self.revocation.as_mut().filter(|_| self.table.is_some()) {
            revocation.request();
        }
        let accelerated = self.fast_path.apply(plan, local, delta);
        routed.and(served).and(assigned).and(watched).and(accelerated).map(|()| ticket)
    }

    fn handle(&mut self, event: Event, plan: &Plan) -> Dirty {
        let mut dirty = Dirty::default();
        match event {
            Event::TableChanged => dirty.table = true,
            Event::SysctlLowered => dirty.sysctls = true,
            Event::ProgramRemoved => dirty.programs = true,
            // A full check may have to wait, so a flush is looked for at once.
            Event::NotificationsLost => {
                (dirty.everything, dirty.table) = (true, !self.has_table().unwrap_or(true))
            }
            Event::Rtnetlink(events) => {
                dirty.routes = events.iter().any(|event| self.is_affected_by(event, plan));
                // A new link's settings are no repair, so the list of watched ones is dropped.
                if events.iter().any(|event| self.sysctl_watcher.lacks(sysctls::of_new_link(event))) {
                    self.sysctls = None;
                    self.sysctl_watcher.replace(SysctlMinimums::new());
                }
            }
            Event::RouteAdded(destination) => self.overlay.handle_new_route(destination),
            Event::PeerReached => self.invalidate(Dirty { routes: true, ..Dirty::default() }),
            Event::Collected(ticket) => self.collected = ticket,
            Event::FirewallChanged | Event::WouldDeny(_) => {}
        }
        dirty
    }

    fn status(&mut self, plan: &Plan) -> Status {
        self.fast_path.take_repairs(&mut self.repairs);
        let refused = self.table.iter().flat_map(Table::refused).filter_map(|(frontend, error)| {
            let service = Subject::Service(plan.frontends.get(frontend)?.service.clone());
            Some(Problem::error(service, format!("the kernel refused {frontend}: {error}")))
        });
        Status {
            problems: refused.chain(self.overlay.problems(plan)).collect(),
            has_refusals: self.overlay.has_refusals()
                || self.table.as_ref().is_some_and(|table| !table.refused().is_empty()),
            not_taken_over: plan
                .local
                .iter()
                .flat_map(|local| self.overlay.handover_warnings(local))
                .collect(),
            repairs: std::mem::take(&mut self.repairs),
            collected: self.collected,
            deadline: self.overlay.due(),
        }
    }
}

impl KernelDataplane {
    /// Writes nothing until the first [`apply`](Dataplane::apply).
    pub fn open(options: Options, notify: impl Fn(Event) + Send + Sync + 'static) -> Result<Self> {
        let notify: Notify = Arc::new(notify);
        let mut nftables =
            Nftables::open().context("this kernel has no netfilter netlink (CONFIG_NF_TABLES)")?;
        nftables.tables().context("cannot use nftables, which takes CAP_NET_ADMIN and CONFIG_NF_TABLES")?;
        let (conntrack_gc, gc_port) = ConntrackGc::start(notify.clone())?;
        let fast_path = FastPath::new(options.clone(), notify.clone())?;
        let subscription = drift::watch(&[nftables.port()?, gc_port], fast_path.flusher(), notify.clone())?;
        Ok(Self {
            overlay: Overlay::open(&options, notify.clone())?,
            options,
            nftables,
            subscription,
            table: None,
            sysctls: None,
            sysctl_watcher: SysctlWatcher::watch(notify.clone())?,
            repairs: Repairs::default(),
            fast_path,
            conntrack_gc,
            collected: Ticket::default(),
            revocation: None,
            has_denial_log: false,
            notify,
            lease: None,
            frontend_addresses: FrontendAddresses::default(),
            loopback_routing: None,
            host_rules: Arc::default(),
            knows_host: false,
        })
    }

    /// Writes a table for `plan`, and touches no route or sysctl. The first apply of any data plane replaces it.
    pub fn install_table(mut self, plan: &Plan) -> Result<()> {
        plan.local.as_ref().map_or(Ok(()), |local| self.apply_table(plan, local, &Delta::default()))
    }

    /// The netlink port of the socket that writes routes, by which a monitor can filter out our own changes.
    pub fn routing_port(&self) -> Result<u32> {
        self.overlay.port()
    }

    /// Brings the fast path to the last plan that was applied, or keeps it off if there is an `objection`.
    pub fn run_fast_path(&mut self, objection: Option<&str>) {
        self.fast_path.request(objection);
    }

    /// None while the node has no encrypted lane.
    pub fn own_key(&self) -> Option<OwnKey> {
        self.overlay.own_key()
    }

    pub fn rotate_key(&mut self) -> Result<()> {
        self.overlay.wireguard()?.rotate_key()
    }

    /// Undoes the last [`rotate_key`](Self::rotate_key).
    pub fn restore_key(&mut self) -> Result<()> {
        self.overlay.wireguard()?.restore_key()
    }

    /// Whether packets to this peer still travel in the clear, while keys are exchanged.
    pub fn is_switching(&self, peer: &NodeName) -> bool {
        self.overlay.is_switching(peer)
    }

    /// Has the next [`apply`](Dataplane::apply) end a switch to encryption, which nothing would end while no agent runs.
    /// Returns whether one is going on.
    pub fn abandon_clear_lane(&mut self) -> bool {
        self.overlay.abandon_clear_lane()
    }

    /// Why the node cannot encrypt, if it should.
    pub fn encryption_error(&self) -> Option<&str> {
        self.overlay.encryption_error()
    }

    /// How often conntrack has been searched for stale flows.
    pub fn conntrack_scans(&self) -> u64 {
        self.conntrack_gc.dumps()
    }

    pub fn fast_path(&self) -> FastPathStatus {
        self.fast_path.status()
    }

    /// The packets that policy has denied since the table was last built.
    pub fn denied(&mut self, direction: Direction) -> Result<u64> {
        self.table.as_ref().map_or(Ok(0), |table| table.denied(&mut self.nftables, direction))
    }

    /// Starts or updates the thread that cuts denied connections, or the one that logs them.
    fn watch_policy(&mut self, plan: &Plan, local: &Local, delta: &Delta) -> Result<()> {
        match &mut self.revocation {
            Some(revocation) => revocation.prepare(&plan.policy, &delta.policy),
            None if !local.has_policy => {}
            None if !local.network.capabilities.policy_only_logs => {
                self.revocation = Some(Revocation::start(local, &plan.policy)?);
            }
            None if !self.has_denial_log => {
                denial_log::watch(self.notify.clone())?;
                self.has_denial_log = true;
            }
            None => {}
        }
        Ok(())
    }

    fn invalidate(&mut self, dirty: Dirty) {
        if dirty.refused {
            self.overlay.invalidate();
            self.table.take_if(|table| !table.refused().is_empty());
        }
        if dirty.table && self.table.take().is_some() {
            self.repairs.note(Repaired::Table, 1);
        }
        if dirty.routes || dirty.sysctls || dirty.everything {
            self.overlay.invalidate();
            self.knows_host = false;
        }
        if dirty.programs || dirty.everything {
            self.fast_path.repair();
        }
        if dirty.sysctls || dirty.everything {
            self.sysctls = None;
        }
        if dirty.everything
            && let Some(table) = self.table.take()
        {
            match table.is_intact(&mut self.nftables) {
                Ok(true) => self.table = Some(table),
                Ok(false) => self.repairs.note(Repaired::Table, table.refused().is_empty().into()),
                Err(error) => tracing::warn!("cannot check the kernel: {error:#}"),
            }
        }
    }

    /// A check that costs the same for a table of any size.
    fn has_table(&mut self) -> Result<bool> {
        let tables = table::own_tables(&mut self.nftables)?;
        Ok(self.table.as_ref().is_none_or(|table| tables == [table.name()]))
    }

    fn is_affected_by(&self, event: &RtnetlinkEvent, plan: &Plan) -> bool {
        let config = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
        config.is_some_and(|config| self.overlay.is_affected_by(event, config))
            || self.host_rules.forwarding.is_changed_by(event)
            || self.host_rules.sources.is_changed_by(event)
    }

    fn read_host(&mut self, local: &Local) -> Result<()> {
        if self.knows_host && self.sysctls.is_some() {
            return Ok(());
        }
        let forwarding = ForwardingGuard::read(local, &self.options.run_dir)?;
        if !forwarding.families.is_empty() && self.host_rules.forwarding.families.is_empty() {
            tracing::info!(
                "this host did not route before, so it forwards only for the cluster and for bridges"
            );
        }
        let sources =
            PreferredSources::read(self.options.workload_links).context("cannot read the host's routes")?;
        if (&forwarding, &sources) != (&self.host_rules.forwarding, &self.host_rules.sources) {
            self.host_rules =
                Arc::new(HostRules { policy: self.host_rules.policy.clone(), forwarding, sources });
        }
        self.knows_host = true;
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
                Err(error) => tracing::info!("rebuilding table {}: {error:#}", table.name()),
            }
        }
        let loopback_routing = self.loopback_routing()?;
        let (options, host_rules, lease) = (&self.options, &self.host_rules, self.lease);
        let spec = TableSpec { plan, local, options, loopback_routing, host_rules, lease };
        let (table, dropped) = Table::next_generation(&mut self.nftables, &self.subscription, spec)?;
        self.conntrack_gc.invalidate_all(dropped);
        // Anything may have passed while the old table was damaged.
        self.fast_path.flusher().flush();
        if let Some(revocation) = &mut self.revocation {
            revocation.invalidate();
        }
        self.table = Some(table);
        Ok(())
    }

    fn apply_sysctls(&mut self, local: &Local) -> Result<()> {
        let of_overlay = local.overlay.as_ref().and_then(|config| self.overlay.sysctl(config));
        if self.sysctls.as_ref() != Some(&of_overlay) {
            let (mut minimums, raised) = sysctls::apply(local, self.loopback_routing()?, &self.options)?;
            minimums.extend(of_overlay.clone().map(|name| (name, 1)));
            let were_watched = self.sysctl_watcher.replace(minimums);
            self.repairs.note(Repaired::Sysctl, if were_watched { raised } else { 0 });
            self.sysctls = Some(of_overlay);
        }
        Ok(())
    }
}
