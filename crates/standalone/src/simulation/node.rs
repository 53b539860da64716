//! One machine: the agent's real cache, mirror and reconciler, between a simulated connection and a simulated kernel.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use selvedge_agent::{Changes, LocalWorkloads, Reconciler};
use selvedge_dataplane::{Event, simulated::Kernel};
use selvedge_dns::Directory;
use selvedge_model::{NodeName, Subnet, Underlay, Workload, WorkloadId};
use selvedge_protocol::{
    Continuity, Credentials, Position, Token, Update,
    call::{Join, View},
    check_order,
};

use super::{
    oracle::{self, Frontends},
    server::Feed,
};
use crate::{cache::Cache, mirror::Mirror};

/// Some kernels refuse backends with this port.
pub const REFUSED_PORT: u16 = 666;
/// The virtual time between two passes of a reconciler. It outlasts the backoff after a failed write.
const TICK: Duration = Duration::from_secs(6);

pub struct Node {
    pub name: NodeName,
    address: IpAddr,
    directory: PathBuf,
    pub credentials: Credentials,
    pub workloads: BTreeMap<WorkloadId, Workload>,
    agent: Agent,
    pub now: Instant,
    pub connection: Option<Connection>,
    /// Every update that the node ever received, so that the connection can repeat one.
    pub received: Vec<Update>,
    pub coverage: Vec<&'static str>,
    /// Whether an injected fault may have made the kernel refuse a frontend of the present table.
    had_fault: bool,
    /// Whether the ruleset was flushed since the last pass.
    was_flushed: bool,
}

/// What a crash loses, apart from the kernel inside the reconciler.
struct Agent {
    cache: Cache,
    mirror: Mirror,
    local_workloads: LocalWorkloads,
    names: Directory,
    reconciler: Reconciler<Kernel>,
    /// The position from which the session would resume its watch.
    position: Option<Position>,
    changed: BTreeSet<WorkloadId>,
}

pub struct Connection {
    pub feed: Feed,
    /// The position of the last update that the server has sent.
    pub sent: Option<Position>,
    pub in_flight: VecDeque<Update>,
}

impl Agent {
    fn start(name: &NodeName, directory: &Path, kernel: Kernel, now: Instant) -> Result<Self> {
        let (cache, cached) = Cache::open(directory, directory)?;
        let mut agent = Self {
            cache,
            mirror: Mirror::new(name.clone()),
            local_workloads: LocalWorkloads::new(name.clone()),
            names: Directory::default(),
            reconciler: Reconciler::new(name.clone(), kernel, None, now),
            position: None,
            changed: BTreeSet::new(),
        };
        if let Some(snapshot) = cached {
            agent.apply(snapshot);
        }
        Ok(agent)
    }

    fn apply(&mut self, update: Update) {
        self.position = update.position;
        let changes = self.mirror.update(update, &mut self.names);
        if matches!(changes, Changes::Snapshot(_)) {
            self.local_workloads.invalidate();
        }
        self.reconciler.update(changes);
    }
}

impl Node {
    /// A machine with an empty disk.
    pub fn new(number: usize, parent: &Path, token: &Token, limit: usize) -> Result<Self> {
        let name = NodeName::new(format!("node{number}"));
        let directory = parent.join(name.as_str());
        _ = fs::remove_dir_all(&directory);
        fs::create_dir(&directory)?;
        let now = Instant::now();
        Ok(Self {
            agent: Agent::start(&name, &directory, Kernel::new(limit), now)?,
            now,
            address: [192, 0, 2, 1 + number as u8].into(),
            credentials: Credentials::generate(Vec::new(), token.authority)?,
            workloads: BTreeMap::new(),
            connection: None,
            received: Vec::new(),
            coverage: Vec::new(),
            had_fault: false,
            was_flushed: false,
            name,
            directory,
        })
    }

    pub fn kernel(&mut self) -> &mut Kernel {
        &mut self.agent.reconciler.dataplane
    }

