//! `selvedge get`. It asks the server where there is one, and otherwise the node's agent.

mod from_agent;
mod from_server;
mod networks;
mod policies;

use anyhow::{Result, ensure};
use selvedge_api::{BackendCounts, client};
use selvedge_model::{BackendState, words::quoted};

pub use self::from_server::{NodeState, nodes_of, problems_of};
use crate::{
    connection::ConnectionArgs,
    local_agent::AgentArgs,
    output::{OutputArgs, list},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    kind: Kind,
    /// Show only the object with this name, which on Kubernetes is NAMESPACE/NAME
    name: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    agent: AgentArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// In a standalone cluster, the JSON or YAML output can be passed to `apply`
    #[value(alias = "service", alias = "svc")]
    Services,
    #[value(alias = "node")]
    Nodes,
    #[value(alias = "workload", alias = "pods", alias = "tasks")]
    Workloads,
    /// Network policies, allow lists, or the labels that restrict a Swarm's ports
    #[value(alias = "policy")]
    Policies,
    /// The networks of a standalone cluster that have a workload
    #[value(alias = "network")]
    Networks,
}

pub async fn run(args: Args) -> Result<()> {
    let agent = (!args.connection.has_credentials()).then(|| args.agent.ask(client::status));
    match agent {
        Some(Ok(status)) if status.kubernetes.is_some() || status.swarm.is_some() => {
            from_agent::run(&args, &status)
        }
        Some(Err(no_agent)) => {
            from_server::run(args).await.map_err(|error| anyhow::anyhow!("{error:#}; and {no_agent:#}"))
        }
        _ => from_server::run(args).await,
    }
}

impl Args {
    fn check_found(&self, kind: &str, count: usize) -> Result<()> {
        let name = self.name.as_deref();
        ensure!(count > 0 || name.is_none(), "there is no {kind} {}", quoted(name.unwrap_or_default()));
        Ok(())
    }
}

fn backend_cell(BackendCounts { ready, draining, down }: BackendCounts) -> String {
    let others = [(draining, BackendState::Draining), (down, BackendState::Down)];
    let counts =
        [(ready, BackendState::Ready)].into_iter().chain(others.into_iter().filter(|(count, _)| *count > 0));
    list(counts.map(|(count, state)| format!("{count} {state}")))
}
