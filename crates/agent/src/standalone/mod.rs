//! A node of a cluster that has a server of ours.

mod cache;
mod identity;
mod mirror;
mod session;

use std::sync::mpsc;

use anyhow::{Context, Result, anyhow};
use selvedge_model::{Cluster, NodeName, Problem, Subnet};
use selvedge_protocol::{
    Position, ServerAddress, Token, Update,
    call::{Progress, Report},
};
use selvedge_workloads::{
    Workloads,
    cni::{self, Precedence},
    socket,
};
use tokio::sync::{OwnedSemaphorePermit, watch};

pub use self::cache::Cache;
use self::{identity::Identity, mirror::Mirror, session::Session};
use crate::{
    Directories, Options, Status,
    driver::Driver,
    own_workloads::OwnWorkloads,
    sole,
    source::{Outcome, Source, post},
    status::abridged,
    uninstall,
};

#[derive(Clone)]
pub struct Membership {
    /// Empty for those of the last start.
    pub servers: Vec<ServerAddress>,
    pub token: Option<Token>,
}

pub async fn run(options: &Options, membership: &Membership, stop: impl Future<Output = ()>) -> Result<()> {
    let directories = &options.directories;
    let _sole = sole::claim(directories)?;
    let (events, inbox) = mpsc::channel();

    // Every file is read before any is written, so that a newer release's files stay as they are.
    let identity = Identity::load(options, membership)?;
    let (cache, snapshot) = Cache::open(&directories.state)?;
    let (node, outbox) = (identity.name.clone(), Outbox::default());
    let position = snapshot.as_ref().and_then(|snapshot| snapshot.position);
    let source =
        Server { cache, mirror: Mirror::new(node.clone()), outbox: outbox.clone(), node: node.clone() };
    let driver = Driver::open(options, node, source, News::Remembered(snapshot), events.clone())?;

    identity.save()?;
    cni::install_binary(&directories.cni_bin).context("cannot install the CNI plugin; see --cni-bin-dir")?;

    let running = driver.start(events.clone(), inbox)?;
    let session = Session::new(options, membership.token.clone(), identity, position, events, outbox);
    let end = tokio::select! {
        () = stop => None,
        end = session.run() => Some(end),
    };
    running.stop().await?;
    match end {
        None => Ok(()),
        Some(session::End::Refused(error)) => Err(error),
        Some(session::End::Removed) => {
            uninstall::leave(directories)?;
            Err(anyhow!(
                "this node was removed from the cluster, and no longer serves it; \
                 to join again, run `selvedge uninstall` and then the join command"
            ))
        }
    }
}

/// What the server should know. Each is a state, so the session only ever sends the newest.
#[derive(Clone, Default)]
struct Outbox {
    report: watch::Sender<Report>,
    progress: watch::Sender<Progress>,
    subnets: watch::Sender<Vec<Subnet>>,
}

enum News {
    /// What the cache held at the start.
    Remembered(Option<Update>),
    /// Complete and in order. The permit bounds how many can be queued.
    Update(Update, OwnedSemaphorePermit),
    /// The server cannot be heard, for this reason.
    Offline(String),
}

struct Server {
    node: NodeName,
    cache: Cache,
    mirror: Mirror,
    outbox: Outbox,
}

impl Source for Server {
    type News = News;
    fn hear(&mut self, news: News, cluster: &mut Cluster, own: &mut OwnWorkloads) -> Option<String> {
        let (update, stale) = match news {
            News::Update(update, _permit) => {
                self.cache.record(&update);
                (Some(update), None)
            }
            News::Offline(why) => (None, Some(why)),
            News::Remembered(snapshot) => (snapshot, Some("it has not heard from a server yet".into())),
        };
        update.into_iter().for_each(|update| self.mirror.update(cluster, own, update));
        cluster
            .node(&self.node)
            .into_iter()
            .for_each(|node| post(&self.outbox.subnets, node.subnets.clone()));
        stale
    }

    fn is_complete(&self) -> bool {
        self.mirror.position.is_some()
    }

    fn position(&self) -> Option<Position> {
        self.mirror.position
    }

    fn problems(&self) -> Vec<Problem> {
        self.mirror.problems().collect()
    }

    fn wants_workloads(&self, outcome: &Outcome<'_>) -> bool {
        outcome.obstacle.is_none()
    }

    fn announce(&mut self, directories: &Directories) -> Result<()> {
        cni::install_configuration(&directories.cni_conf, &socket::path(&directories.run), Precedence::Usual)
    }

    fn report_workloads(&self, workloads: &Workloads) {
        let workloads = workloads.iter().map(|(id, workload)| (id.clone(), workload.clone())).collect();
        post(&self.outbox.report, Report { workloads });
    }

    fn report(&mut self, outcome: &Outcome<'_>) {
        let problems = abridged(outcome.problems, &self.node);
        post(&self.outbox.progress, Progress { applied: outcome.kernel.applied, problems });
    }

    fn describe(&self, status: &mut Status) {
        status.revision = self.mirror.position.map(|position| position.revision);
    }
}
