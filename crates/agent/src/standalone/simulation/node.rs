//! One machine: an agent's real parts between a simulated wire and a simulated kernel.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
    net::IpAddr,
    path::PathBuf,
};

use anyhow::{Result, ensure};
use selvedge_dataplane::simulated::Kernel;
use selvedge_dns::Directory;
use selvedge_model::{NodeName, Subnet, Workload, WorkloadId};
use selvedge_plan::Planner;
use selvedge_protocol::{
    Continuity, Credentials, Position, Token, Update,
    call::{Join, Underlay, View},
    check_order,
};

use super::{
    oracle::{self, Frontends},
    server::Feed,
};
use crate::{
    own_workloads::OwnWorkloads,
    standalone::{Cache, mirror::Mirror},
};

/// Some kernels refuse backends that have it.
pub const BARRED_PORT: u16 = 666;

pub struct Node {
    pub name: NodeName,
    address: IpAddr,
    directory: PathBuf,
    pub credentials: Credentials,
    pub workloads: BTreeMap<WorkloadId, Workload>,
    pub kernel: Kernel,
    agent: Agent,
    pub wire: Option<Wire>,
    /// All that it was ever sent, for the wire to repeat.
    pub heard: Vec<Update>,
    pub occasions: Vec<&'static str>,
    /// Whether the kernel may have refused the present table something for no reason.
    has_had_mishap: bool,
}

/// What a crash loses.
struct Agent {
    cache: Cache,
    mirror: Mirror,
    own: OwnWorkloads,
    names: Directory,
    planner: Planner,
    /// The session's, from which it asks to go on.
    position: Option<Position>,
    changed: BTreeSet<WorkloadId>,
}

pub struct Wire {
    pub feed: Feed,
    /// Of the last update that the server has sent.
    pub sent: Option<Position>,
    pub on_the_way: VecDeque<Update>,
}

impl Agent {
    fn start(name: &NodeName, directory: &std::path::Path) -> Result<Self> {
        let (cache, remembered) = Cache::open(directory, directory)?;
        let mut agent = Self {
            cache,
            mirror: Mirror::new(name.clone()),
            own: OwnWorkloads::new(name.clone()),
            names: Directory::default(),
            planner: Planner::new(name.clone()),
            position: None,
            changed: BTreeSet::new(),
        };
        remembered.into_iter().for_each(|snapshot| agent.take_in(snapshot));
        Ok(agent)
    }

    fn take_in(&mut self, update: Update) {
        self.position = update.position;
        self.mirror.update(self.planner.cluster_mut(), &mut self.own, &mut self.names, update);
    }
}

impl Node {
    /// A machine with an empty disk.
    pub fn new(number: usize, parent: &std::path::Path, token: &Token, limit: usize) -> Result<Self> {
        let name = NodeName::new(format!("node{number}"));
        let directory = parent.join(name.as_str());
        _ = fs::remove_dir_all(&directory);
        fs::create_dir(&directory)?;
        Ok(Self {
            agent: Agent::start(&name, &directory)?,
            address: [192, 0, 2, 1 + number as u8].into(),
            credentials: Credentials::generate(Vec::new(), token.authority)?,
            workloads: BTreeMap::new(),
            kernel: Kernel::new(limit),
            wire: None,
            heard: Vec::new(),
            occasions: Vec::new(),
            has_had_mishap: false,
            name,
            directory,
        })
    }

    /// That its model holds.
    pub fn position(&self) -> Option<Position> {
        self.agent.mirror.position
    }

    pub fn resumes_from(&self) -> Option<Position> {
        self.agent.position
    }

