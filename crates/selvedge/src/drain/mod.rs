//! `selvedge drain`.

mod wait;

use std::{fmt, net::IpAddr};

use anyhow::{Context, Result, ensure};
use selvedge_model::{NodeName, WorkloadId};
use selvedge_protocol::{
    Client, Error,
    call::{Drain, DrainNode, Read, Refusal, View},
    record::WorkloadRecord,
};

use crate::{barrier::WaitArgs, connection::ConnectionArgs, output};

#[derive(clap::Args)]
#[command(mut_arg("wait", |wait| wait.help(
    "Wait until no node sends new connections to the target and its open connections have closed"
)))]
pub struct Args {
    /// Name or address of a workload, or name of a node (also as node/NAME)
    #[arg(value_name = "WORKLOAD|NODE")]
    target: String,
    /// Put the target back into rotation
    #[arg(long)]
    undo: bool,
    /// With --wait, continue even if the target is a service's last backend and still receives its connections
    #[arg(long)]
    allow_last: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

struct Target {
    node: NodeName,
    /// A container's workload on each of its networks, and the address of one. None if the whole node is drained.
    workload: Option<(Vec<WorkloadId>, IpAddr)>,
    /// As the user wrote it.
    name: String,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    let draining = !args.undo;
    let view = read(&client).await?;
    let target = Target::find(&view, &args.target, args.connection.own_node().as_ref())?;
    let position = match &target.workload {
        Some((_, address)) => client.call(Drain { workload: address.to_string(), draining }).await?,
        None => client.call(DrainNode { node: target.node.clone(), draining }).await?,
    };
    output::print(format!("{target} is {}", if draining { "draining" } else { "ready" }))?;
    if args.undo || !args.wait.wait {
        return args.wait.wait(&args.connection, client, position, |_| false).await;
    }

    let client = wait::until_drained(&args, client, &target, position).await?;
    let view = read(&client).await?;
    ensure!(
        target.records(&view).all(|record| record.draining),
        "{target} was put back into rotation or replaced during the wait"
    );
    for WorkloadRecord { workload, .. } in
        target.records(&view).filter(|record| !record.workload.host_ports.is_empty())
    {
        eprintln!("warning: {} still receives connections on its host ports", workload.name);
    }
    eprintln!("{target} is drained");
    Ok(())
}

async fn read(client: &Client) -> Result<View, Error> {
    client.call(Read { services: Some(Vec::new()) }).await
}

impl Target {
    /// Containers on different hosts can share a name. The one on the local node is then chosen, as `docker stop` does.
    fn find(view: &View, argument: &str, local_node: Option<&NodeName>) -> Result<Self> {
        let mut found: Vec<_> =
            view.workloads.iter().filter(|(_, id, record)| record.is_called(id, argument)).collect();
        if found.iter().any(|(node, ..)| Some(node) == local_node) {
            found.retain(|(node, ..)| Some(node) == local_node);
        }
        match &found[..] {
            [(node, _, record), others @ ..]
                if others
                    .iter()
                    .all(|(other_node, _, other)| other_node == node && other.is_same_container(record)) =>
            {
                let siblings = view
                    .workloads
                    .iter()
                    .filter(|(other_node, _, other)| other_node == node && other.is_same_container(record));
                let ids = siblings.map(|(_, id, _)| id.clone()).collect();
                let address = *record.workload.addresses.first().context("the workload has no address")?;
                Ok(Self { node: node.clone(), workload: Some((ids, address)), name: argument.into() })
            }
            [] => {
                let name = argument.strip_prefix("node/").unwrap_or(argument);
                let node = NodeName::new(name);
                let kind = if name == argument { "workload or node" } else { "node" };
                ensure!(view.nodes.contains_key(&node), "there is no {kind} {name:?}");
                Ok(Self { node, workload: None, name: name.into() })
            }
            several => Err(Refusal::ambiguous(argument, several.iter().map(|(.., record)| record)).into()),
        }
    }

    fn covers(&self, workload: &WorkloadId) -> bool {
        self.workload.as_ref().is_none_or(|(ids, _)| ids.contains(workload))
    }

    fn records<'a>(&self, view: &'a View) -> impl Iterator<Item = &'a WorkloadRecord> {
        view.workloads
            .iter()
            .filter(|(node, id, _)| *node == self.node && self.covers(id))
            .map(|(.., record)| record)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.workload.is_some() { "workload" } else { "node" }, self.name)
    }
}
