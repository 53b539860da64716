//! Runs the agent on a Kubernetes node.
//!
//! A DaemonSet's new pod starts beside the old one. It lists the cluster and answers load balancers' health checks while it
//! waits for the instance lock, so neither they nor the kernel see a gap.

mod config;
mod local_pods;
mod pod_list;
mod quarantine;
mod source;

use std::{
    convert::Infallible,
    fs::File,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Client;
use selvedge_agent::{Agent, EventQueue, Options, RunningAgent, host_name, instance_lock};
use selvedge_firewall::kube_proxy;
use selvedge_model::{NodeName, Subject};
use selvedge_plan::Planner;
use selvedge_workloads::cni::{self, Precedence};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

pub use self::config::Config;
use self::source::{KubernetesSource, Progress};
use crate::{
    cache::Cache,
    client::{Access, connect},
    feed::Feed,
    report::clear_node_status,
    settings::{HEALTH_PORT, NodeState, Settings},
};

/// How often a waiting agent tries to take the instance lock.
const LOCK_INTERVAL: Duration = Duration::from_millis(20);
/// How often a waiting agent checks whether it could serve the node.
const PREFLIGHT_INTERVAL: Duration = Duration::from_millis(250);
/// How often the host's addresses are read, and kube-proxy's rules looked for.
const HOST_POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_CLEANUP_INTERVAL: Duration = Duration::from_secs(30);

pub async fn run(options: &Options, config: &Config, stop: impl Future<Output = ()>) -> Result<()> {
    config.ready_file.as_deref().map(selvedge_files::remove).transpose()?;
    let node = options.node_name.clone().map_or_else(host_name, Ok)?;
    let (client, api_server) = connect(&config.access).await?;
    tracing::info!("the API server is {api_server}");
    let settings = Settings {
        node: node.clone(),
        services_only: config.services_only,
        encrypts: options.encrypts,
        policy: config.policy,
        vxlan: config.vxlan,
        workloads: config.workloads.clone(),
        underlay: options.for_underlay(),
        node_ports: config.node_ports.clone(),
        health_port: config.health_port,
    };
    let serving = selvedge_dataplane::is_installed().context("the agent needs root")?;
    let feed = Feed::new(
        settings,
        &api_server,
        Cache::new(&options.state_dir, &api_server, &node),
        NodeState { serving, failing_since: None, routes_replies: false, encryption: None, readiness: None },
    );
    feed.read_interfaces()?;

    let pod = Pod {
        options,
        config,
        node,
        api_server,
        client: &client,
        feed: &feed,
        progress: watch::Sender::new(Progress::Nothing),
    };
    let mut running = None;
    let end = tokio::select! {
        () = feed.run(&client, || instance_lock::another_agent_runs(&options.run_dir), stop) => Ok(()),
        Err(error) = pod.serve(&mut running) => Err(error),
        never = pod.poll_host() => match never {},
    };
    if let Some((_locks, agent)) = running {
        agent.stop().await?;
    }
    end
}

/// Removes Selvedge's annotation and condition from the Node.
pub async fn uninstall(access: &Access, node: Option<NodeName>) -> Result<()> {
    let (client, _) = connect(access).await?;
    clear_node_status(&client, node.map_or_else(host_name, Ok)?.as_str()).await
}

/// The agent's pod, which may have to wait for its predecessor.
struct Pod<'a> {
    options: &'a Options,
    config: &'a Config,
    node: NodeName,
    api_server: String,
    client: &'a Client,
    feed: &'a Feed,
    progress: watch::Sender<Progress>,
}

