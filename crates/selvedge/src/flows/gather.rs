//! Asks one node or all of them for their flows, and completes the names.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use selvedge_api::{
    Hostnames, Status, WorkloadQuery, WorkloadSummary, client,
    flows::{End, Flow, FlowQuery, FlowReport},
    mesh::fetch_flows,
};
use selvedge_model::{MESH_PORT, NodeName, Timestamp, words::counted};

use super::{merge::Views, time};
use crate::{local_agent::AgentArgs, progress::Progress};

/// How many nodes are asked at the same time.
const CONCURRENCY: usize = 24;
/// Listing the pods may load the API server.
const LISTING_INTERVAL: Duration = Duration::from_secs(30);

pub struct Gatherer<'a> {
    agent: &'a AgentArgs,
    asks_all_nodes: bool,
    pub status: Status,
    pub hostnames: Hostnames,
    /// Whether the workloads are listed even if every end has a name.
    pub needs_groups: bool,
    pub workloads: Vec<WorkloadSummary>,
    listed_at: Option<Instant>,
    /// The time of each node's last report, by its own clock.
    cursors: HashMap<NodeName, Timestamp>,
    views: Views,
}

pub struct Gathered {
    /// The oldest first.
    pub flows: Vec<Flow>,
    /// Why some may be missing.
    pub warnings: Vec<String>,
    /// The time from which every node remembers its flows.
    pub since: Timestamp,
}

impl<'a> Gatherer<'a> {
    pub fn new(agent: &'a AgentArgs, asks_all_nodes: bool) -> Result<Self> {
        let status = agent.ask(client::status)?;
        Ok(Self {
            agent,
            asks_all_nodes,
            hostnames: status.hostnames(),
            status,
            needs_groups: false,
            workloads: Vec::new(),
            listed_at: None,
            cursors: HashMap::new(),
            views: Views::default(),
        })
    }

    /// The first call returns all flows, and each later one those that have changed.
    pub async fn gather(&mut self, progress: Progress) -> Result<Gathered> {
        let own = self.agent.ask(|agent| client::flows(agent, self.query(&self.status.node)))?;
        let mut answers = vec![(self.status.node.clone(), own)];
        if self.asks_all_nodes {
            answers.extend(self.ask_peers(&progress).await?);
        } else if let Err(reason) = &answers[0].1 {
            return Err(anyhow!("this node cannot be asked: {reason}"));
        }
        let (mut flows, mut warnings, mut since) = (Vec::new(), Vec::new(), Timestamp::default());
        for (node, answer) in answers {
            let name = self.hostnames.of(&node);
            match answer {
                Err(reason) => warnings.push(format!("the flows of {name} are missing: {reason}")),
                Ok(report) => {
                    warnings.extend(sampling(&report, self.query(&node)).map(|how| format!("{name} {how}")));
                    self.cursors.insert(node, report.time);
                    since = since.max(report.since);
                    flows.extend(report.flows);
                }
            }
        }
        warnings.sort();
        let mut flows = self.views.merge(flows);
        flows.sort_by_key(|flow| flow.last);
        progress.set(["the agent is listing the workloads".into()]);
        self.complete_names(&mut flows)?;
        Ok(Gathered { flows, warnings, since })
    }

    fn query(&self, node: &NodeName) -> FlowQuery {
        FlowQuery { after: self.cursors.get(node).copied() }
    }

    async fn ask_peers(&self, progress: &Progress) -> Result<Vec<(NodeName, Result<FlowReport, String>)>> {
        let members = self
            .agent
            .ask(client::members)?
            .context("other nodes can be asked only through the overlay, which this node does not have")?;
        let (token, on_answer) =
            (self.agent.ask(client::flow_token)?, progress.of_nodes(members.peers.len()));
        let answers = stream::iter(members.peers.keys()).map(async |node| {
            let answer = fetch_flows(&members, node, &token, self.query(node)).await;
            on_answer();
            let silent = |error| {
                Err(format!("its agent does not answer at TCP port {MESH_PORT} of its gateway: {error}"))
            };
            (node.clone(), answer.unwrap_or_else(silent))
        });
        Ok(answers.buffer_unordered(CONCURRENCY).collect().await)
    }

    /// Without a policy, a Kubernetes node knows only its own pods, and those only by name.
    fn complete_names(&mut self, flows: &mut [Flow]) -> Result<()> {
        let is_unnamed = |end: &End| end.workload.is_none() && end.node.is_some() && !end.is_node;
        let has_unnamed = flows
            .iter()
            .any(|flow| is_unnamed(&flow.connection.client) || is_unnamed(&flow.connection.destination));
        if (has_unnamed || self.needs_groups)
            && self.listed_at.is_none_or(|at| at.elapsed() > LISTING_INTERVAL)
        {
            (self.workloads, self.listed_at) =
                (self.agent.workloads(WorkloadQuery::default())?, Some(Instant::now()));
        }
        let by_address: HashMap<_, _> = self
            .workloads
            .iter()
            .flat_map(|workload| workload.addresses.iter().map(move |&address| (address, workload)))
            .collect();
        for Flow { connection, last, .. } in flows {
            for end in [&mut connection.client, &mut connection.destination] {
                let is_it = |owner: &&&WorkloadSummary| match &end.workload {
                    Some(known) => known.name == owner.name.name,
                    None => owner.since <= *last,
                };
                if let Some(owner) = by_address.get(&end.address).filter(is_it) {
                    (end.workload, end.node) = (Some(owner.name.clone()), Some(owner.node.clone()));
                }
            }
        }
        Ok(())
    }
}

/// While following, the words stay the same for as long as the flood lasts, so that they are printed once.
fn sampling(report: &FlowReport, FlowQuery { after }: FlowQuery) -> Option<String> {
    const QUIET: u64 = 5000;
    let last = report.last_skipped?;
    match after {
        Some(after) => (last.0 + QUIET >= after.0)
            .then(|| "is sampling under a flood, so connections are missing".into()),
        None => {
            let missing = counted(report.skipped as usize, "connection");
            Some(format!("sampled under a flood, and left out {missing}, the last at {}", time(last)))
        }
    }
}
