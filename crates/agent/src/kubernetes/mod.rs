//! A node of a Kubernetes cluster.
//!
//! A DaemonSet's new pod starts beside the old one. It lists the cluster and answers load balancers while it
//! waits for the node, so neither they nor the kernel see a gap.

pub mod leftovers;
mod quarantine;
mod source;

use std::{
    convert::Infallible,
    fs::File,
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use selvedge_kubernetes::{Access, Feed, NodePortAddresses, NodeState, Settings};
use selvedge_model::{NodeName, Subject, Subnet, Vxlan};
use selvedge_netlink::route::Routing;
use selvedge_plan::Planner;
use selvedge_workloads::cni::{self, Precedence};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use self::source::{ApiServer, Progress};
use crate::{
    KubernetesStatus, Options,
    driver::{Driver, Running},
    event::Event,
    host_name, sole, underlay,
};

/// How often a waiting agent asks for the node.
const CLAIM_PERIOD: Duration = Duration::from_millis(20);
/// How often it asks itself whether it could serve the node.
const LOOK_PERIOD: Duration = Duration::from_millis(250);
/// How often the machine's addresses are read, and kube-proxy's rules looked for.
const SURVEY_PERIOD: Duration = Duration::from_secs(2);
const LONGEST_SEARCH_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Kubernetes {
    pub access: Access,
    pub services_only: bool,
    pub vxlan: Vxlan,
    /// No two overlap.
    pub workloads: Vec<Subnet>,
    pub node_ports: NodePortAddresses,
    pub health_port: u16,
    /// Created once the agent serves the node, or could if the one before it ended.
    pub ready_file: Option<PathBuf>,
}

pub async fn run(options: &Options, kubernetes: &Kubernetes, stop: impl Future<Output = ()>) -> Result<()> {
    kubernetes.ready_file.as_deref().map(selvedge_files::remove).transpose()?;
    let node = options.node_name.clone().map_or_else(host_name, Ok)?;
    let (client, api_server) = selvedge_kubernetes::connect(&kubernetes.access).await?;
    tracing::info!("the API server is {api_server}");
    let settings = Settings {
        node: node.clone(),
        services_only: kubernetes.services_only,
        vxlan: kubernetes.vxlan,
        workloads: kubernetes.workloads.clone(),
        address: options.address,
        direct_routing: options.direct_routing,
        node_ports: kubernetes.node_ports.clone(),
        health_port: kubernetes.health_port,
    };
    let serving = selvedge_dataplane::is_installed().context("the agent needs root")?;
    let feed = Feed::new(settings, NodeState { serving, failing_since: None, readiness: None });
    let mut routing = Routing::open()?;
    feed.set_interfaces(underlay::interfaces(&mut routing)?);

    let agent = Agent {
        options,
        kubernetes,
        node,
        api_server,
        feed: &feed,
        progress: watch::Sender::new(Progress::Nothing),
    };
    let mut held = None;
    let end = tokio::select! {
        () = feed.run(&client, || sole::another_agent_runs(&options.directories.run), stop) => Ok(()),
        Err(error) = agent.serve(&mut held) => Err(error),
        never = agent.survey(routing) => match never {},
    };
    if let Some((_locks, running)) = held {
        running.stop().await?;
    }
    end
}

/// Takes what agents wrote off the Node.
pub async fn withdraw(access: &Access, node: Option<NodeName>) -> Result<()> {
    let (client, _) = selvedge_kubernetes::connect(access).await?;
    selvedge_kubernetes::clear_node_status(&client, node.map_or_else(host_name, Ok)?.as_str()).await
}

struct Agent<'a> {
    options: &'a Options,
    kubernetes: &'a Kubernetes,
    node: NodeName,
    api_server: String,
    feed: &'a Feed,
    progress: watch::Sender<Progress>,
}

