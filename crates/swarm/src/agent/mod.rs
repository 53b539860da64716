//! Runs the agent on a node of a Docker Swarm.

mod balancers;
mod config;
mod overlay_probes;
mod saved_restrictions;
mod source;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use selvedge_agent::{
    Agent, EventQueue, EventSender, Options, instance_lock, systemd, underlay::Preferences,
};
use selvedge_docker::{Engine, firewall::Firewall};
use selvedge_netlink::nftables::Ip;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

pub use self::{config::Config, saved_restrictions::path as restrictions_file};
use self::{
    overlay_probes::OverlayProbes,
    source::{Event, LEASE_SPREAD, SwarmSource},
};
use crate::{containers, firewall, manager::Manager, membership::Membership, session::Session, trust::Trust};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long systemd is kept waiting for dockerd's first response.
const MAX_START_DELAY: Duration = Duration::from_secs(2);

/// Runs until `stop` resolves, or the machine leaves the Swarm and joins as another node.
pub async fn run(options: &Options, config: &Config, stop: impl Future<Output = ()>) -> Result<()> {
    // Conntrack sees Swarm's own overlay, so a firewall that lets that through then does the same for ours.
    let options = &Options { track_overlay: true, ..options.clone() };
    let _locks = instance_lock::acquire(&options.state_dir, &options.run_dir)?;
    let mut stop = std::pin::pin!(stop);
    if let Err(error) = saved_restrictions::enforce(options.for_dataplane(), options.encrypts) {
        tracing::error!("restricted ports are open until a manager answers: {error:#}");
    }
    let engine = Engine::new(config.socket.clone());
    let Membership { node, address, data_path_address, managers, root } = tokio::select! {
        () = &mut stop => return Ok(()),
        membership = await_membership(&engine) => membership,
    };
    let trust = Trust::new(&root);
    trust.role().with_context(|| {
        format!("cannot read Swarm's certificate under {}; this takes root", root.display())
    })?;
    let manager = Manager {
        node: node.clone(),
        engine: engine.clone(),
        trust: trust.clone(),
        exec_root: config.exec_root.clone(),
    };
    let session = Session {
        engine: engine.clone(),
        trust: trust.clone(),
        address,
        managers: watch::Sender::new(BTreeSet::from_iter(managers)),
        heartbeat: watch::Sender::new(None),
    };

    let queue = EventQueue::default();
    let events = queue.sender();
    let underlay =
        Preferences { address: options.address.or(Some(data_path_address)), ..options.for_underlay() }
            .detect(data_path_address)?;
    keep_docker_firewall_open(events.clone())?;
    let sender = events.clone();
    let probes = OverlayProbes::start(move |gateway, is_reachable| {
        _ = sender.send(Event::Probed(gateway, is_reachable))
    })?;
    let source = SwarmSource::new(node.clone(), options, config, underlay, &session, probes)?;
    let agent = Agent::open(options, node.clone(), source, Event::Start, queue)?.start()?;
    systemd::notify_ready();

    let send = |event| _ = events.send(event);
    let describe = |error: anyhow::Error| format!("{error:#}");
    let rejoined = async {
        while trust.role().is_none_or(|(current, _)| current == node) {
            sleep(POLL_INTERVAL).await;
        }
    };
    let end = tokio::select! {
        () = stop => Ok(()),
        () = rejoined => Err(anyhow!("this machine has become another node; start the agent again")),
        never = session.run(|update| send(Event::Manager(update.map_err(describe)))) => match never {},
        never = containers::follow(&engine, &config.exec_root, |found| send(Event::Containers(found.map_err(describe)))) => match never {},
        never = keep_unlocked(&trust, &engine) => match never {},
        never = manager.run(|error| send(Event::ServingPeers(error))) => match never {},
    };
    agent.stop().await.and(end)
}

/// Closes what the last agent kept closed, in place of one that cannot start. It has no settings, since they may be the cause.
pub fn enforce_restrictions(state_dir: PathBuf) -> Result<()> {
    if !restrictions_file(&state_dir).try_exists().context("this takes root")? {
        return Ok(());
    }
    let _locks = instance_lock::acquire(&state_dir, &state_dir)?;
    let options = selvedge_dataplane::Options {
        workload_links: selvedge_workloads::LINK_PREFIX,
        track_overlay: true,
        fast_path: false,
        records_flows: false,
        no_masquerade: Vec::new(),
        state_dir,
        run_dir: selvedge_files::RUN_DIR.into(),
    };
    saved_restrictions::enforce(options, true)
}

/// At boot, dockerd starts only once the agent has, so that restricted ports are closed before it publishes them.
async fn await_membership(engine: &Engine) -> Membership {
    let mut membership = std::pin::pin!(retry(async || Membership::ask(engine).await));
    if let Ok(membership) = timeout(MAX_START_DELAY, &mut membership).await {
        return membership;
    }
    systemd::notify_ready();
    membership.await
}

/// If the kernel has a lease, has `wait` let it expire, and then cleans the balancers' namespaces. Returns a line for each
/// thing that it did.
pub fn uninstall(exec_root: &Path, wait: impl Fn(Duration)) -> Result<Vec<String>> {
    let Some(left) = selvedge_dataplane::lease_left().context("this takes root")? else {
        return Ok(Vec::new());
    };
    // Other nodes keep relaying here until they learn that the agent is gone, or their own leases expire.
    wait(left + LEASE_SPREAD);
    balancers::remove_tables(exec_root)
}

async fn keep_unlocked(trust: &Trust, engine: &Engine) -> Infallible {
    loop {
        retry(async || trust.unlock(engine).await).await;
        sleep(POLL_INTERVAL).await;
    }
}

/// Tries until it succeeds, and logs each error that differs from the previous one.
async fn retry<T>(attempt: impl AsyncFn() -> Result<T>) -> T {
    let mut logged = String::new();
    loop {
        match attempt().await.map_err(|error| format!("{error:#}")) {
            Ok(result) => return result,
            Err(error) if error != logged => {
                tracing::warn!("waiting: {error}");
                logged = error;
            }
            Err(_) => {}
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Runs on a thread, because it may have to wait for the xtables lock.
fn keep_docker_firewall_open(events: EventSender<Event>) -> Result<()> {
    let mut firewall = Firewall::open(Ip::V4)?;
    thread::Builder::new().name("firewall".into()).spawn(move || {
        loop {
            let changed = firewall.reconcile(|_| firewall::wanted()).map_err(|error| format!("{error:#}"));
            if changed.transpose().is_some_and(|rules| !events.send(Event::Firewall(rules))) {
                return;
            }
            thread::sleep(POLL_INTERVAL / 2);
        }
    })?;
    Ok(())
}
