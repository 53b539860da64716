//! A node of a cluster that has a server of ours.

mod bell;
mod cache;
mod checks;
mod containers;
mod identity;
mod mirror;
mod names;
mod quarantine;
mod runtimes;
mod session;
#[cfg(test)]
mod simulation;
mod source;
mod tally;

use std::sync::mpsc;

use anyhow::{Context, Result, anyhow};
use selvedge_model::Subnet;
use selvedge_protocol::{
    ServerAddress, Token, Update,
    call::{Progress, Report},
};
use selvedge_workloads::cni;
use tokio::sync::{OwnedSemaphorePermit, watch};

use self::{
    bell::Bell, identity::Identity, quarantine::Quarantine, runtimes::Findings, session::Session,
    source::Server,
};
pub use self::{cache::Cache, runtimes::Runtimes};
use crate::{Options, driver::Driver, sole, uninstall};

#[derive(Clone)]
pub struct Membership {
    /// Empty for those of the last start.
    pub servers: Vec<ServerAddress>,
    pub token: Option<Token>,
    pub runtimes: Runtimes,
}

pub async fn run(options: &Options, membership: &Membership, stop: impl Future<Output = ()>) -> Result<()> {
    let directories = &options.directories;
    let _sole = sole::claim(directories)?;
    let (events, inbox) = mpsc::channel();

    // Every file is read before any is written, so that a newer release's files stay as they are.
    let mut identity = Identity::load(options, membership)?;
    let (cache, snapshot) = Cache::open(&directories.state, &directories.run)?;
    let position = snapshot.as_ref().and_then(|snapshot| snapshot.position);
    let (findings, bell) = (Findings::default(), Bell::new(events.clone()));
    let (node, outbox) = (identity.name.clone(), Outbox::new(&bell));
    let source = Server::new(node.clone(), cache, &membership.runtimes, &findings, &bell, outbox.clone())?;
    let place = source.place();
    let driver = Driver::open(options, node, source, News::Remembered(snapshot), events.clone())?;

    identity.save()?;
    cni::install_binary(&directories.cni_bin).context("cannot install the CNI plugin; see --cni-bin-dir")?;

    let running = driver.start(events.clone(), inbox)?;
    membership.runtimes.attend(directories, place, &findings, &bell, &events)?;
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
#[derive(Clone)]
struct Outbox {
    report: watch::Sender<Report>,
    progress: watch::Sender<Progress>,
    subnets: watch::Sender<Vec<Subnet>>,
    /// Marked when the host's links or addresses change.
    interfaces: watch::Sender<()>,
    quarantine: Quarantine,
}

impl Outbox {
    fn new(bell: &Bell) -> Self {
        let (report, progress, subnets, interfaces): (watch::Sender<_>, _, _, _) = Default::default();
        Self {
            quarantine: Quarantine::new(report.clone(), bell.clone()),
            report,
            progress,
            subnets,
            interfaces,
        }
    }
}

enum News {
    /// What the cache held at the start.
    Remembered(Option<Update>),
    /// Complete and in order. The permit bounds how many can be queued.
    Update(Update, OwnedSemaphorePermit),
    /// The server cannot be heard, for this reason.
    Offline(String),
}
