//! The extra work of an agent on a manager node: it reads the Swarm into a [`ledger`], and serves the ledger to all
//! agents.
//!
//! Managers do not talk to each other. Each reads the same Swarm and gets every agent's heartbeats, so all publish
//! the same records.

mod claims;
mod ledger;
mod reader;
mod serve;
mod store_watch;
mod table;

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::NodeName;
use tokio::{sync::Notify, time::sleep};

use self::ledger::Ledger;
use crate::{Engine, Trust};

/// How often a manager checks that it can reach its leader, and confirms that to the agents.
pub const LEADER_CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// How often an agent sends a heartbeat if nothing has changed.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// How long a silent agent counts as present, so that its restart moves no traffic.
pub const GRACE: Duration = Duration::from_secs(10);

const ROLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Manager {
    pub node: NodeName,
    pub engine: Engine,
    pub trust: Trust,
    /// Docker's exec root, which contains the socket of Swarm's store.
    pub exec_root: PathBuf,
}

#[derive(Clone)]
struct Shared {
    ledger: Arc<Mutex<Ledger>>,
    /// Signalled when a heartbeat arrives from a node whose claim has to be written.
    claim_needed: Arc<Notify>,
}

impl Shared {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("a panic ends the process")
    }
}

impl Manager {
    /// Serves whenever the node is a manager. `report` is called with the reason when serving fails, and with None
    /// when it works again.
    pub async fn run(&self, report: impl Fn(Option<String>)) -> Infallible {
        let await_role = async |wanted: bool| {
            while self.trust.role().is_some_and(|(_, is_manager)| is_manager) != wanted {
                sleep(ROLE_CHECK_INTERVAL).await;
            }
        };
        loop {
            await_role(true).await;
            tokio::select! {
                Err(error) = self.serve(&report) => {
                    report(Some(format!("{error:#}")));
                    sleep(ROLE_CHECK_INTERVAL).await;
                }
                () = await_role(false) => {
                    tracing::info!("this node is no longer a manager");
                    report(None);
                }
            }
        }
    }

    async fn serve(&self, report: &impl Fn(Option<String>)) -> Result<Infallible> {
        let shared = Shared {
            ledger: Arc::new(Mutex::new(Ledger::new(Instant::now()))),
            claim_needed: Arc::default(),
        };
        let read = async {
            loop {
                let Err(error) = reader::follow(self, &shared, || report(None)).await;
                shared.ledger().invalidate();
                report(Some(format!("{error:#}")));
                sleep(ROLE_CHECK_INTERVAL).await;
            }
        };
        let expire = async {
            loop {
                sleep(ROLE_CHECK_INTERVAL).await;
                shared.ledger().expire(Instant::now());
            }
        };
        tokio::select! {
            end = serve::serve(self.trust.clone(), shared.clone()) => end,
            never = read => never,
            never = expire => never,
        }
    }
}
