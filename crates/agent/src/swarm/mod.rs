//! A node of a Docker Swarm.

mod balancer;
pub mod saved_restrictions;
mod source;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    path::PathBuf,
    sync::mpsc::{self, Sender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use selvedge_dataplane::tunnel;
use selvedge_docker::firewall::Firewall;
use selvedge_netlink::nftables::Ip;
use selvedge_swarm::{
    Engine, Membership, Trust, containers, firewall, manager::Manager, reach, session::Session,
};
use tokio::{sync::watch, time::sleep};

use self::source::{Managers, News};
pub use self::{balancer::uninstall as uninstall_balancers, source::LEASE_SPREAD};
use crate::{Options, driver::Driver, event::Event, sole, underlay};

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Swarm {
    pub socket: PathBuf,
    pub exec_root: PathBuf,
    /// Whether to take ports over whatever the firewall's rules are.
    pub trusts_firewall: bool,
    /// How long the kernel goes on translating after the last word from a manager.
    pub lease: Duration,
}

pub async fn run(options: &Options, swarm: &Swarm, stop: impl Future<Output = ()>) -> Result<()> {
    let (_sole, mut stop) = (sole::claim(&options.directories)?, std::pin::pin!(stop));
    if let Err(error) = saved_restrictions::enforce(options) {
        tracing::error!("restricted ports are open until a manager answers: {error:#}");
    }
    let engine = Engine::new(swarm.socket.clone());
    let Membership { node, address, data_path_address, managers, root } = tokio::select! {
        () = &mut stop => return Ok(()),
        membership = persist(async || Membership::ask(&engine).await) => membership,
    };
    let trust = Trust::new(&root);
    trust.role().with_context(|| {
        format!("cannot read Swarm's certificate under {}; this takes root", root.display())
    })?;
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
        heartbeat: watch::Sender::new(None),
    };

    let (events, inbox) = mpsc::channel();
    let underlay = underlay::survey(data_path_address, options.address.or(Some(data_path_address)), false)?;
    tend_firewall(events.clone())?;
    let (unreached, to_call) = watch::channel(BTreeSet::new());
    let source = Managers::new(node.clone(), options, swarm, underlay, &session, unreached)?;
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
        never = containers::follow(&engine, &swarm.exec_root, |found| tell(News::Containers(found.map_err(explain)))) => match never {},
        never = reach::follow(tunnel::link_name(), to_call, |gateway, verdict| tell(News::Reached(gateway, verdict))) => match never {},
        never = keep_unlocked(&trust, &engine) => match never {},
        never = manager.run(|fault| tell(News::Managing(fault))) => match never {},
    };
    running.stop().await.and(end)
}

async fn keep_unlocked(trust: &Trust, engine: &Engine) -> Infallible {
    loop {
        persist(async || trust.unlock(engine).await).await;
        sleep(PERIOD).await;
    }
}

/// Tries until it works, and logs each new reason why it does not.
async fn persist<T>(attempt: impl AsyncFn() -> Result<T>) -> T {
    let mut said = String::new();
    loop {
        match attempt().await.map_err(|why| format!("{why:#}")) {
            Ok(result) => return result,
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
fn tend_firewall(events: Sender<Event<News>>) -> Result<()> {
    let mut firewall = Firewall::open(Ip::V4)?;
    thread::Builder::new().name("firewall".into()).spawn(move || {
        loop {
            let found = firewall
                .reconcile(|_| firewall::wanted(tunnel::link_name()))
                .map_err(|why| format!("{why:#}"))
                .transpose();
            if found.is_some_and(|found| events.send(Event::News(News::Firewall(found))).is_err()) {
                return;
            }
            thread::sleep(PERIOD / 2);
        }
    })?;
    Ok(())
}