    pub fn subnets(&self) -> Vec<Subnet> {
        self.agent.planner.cluster().node(&self.name).map(|node| node.subnets.clone()).unwrap_or_default()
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

    /// As the session and the source do.
    pub fn hear(&mut self, update: Update) -> Result<()> {
        let held = self.agent.position.take();
        let Ok(how) = check_order(held, &update) else {
            self.occasions.push("an update was out of order");
            self.wire = None;
            return Ok(());
        };
        self.occasions.extend((how != Continuity::Continues).then_some("a restored store was followed"));
        let goes_back =
            held.zip(update.position).is_some_and(|(held, new)| held != new && held.has_reached(new));
        ensure!(!goes_back, "rule 1: {} goes back from {held:?} to {:?}", self.name, update.position);
        self.agent.cache.record(&update);
        self.heard.push(update.clone());
        self.agent.take_in(update);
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
        self.occasions.extend(before.map(|_| "a node came back from its cache"));
        Ok(())
    }

    /// The cache was not flushed, so only so many `percent` of it are left.
    pub fn lose_power(&mut self, percent: usize) -> Result<()> {
        if let Ok(bytes) = fs::read(Cache::path(&self.directory)) {
            fs::write(Cache::path(&self.directory), &bytes[..bytes.len() * percent / 100])?;
        }
        self.workloads.clear();
        self.kernel.flush();
        self.restart()
    }

    fn restart(&mut self) -> Result<()> {
        self.kernel.distrust();
        (self.agent, self.wire) = (Agent::start(&self.name, &self.directory)?, None);
        Ok(())
    }

    /// Plans and writes as the driver does, and checks the outcome against the store as it was at the node's position.
    pub fn settle(&mut self, view: Option<&View>) -> Result<()> {
        let Agent { own, planner, changed, mirror, .. } = &mut self.agent;
        own.add(planner.cluster_mut(), std::mem::take(changed), self.workloads.keys(), |id| {
            self.workloads.get(id)
        });
        if mirror.position.is_none() {
            return Ok(());
        }
        let (kernel, local) = (&mut self.kernel, planner.plan().local.clone());
        let delta = planner.replan();
        let is_calm = kernel.is_trusted() && kernel.mishaps.is_empty() && kernel.barred_port.is_none();
        let is_calm = is_calm && kernel.refused().is_empty() && local == planner.plan().local;
        let (before, may_fail) = (served(kernel), !kernel.mishaps.is_empty());
        (kernel.edits, kernel.slot_edits) = (0, 0);
        let applied = kernel.apply(planner.plan(), &delta);
        ensure!(kernel.blunders.is_empty(), "rule 4: {}", kernel.blunders.join("; "));
        let Ok(successor) = applied else {
            self.occasions.push("a write failed");
            ensure!(may_fail, "rule 4: nothing is written: {applied:?}");
            return Ok(());
        };
        let now = served(kernel);
        self.has_had_mishap = may_fail || self.has_had_mishap && successor.is_none();
        match successor.filter(|_| is_calm) {
            Some(why) => ensure!(why.contains("is full"), "rule 3: the table was written anew: {why}"),
            None if is_calm => {
                let (edits, changes) = (kernel.slot_edits, changes(&before, &now));
                ensure!(edits <= 2 * changes, "rule 3: {edits} slots were written for {changes} backends");
                kernel.edits = 0;
                kernel.apply(&planner.plan().clone(), &planner.replan())?;
                ensure!(kernel.edits == 0, "rule 3: an idle node wrote");
                self.occasions.extend((changes > 0).then_some("a change was weighed"));
            }
            None => {}
        }
        view.filter(|view| view.nodes.contains_key(&self.name)).map_or(Ok(()), |view| self.compare(view, now))
    }

    fn compare(&mut self, view: &View, mut served: Frontends) -> Result<()> {
        let (plan, refused) = (self.agent.planner.plan(), self.kernel.refused());
        let mut wanted = oracle::frontends(view, &self.name, &self.workloads, &mut self.occasions);
        for frontend in &refused {
            self.occasions.push("a frontend was refused");
            served.remove(frontend);
            let is_barred =
                wanted.remove(frontend).iter().flatten().any(|backend| backend.port() == BARRED_PORT);
            ensure!(is_barred || self.has_had_mishap, "rule 4: {frontend} shares another's fate");
        }
        let mut all = wanted.keys().chain(served.keys());
        if let Some(frontend) = all.find(|frontend| wanted.get(frontend) != served.get(frontend)) {
            let (has, wants) = (served.get(frontend), wanted.get(frontend));
            anyhow::bail!("rule 1: at {frontend}, {} has {has:?} and should have {wants:?}", self.name);
        }
        let peers = view.nodes.iter().filter(|(name, _)| **name != self.name);
        let peers = BTreeMap::from_iter(peers.map(|(name, it)| (name, &it.node.subnets)));
        ensure!(
            peers == plan.peers.iter().map(|(name, it)| (name, &it.subnets)).collect(),
            "rule 1: {} has the peers {:?}",
            self.name,
            plan.peers
        );
        ensure!(
            !refused.is_empty() || self.kernel.is_as_if_new(plan),
            "rule 1: the table of {} shows its history",
            self.name
        );
        self.occasions.push("a kernel was compared");
        Ok(())
    }
}

fn served(kernel: &Kernel) -> Frontends {
    kernel.frontends().into_iter().map(|(frontend, slots)| (frontend, slots.into_iter().collect())).collect()
}

/// How many backends have come or gone, at each frontend anew.
fn changes(before: &Frontends, now: &Frontends) -> usize {
    let gone = |from: &Frontends, to: &Frontends| -> usize {
        from.iter()
            .map(|(frontend, had)| to.get(frontend).map_or(had.len(), |has| had.difference(has).count()))
            .sum()
    };
    gone(before, now) + gone(now, before)
}