    /// Another program flushes the ruleset, and the kernel announces that.
    pub fn flush_ruleset(&mut self) {
        self.kernel().flush();
        self.agent.reconciler.handle(Event::TableChanged);
        self.was_flushed = true;
    }

    /// The position of the node's model.
    pub fn position(&self) -> Option<Position> {
        self.agent.mirror.position
    }

    pub fn resumes_from(&self) -> Option<Position> {
        self.agent.position
    }

    pub fn subnets(&self) -> Vec<Subnet> {
        self.agent
            .reconciler
            .planner
            .cluster()
            .node(&self.name)
            .map(|node| node.subnets.clone())
            .unwrap_or_default()
    }

    pub fn join(&self, token: &Token) -> Result<Join> {
        Ok(Join {
            name: self.name.clone(),
            signing_request: self.credentials.signing_request()?,
            secret: Some(token.secret.clone()),
            underlay: Underlay { address: self.address, mtu: 1500, direct: None },
            subnets: self.subnets(),
        })
    }

    pub fn set_workload(&mut self, id: WorkloadId, workload: Option<Workload>) {
        self.workloads.remove(&id);
        self.workloads.extend(workload.map(|workload| (id.clone(), workload)));
        self.agent.changed.insert(id);
    }

    /// Does what the session and the source do with an update.
    pub fn receive(&mut self, update: Update) -> Result<()> {
        let held = self.agent.position.take();
        let Ok(how) = check_order(held, &update) else {
            self.coverage.push("an update was out of order");
            self.connection = None;
            return Ok(());
        };
        self.coverage.extend((how != Continuity::Continues).then_some("a restored store was followed"));
        let goes_back =
            held.zip(update.position).is_some_and(|(held, new)| held != new && held.has_reached(new));
        ensure!(!goes_back, "rule 1: {} goes back from {held:?} to {:?}", self.name, update.position);
        self.agent.cache.record(&update);
        self.received.push(update.clone());
        self.agent.apply(update);
        Ok(())
    }

    pub fn crash(&mut self) -> Result<()> {
        let before = self.position();
        self.restart()?;
        ensure!(
            self.position() == before,
            "rule 5: a restart takes {} from {before:?} to {:?}",
            self.name,
            self.position()
        );
        self.coverage.extend(before.map(|_| "a node came back from its cache"));
        Ok(())
    }

    /// The cache was not flushed, so only the first `percent` of it are left.
    pub fn lose_power(&mut self, percent: usize) -> Result<()> {
        if let Ok(bytes) = fs::read(Cache::path(&self.directory)) {
            fs::write(Cache::path(&self.directory), &bytes[..bytes.len() * percent / 100])?;
        }
        self.workloads.clear();
        self.kernel().flush();
        self.restart()
    }

    fn restart(&mut self) -> Result<()> {
        let mut kernel = std::mem::take(self.kernel());
        kernel.forget_table();
        self.agent = Agent::start(&self.name, &self.directory, kernel, self.now)?;
        self.connection = None;
        Ok(())
    }

    /// Runs a pass of the reconciler, and checks the outcome against the store as it was at the node's position.
    pub fn reconcile(&mut self, view: Option<&View>) -> Result<()> {
        let Agent { local_workloads, reconciler, changed, mirror, .. } = &mut self.agent;
        local_workloads.set_drained(mirror.drained(self.workloads.iter()));
        let (cluster, all) = (reconciler.planner.cluster_mut(), self.workloads.keys());
        local_workloads.add_to(cluster, std::mem::take(changed), all, |id| self.workloads.get(id));
        if mirror.position.is_none() {
            return Ok(());
        }
        let kernel = &mut reconciler.dataplane;
        let may_fail = !kernel.faults.is_empty();
        let is_disturbed = std::mem::take(&mut self.was_flushed) || may_fail || kernel.refused_port.is_some();
        let is_steady = !is_disturbed && kernel.knows_table() && kernel.refused().is_empty();
        let before = served(kernel);
        (kernel.edits, kernel.slot_edits) = (0, 0);

        self.now += TICK;
        let pass = reconciler.reconcile(self.now);
        ensure!(
            reconciler.dataplane.violations.is_empty(),
            "rule 4: {}",
            reconciler.dataplane.violations.join("; ")
        );
        if let Some(error) = reconciler.error() {
            self.coverage.push("a write failed");
            ensure!(may_fail, "rule 4: nothing is written: {error}");
            return Ok(());
        }
        let after = served(&reconciler.dataplane);
        self.had_fault = may_fail || self.had_fault && reconciler.dataplane.rebuild_reason.is_none();
        if is_steady && !pass.delta.local {
            self.check_cost(count_changes(&before, &after))?;
        }
        view.filter(|view| view.nodes.contains_key(&self.name))
            .map_or(Ok(()), |view| self.compare(view, after))
    }

