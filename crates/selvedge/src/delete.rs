//! `selvedge delete`.

use anyhow::Result;
use selvedge_model::{NodeName, ServiceName};
use selvedge_protocol::call::{DeleteNodes, DeleteServices};

use crate::{barrier::WaitArgs, connection::ConnectionArgs, output};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    kind: Kind,
    /// If one of them does not exist, none is deleted
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// Frees its address and its ports. The containers that declare it by their labels do not bring it back
    #[value(alias = "services")]
    Service,
    /// Frees its subnet, disconnects its workloads, and ends its access for good
    #[value(alias = "nodes")]
    Node,
}

pub async fn run(args: Args) -> Result<()> {
    let (client, names) = (args.connection.connect().await?, args.names.iter().map(String::as_str));
    let (kind, position) = match args.kind {
        Kind::Service => {
            ("service", client.call(DeleteServices { names: names.map(ServiceName::new).collect() }).await?)
        }
        Kind::Node => ("node", client.call(DeleteNodes { names: names.map(NodeName::new).collect() }).await?),
    };
    args.names.iter().try_for_each(|name| output::print(format!("{kind} {name} deleted")))?;
    args.wait.wait(&args.connection, client, position, |_| false).await
}