impl Agent<'_> {
    async fn serve(&self, held: &mut Option<(Vec<File>, Running<()>)>) -> Result<Infallible> {
        let (locks, directories) = (self.claim().await?, &self.options.directories);
        self.check_no_pod_is_cut_off()?;
        let (events, inbox) = mpsc::channel();
        let status = KubernetesStatus {
            api_server: self.api_server.clone(),
            services_only: self.kubernetes.services_only,
            nodes: 0,
            services: 0,
        };
        let source = ApiServer::new(self.node.clone(), self.feed.clone(), status, self.progress.clone());
        let driver = Driver::open(self.options, self.node.clone(), source, (), events.clone())?;
        if self.kubernetes.services_only {
            cni::remove_configuration(&directories.cni_conf, Precedence::First)?;
        } else {
            (cni::install_binary(&directories.cni_bin)
                .and_then(|()| cni::install_loopback(&directories.cni_bin)))
            .context("cannot install the CNI plugin; see --cni-bin-dir")?;
        }
        *held = Some((locks, driver.start(events.clone(), inbox)?));

        let say_ready = async {
            _ = self.progress.subscribe().wait_for(|&progress| progress == Progress::Whole).await;
            self.say_ready()
        };
        let wake = async { Ok(self.feed.notify_changes(|| _ = events.send(Event::News(()))).await) };
        tokio::try_join!(say_ready, wake).map(|((), never)| never)
    }

    /// While it waits, it says that it is ready only if it could do the node justice: that is what stops a rollout
    /// with a wrong flag before any old pod has gone.
    async fn claim(&self) -> Result<Vec<File>> {
        let (mut said, mut is_ready, mut next_look) = (String::new(), false, Instant::now());
        loop {
            match sole::claim(&self.options.directories) {
                Err(error) if error.is::<sole::Taken>() => {}
                claimed => return claimed,
            }
            if !is_ready && next_look <= Instant::now() {
                next_look = Instant::now() + LOOK_PERIOD;
                let word = match self.check_could_serve() {
                    Err(why) => format!("this one cannot replace it: {why:#}"),
                    Ok(()) => {
                        self.say_ready()?;
                        is_ready = true;
                        "this one takes over when that ends".into()
                    }
                };
                if word != said {
                    tracing::info!("another agent has this node; {word}");
                    said = word;
                }
            }
            sleep(CLAIM_PERIOD).await;
        }
    }

    fn check_could_serve(&self) -> Result<()> {
        self.feed.stale().map_or(Ok(()), |why| Err(anyhow!(why)))?;
        self.check_no_pod_is_cut_off()?;
        let mut planner = Planner::new(self.node.clone());
        self.feed.preview().into_iter().for_each(|change| planner.cluster_mut().apply(change));
        planner.replan();
        let own = Subject::Node(self.node.clone());
        let fault = planner.problems().into_iter().find(|problem| problem.subject == own);
        fault.map_or(Ok(()), |fault| Err(anyhow!("{fault}")))
    }

    fn check_no_pod_is_cut_off(&self) -> Result<()> {
        let attached = selvedge_workloads::count_links()?;
        ensure!(
            attached == 0 || !self.kubernetes.services_only,
            "--services-only would cut off the pods that Selvedge has attached, {attached} in all; drain the node first"
        );
        Ok(())
    }

    fn say_ready(&self) -> Result<()> {
        self.kubernetes.ready_file.iter().try_for_each(|path| selvedge_files::replace(path, b"", 0o644))
    }

    async fn survey(&self, mut routing: Routing) -> Infallible {
        let (mut progress, mut next_search) = (self.progress.subscribe(), Instant::now());
        loop {
            _ = timeout(SURVEY_PERIOD, progress.changed()).await;
            match underlay::interfaces(&mut routing) {
                Ok(interfaces) => self.feed.set_interfaces(interfaces),
                Err(error) => tracing::debug!("cannot read this machine's addresses: {error:#}"),
            }
            let has_its_port = self.kubernetes.health_port == selvedge_kubernetes::HEALTH_PORT
                && !self.feed.lacks_health_port();
            if *progress.borrow() > Progress::Nothing && next_search <= Instant::now() {
                let started = Instant::now();
                let failure = leftovers::clear(has_its_port).err().map(|error| {
                    format!("cannot remove the rules that kube-proxy may have left; run `kube-proxy --cleanup`: {error:#}")
                });
                self.feed.warn("leftovers", failure);
                // A legacy table can only be read whole, and kube-proxy's may be very large.
                next_search = started + LONGEST_SEARCH_PERIOD.min(200 * started.elapsed());
            }
        }
    }
}
