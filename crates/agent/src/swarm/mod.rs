//! A node of a Docker Swarm.

mod balancer;
mod source;

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::mpsc::{self, Sender},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use selvedge_dataplane::DEVICE;
use selvedge_model::Subnet;
use selvedge_swarm::{
    Engine, Membership, Trust, containers, firewall::Firewall, manager::Manager, session::Session,
};
use tokio::{sync::watch, time::sleep};

pub use self::balancer::uninstall as uninstall_balancers;
use self::source::{Managers, News};
use crate::{Options, driver::Driver, event::Event, sole, underlay};

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Swarm {
    pub socket: PathBuf,
    pub exec_root: PathBuf,
    /// In place of Swarm's own certificates.
    pub credentials: Option<PathBuf>,
    /// How long the kernel goes on translating after the last word from a manager.
    pub lease: Duration,
}

/// Where tasks and nodes have their addresses.
type Ranges = (Option<Subnet>, Option<Subnet>);

pub async fn run(options: &Options, swarm: &Swarm, stop: impl Future<Output = ()>) -> Result<()> {
    let (_sole, mut stop) = (sole::claim(&options.directories)?, std::pin::pin!(stop));
    let engine = Engine::new(swarm.socket.clone());
    let Membership { node, address, managers, root } = tokio::select! {
        () = &mut stop => return Ok(()),
        membership = await_membership(&engine) => membership,
    };
    let trust = Trust::new(&root, swarm.credentials.clone());
    trust.client()?;
    let manager = Manager {
        node: node.clone(),
        engine: engine.clone(),
        trust: trust.clone(),
        exec_root: swarm.exec_root.clone(),
    };
    let managers = watch::Sender::new(BTreeSet::from_iter(managers));
    let session = Session {
        engine: engine.clone(),
        trust: trust.clone(),
        address,
        managers,
        attendance: watch::Sender::new(None),
    };

    let (events, inbox) = mpsc::channel();
    let underlay = underlay::survey(address, options.address.or(Some(address)), false)?;
    let ranges = watch::Sender::new(Ranges::default());
    tend_firewall(ranges.subscribe(), events.clone())?;
    let source = Managers::new(node.clone(), options, swarm, underlay, &session, ranges)?;
    let running = Driver::open(options, node.clone(), source, News::Start, events.clone())?
        .start(events.clone(), inbox)?;

    let tell = |news| _ = events.send(Event::News(news));
    let explain = |error: anyhow::Error| format!("{error:#}");
    let rejoined = async {
        while trust.role().is_none_or(|(now, _)| now == node) {
            sleep(PERIOD).await;
        }
    };
    let end = tokio::select! {
        () = stop => Ok(()),
        () = rejoined => Err(anyhow!("this machine has become another node; start the agent again")),
        never = session.run(|heard| tell(News::Manager(heard.map_err(explain)))) => match never {},
        never = containers::follow(&engine, |found| tell(News::Containers(found.map_err(explain)))) => match never {},
        never = manager.run(|fault| tell(News::Managing(fault))) => match never {},
    };
    running.stop().await.and(end)
}

async fn await_membership(engine: &Engine) -> Membership {
    let mut said = String::new();
    loop {
        match Membership::ask(engine).await.map_err(|why| format!("{why:#}")) {
            Ok(membership) => return membership,
            Err(why) if why != said => {
                tracing::warn!("waiting: {why}");
                said = why;
            }
            Err(_) => {}
        }
        sleep(PERIOD).await;
    }
}

/// On a thread of its own, because it may have to wait for the xtables lock.
fn tend_firewall(ranges: watch::Receiver<Ranges>, events: Sender<Event<News>>) -> Result<()> {
    let (mut firewall, mut told) = (Firewall::open(DEVICE)?, None);
    thread::Builder::new().name("firewall".into()).spawn(move || {
        loop {
            let (bridge, overlay) = *ranges.borrow();
            let found =
                firewall.tend().map(|()| firewall.hazards(bridge, overlay)).map_err(|why| format!("{why:#}"));
            if told.replace(found.clone()).as_ref() != Some(&found)
                && events.send(Event::News(News::Firewall(found))).is_err()
            {
                return;
            }
            thread::sleep(PERIOD / 2);
        }
    })?;
    Ok(())
}