    /// Rule 3, for a pass that changed this many backends and met no fault.
    fn check_cost(&mut self, changes: usize) -> Result<()> {
        let reconciler = &mut self.agent.reconciler;
        if let Some(reason) = &reconciler.dataplane.rebuild_reason {
            // Maps and ladders grow by a multiple, so their rebuilds are rare.
            let has_grown = ["is full", "needs a longer ladder"].iter().any(|words| reason.contains(words));
            ensure!(has_grown, "rule 3: the table was rebuilt: {reason}");
            return Ok(());
        }
        let edits = reconciler.dataplane.slot_edits;
        ensure!(edits <= 2 * changes, "rule 3: {edits} slots were written for {changes} backends");
        reconciler.dataplane.edits = 0;
        reconciler.reconcile(self.now);
        ensure!(reconciler.dataplane.edits == 0, "rule 3: an idle node wrote");
        self.coverage.extend((changes > 0).then_some("a change's cost was checked"));
        Ok(())
    }

    fn compare(&mut self, view: &View, mut served: Frontends) -> Result<()> {
        let Reconciler { planner, dataplane: kernel, .. } = &self.agent.reconciler;
        let (plan, refused) = (planner.plan(), kernel.refused());
        let mut wanted = oracle::frontends(view, &self.name, &self.workloads, &mut self.coverage);
        for frontend in &refused {
            self.coverage.push("a frontend was refused");
            served.remove(frontend);
            let has_refused_port =
                wanted.remove(frontend).iter().flatten().any(|backend| backend.port() == REFUSED_PORT);
            ensure!(has_refused_port || self.had_fault, "rule 4: {frontend} shares another's fate");
        }
        let mut all = wanted.keys().chain(served.keys());
        if let Some(frontend) = all.find(|frontend| wanted.get(frontend) != served.get(frontend)) {
            let (has, wants) = (served.get(frontend), wanted.get(frontend));
            anyhow::bail!("rule 1: at {frontend}, {} has {has:?} and should have {wants:?}", self.name);
        }
        let peers = view.nodes.iter().filter(|(name, _)| **name != self.name);
        let peers = BTreeMap::from_iter(peers.map(|(name, record)| (name, &record.node.subnets)));
        ensure!(
            peers == plan.peers.iter().map(|(name, peer)| (name, &peer.subnets)).collect(),
            "rule 1: {} has the peers {:?}",
            self.name,
            plan.peers
        );
        ensure!(
            !refused.is_empty() || kernel.matches_fresh_table(plan),
            "rule 1: the table of {} shows its history",
            self.name
        );
        self.coverage.push("a kernel was compared");
        Ok(())
    }
}

fn served(kernel: &Kernel) -> Frontends {
    kernel.frontends().into_iter().map(|(frontend, slots)| (frontend, slots.into_iter().collect())).collect()
}

/// How many backends have come or gone, counted separately at each frontend.
fn count_changes(before: &Frontends, now: &Frontends) -> usize {
    let gone = |from: &Frontends, to: &Frontends| -> usize {
        from.iter()
            .map(|(frontend, had)| to.get(frontend).map_or(had.len(), |has| had.difference(has).count()))
            .sum()
    };
    gone(before, now) + gone(now, before)
}
