//! `selvedge drain`.

mod quiet;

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
    "Return only when no node sends it new connections and the open ones have ended; name the nodes that lag"
)))]
pub struct Args {
    /// A workload's name or address, or a node's name, which may be written node/NAME
    #[arg(value_name = "WORKLOAD|NODE")]
    target: String,
    /// Put it back into rotation
    #[arg(long)]
    undo: bool,
    /// With --wait, go on even if a service has no other ready backend, and so still sends to it
    #[arg(long)]
    allow_last: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

struct Target {
    node: NodeName,
    /// None for the whole node.
    workload: Option<(WorkloadId, IpAddr)>,
    /// As it was asked for.
    name: String,
}

pub async fn run(args: Args) -> Result<()> {
    let (client, draining) = (args.connection.connect().await?, !args.undo);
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

    let client = quiet::wait(&args, client, &target, position).await?;
    let view = read(&client).await?;
    ensure!(
        target.records(&view).all(|record| record.draining),
        "{target} was put back into rotation, or replaced, in the meantime"
    );
    for WorkloadRecord { workload, .. } in
        target.records(&view).filter(|it| !it.workload.host_ports.is_empty())
    {
        eprintln!("warning: the host ports of {} still lead to it", workload.name);
    }
    eprintln!("{target} is drained");
    Ok(())
}

async fn read(client: &Client) -> Result<View, Error> {
    client.call(Read { services: Some(Vec::new()) }).await
}

impl Target {
    /// Containers on two hosts may have one name. It then means the one here, as it does to `docker stop`.
    fn find(view: &View, word: &str, here: Option<&NodeName>) -> Result<Self> {
        let mut found: Vec<_> =
            view.workloads.iter().filter(|(_, id, record)| record.is_called(id, word)).collect();
        if found.iter().any(|(node, ..)| Some(node) == here) {
            found.retain(|(node, ..)| Some(node) == here);
        }
        match &found[..] {
            [(node, id, record)] => {
                let address = *record.workload.addresses.first().context("the workload has no address")?;
                Ok(Self { node: node.clone(), workload: Some((id.clone(), address)), name: word.into() })
            }
            [] => {
                let name = word.strip_prefix("node/").unwrap_or(word);
                let (node, kind) =
                    (NodeName::new(name), if name == word { "workload or node" } else { "node" });
                ensure!(view.nodes.contains_key(&node), "there is no {kind} {name:?}");
                Ok(Self { node, workload: None, name: name.into() })
            }
            several => Err(Refusal::ambiguous(word, several.iter().map(|(.., record)| record)).into()),
        }
    }

    fn covers(&self, workload: &WorkloadId) -> bool {
        self.workload.as_ref().is_none_or(|(id, _)| id == workload)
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