impl Pod<'_> {
    async fn serve(&self, running: &mut Option<(Vec<File>, RunningAgent<()>)>) -> Result<Infallible> {
        let locks = self.wait_for_lock().await?;
        self.check_no_pod_is_cut_off()?;
        self.feed.cache.take_over();
        let queue = EventQueue::default();
        let events = queue.sender();
        let source = KubernetesSource::new(
            self.node.clone(),
            self.options,
            self.config,
            self.api_server.clone(),
            self.client.clone(),
            self.feed.clone(),
            self.progress.clone(),
        );
        let agent = Agent::open(self.options, self.node.clone(), source, (), queue)?;
        let Config { cni_conf_dir, cni_bin_dir, .. } = self.config;
        if self.config.services_only {
            cni::remove_configuration(cni_conf_dir, Precedence::First)?;
        } else {
            cni::install_binary(cni_bin_dir)
                .and_then(|()| cni::install_loopback(cni_bin_dir))
                .context("cannot install the CNI plugin; see --cni-bin-dir")?;
        }
        *running = Some((locks, agent.start()?));
        selvedge_agent::systemd::notify_ready();

        let mark_ready = async {
            _ = self.progress.subscribe().wait_for(|&progress| progress == Progress::Complete).await;
            self.mark_ready()
        };
        let forward_changes = async { Ok(self.feed.notify_changes(|| _ = events.send(())).await) };
        tokio::try_join!(mark_ready, forward_changes).map(|((), never)| never)
    }

    /// While it waits, the pod becomes ready only if it could serve the node. That stops a rollout with a wrong flag
    /// before any old pod is gone.
    async fn wait_for_lock(&self) -> Result<Vec<File>> {
        let (mut logged, mut is_ready, mut next_preflight) = (String::new(), false, Instant::now());
        loop {
            match instance_lock::acquire(&self.options.state_dir, &self.options.run_dir) {
                Err(error) if error.is::<instance_lock::AlreadyRunning>() => {}
                result => return result,
            }
            if !is_ready && next_preflight <= Instant::now() {
                next_preflight = Instant::now() + PREFLIGHT_INTERVAL;
                let message = match self.check_could_serve() {
                    Err(reason) => format!("this one cannot replace it: {reason:#}"),
                    Ok(()) => {
                        self.mark_ready()?;
                        is_ready = true;
                        "this one takes over when that ends".into()
                    }
                };
                if message != logged {
                    tracing::info!("another agent has this node; {message}");
                    logged = message;
                }
            }
            sleep(LOCK_INTERVAL).await;
        }
    }

    fn check_could_serve(&self) -> Result<()> {
        self.feed.stale().map_or(Ok(()), |reason| Err(anyhow!(reason)))?;
        self.check_no_pod_is_cut_off()?;
        if self.options.encrypts {
            selvedge_dataplane::tunnel::wireguard::check_available()?;
        }
        let mut planner = Planner::new(self.node.clone());
        planner.cluster_mut().replace(self.feed.preview());
        planner.replan();
        let own = Subject::Node(self.node.clone());
        let problem = planner.problems().into_iter().find(|problem| problem.subject == own);
        problem.map_or(Ok(()), |problem| Err(anyhow!("{problem}")))
    }

    fn check_no_pod_is_cut_off(&self) -> Result<()> {
        let attached = selvedge_workloads::count_links()?;
        ensure!(
            attached == 0 || !self.config.services_only,
            "--services-only would cut off the pods that Selvedge has attached, {attached} in all; drain the node first"
        );
        Ok(())
    }

    fn mark_ready(&self) -> Result<()> {
        self.config.ready_file.iter().try_for_each(|path| selvedge_files::replace(path, b"", 0o644))
    }

    async fn poll_host(&self) -> Infallible {
        let (mut progress, mut next_cleanup) = (self.progress.subscribe(), Instant::now());
        loop {
            _ = timeout(HOST_POLL_INTERVAL, progress.changed()).await;
            // If a link vanishes while they are read, the next round reads them again.
            _ = self.feed.read_interfaces();
            let holds_health_port = self.config.health_port == HEALTH_PORT && !self.feed.lacks_health_port();
            if *progress.borrow() > Progress::Nothing && next_cleanup <= Instant::now() {
                let started = Instant::now();
                let failure = kube_proxy::remove_leftovers(holds_health_port).err().map(|error| {
                    format!("cannot remove the rules that kube-proxy may have left; run `kube-proxy --cleanup`: {error:#}")
                });
                self.feed.warn("leftovers", failure);
                // A legacy table can only be read whole, and kube-proxy's may be very large.
                next_cleanup = started + MAX_CLEANUP_INTERVAL.min(200 * started.elapsed());
            }
        }
    }
}
