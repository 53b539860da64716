//! A node of a Kubernetes cluster.
//!
//! A DaemonSet's new pod starts beside the old one. It lists the cluster and answers load balancers while it
//! waits for the node, so neither they nor the kernel see a gap.

mod leftovers;
mod source;

use std::{convert::Infallible, fs::File, path::PathBuf, sync::mpsc, time::Duration};

use anyhow::{Context, Result};
use selvedge_kubernetes::{Access, Feed, NodePortAddresses, Settings, Standing};
use selvedge_model::{NodeName, Subnet, Vxlan};
use selvedge_netlink::route::Routing;
use selvedge_workloads::cni::{self, Precedence};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use self::source::ApiServer;
use crate::{
    KubernetesStatus, Options,
    driver::{Driver, Running},
    event::Event,
    host_name, sole, underlay,
};

/// How often a waiting agent asks for the node.
const CLAIM_PERIOD: Duration = Duration::from_millis(20);
/// How often the machine's addresses are read, and kube-proxy's rules looked for.
const SURVEY_PERIOD: Duration = Duration::from_secs(2);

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
    let feed = Feed::new(settings, Standing { serving, failing: None, readiness: None });
    let mut routing = Routing::open()?;
    feed.set_interfaces(underlay::interfaces(&mut routing)?);

    let agent =
        Agent { options, kubernetes, node, api_server, feed: &feed, written: watch::Sender::new(false) };
    let mut held = None;
    let end = tokio::select! {
        () = feed.run(&client, stop) => Ok(()),
        Err(error) = agent.serve(&mut held) => Err(error),
        never = agent.survey(routing) => match never {},
    };
    if let Some((_locks, running)) = held {
        running.stop().await?;
    }
    end
}

struct Agent<'a> {
    options: &'a Options,
    kubernetes: &'a Kubernetes,
    node: NodeName,
    api_server: String,
    feed: &'a Feed,
    /// Whether this agent has brought the kernel up to date yet.
    written: watch::Sender<bool>,
}

impl Agent<'_> {
    async fn serve(&self, held: &mut Option<(Vec<File>, Running<()>)>) -> Result<Infallible> {
        let (locks, directories) = (self.claim().await?, &self.options.directories);
        let (events, inbox) = mpsc::channel();
        let status = KubernetesStatus {
            api_server: self.api_server.clone(),
            services_only: self.kubernetes.services_only,
            nodes: 0,
            services: 0,
        };
        let source = ApiServer::new(self.node.clone(), self.feed.clone(), status, self.written.clone());
        let driver = Driver::open(self.options, self.node.clone(), source, (), events.clone())?;
        if self.kubernetes.services_only {
            cni::withdraw_configuration(&directories.cni_conf, Precedence::First)?;
        } else {
            (cni::install_binary(&directories.cni_bin)
                .and_then(|()| cni::lend_loopback(&directories.cni_bin)))
            .context("cannot install the CNI plugin; see --cni-bin-dir")?;
        }
        *held = Some((locks, driver.start(events.clone(), inbox)?));

        let say_ready = async {
            _ = self.written.subscribe().wait_for(|&written| written).await;
            self.say_ready()
        };
        let wake = async { Ok(self.feed.tell(|| _ = events.send(Event::News(()))).await) };
        tokio::try_join!(say_ready, wake).map(|((), never)| never)
    }

    async fn claim(&self) -> Result<Vec<File>> {
        let (mut said, mut is_ready) = (None, false);
        loop {
            match sole::claim(&self.options.directories) {
                Err(error) if error.is::<sole::Taken>() => {}
                claimed => return claimed,
            }
            let state = Some(self.feed.stale());
            match state.as_ref().filter(|_| state != said) {
                Some(Some(why)) => {
                    tracing::info!("another agent has this node; this one cannot replace it: {why}")
                }
                Some(None) => {
                    tracing::info!("another agent has this node; this one takes over when that ends")
                }
                None => {}
            }
            said = state;
            if !is_ready && timeout(CLAIM_PERIOD, self.feed.complete()).await.is_ok() {
                self.say_ready()?;
                is_ready = true;
            }
            sleep(CLAIM_PERIOD).await;
        }
    }

    fn say_ready(&self) -> Result<()> {
        self.kubernetes.ready_file.iter().try_for_each(|path| selvedge_files::replace(path, b"", 0o644))
    }

    async fn survey(&self, mut routing: Routing) -> Infallible {
        let mut written = self.written.subscribe();
        loop {
            _ = timeout(SURVEY_PERIOD, written.changed()).await;
            match underlay::interfaces(&mut routing) {
                Ok(interfaces) => self.feed.set_interfaces(interfaces),
                Err(error) => tracing::debug!("cannot read this machine's addresses: {error:#}"),
            }
            let has_its_port = self.kubernetes.health_port == selvedge_kubernetes::HEALTH_PORT
                && !self.feed.lacks_health_port();
            if *written.borrow()
                && let Err(error) = leftovers::remove(has_its_port)
            {
                tracing::debug!("cannot look for kube-proxy's tables: {error:#}");
            }
        }
    }
}
