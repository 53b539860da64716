//! What an agent does besides while its node is a manager: it reads the Swarm into a [`ledger`], and serves that.
//!
//! Managers do not talk to each other. Each reads the same Swarm and hears from every agent, so all say the same.

mod claims;
mod ledger;
mod notices;
mod reader;
mod serve;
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

/// How often a manager makes sure that it hears its leader, and then tells the agents that it does.
pub const LEADER_CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// How often an agent calls even if it has nothing new.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// How long a silent agent counts as present, so that its restart moves no traffic.
pub const GRACE: Duration = Duration::from_secs(10);

const ROLE_PERIOD: Duration = Duration::from_secs(1);

pub struct Manager {
    pub node: NodeName,
    pub engine: Engine,
    pub trust: Trust,
    /// Docker's, which has the socket of Swarm's own store.
    pub exec_root: PathBuf,
}

#[derive(Clone)]
struct Shared {
    ledger: Arc<Mutex<Ledger>>,
    /// A node has called whose claim has to be written.
    newcomer: Arc<Notify>,
}

impl Shared {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("a panic ends the process")
    }
}

impl Manager {
    /// Serves whenever the node is a manager. `tell` hears why it cannot, and None when it can again.
    pub async fn run(&self, tell: impl Fn(Option<String>)) -> Infallible {
        let await_role = async |wanted: bool| {
            while self.trust.role().is_some_and(|(_, is_manager)| is_manager) != wanted {
                sleep(ROLE_PERIOD).await;
            }
        };
        loop {
            await_role(true).await;
            tokio::select! {
                Err(error) = self.serve(&tell) => {
                    tell(Some(format!("{error:#}")));
                    sleep(ROLE_PERIOD).await;
                }
                () = await_role(false) => {
                    tracing::info!("this node is no longer a manager");
                    tell(None);
                }
            }
        }
    }

    async fn serve(&self, tell: &impl Fn(Option<String>)) -> Result<Infallible> {
        let shared =
            Shared { ledger: Arc::new(Mutex::new(Ledger::new(Instant::now()))), newcomer: Arc::default() };
        let read = async {
            loop {
                let Err(error) = reader::follow(self, &shared, || tell(None)).await;
                shared.ledger().doubt();
                tell(Some(format!("{error:#}")));
                sleep(ROLE_PERIOD).await;
            }
        };
        let age = async {
            loop {
                sleep(ROLE_PERIOD).await;
                shared.ledger().age(Instant::now());
            }
        };
        tokio::select! {
            end = serve::serve(self.trust.clone(), shared.clone()) => end,
            never = read => never,
            never = age => never,
        }
    }
}
