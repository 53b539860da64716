//! `selvedge delete`.

use anyhow::Result;
use selvedge_model::{NodeName, ServiceName};
use selvedge_protocol::call::{DeleteNodes, DeleteServices};

use crate::{barrier::WaitArgs, connection::ConnectionArgs, output};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    kind: Kind,
    /// Names to delete. If one does not exist, nothing is deleted
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// Release the service's address and ports. Existing containers whose labels declare the service do not recreate it
    #[value(alias = "services")]
    Service,
    /// Release the node's subnet, disconnect its workloads and revoke its credentials
    #[value(alias = "nodes")]
    Node,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    let names = args.names.iter().map(String::as_str);
    let (kind, position) = match args.kind {
        Kind::Service => {
            ("service", client.call(DeleteServices { names: names.map(ServiceName::new).collect() }).await?)
        }
        Kind::Node => ("node", client.call(DeleteNodes { names: names.map(NodeName::new).collect() }).await?),
    };
    for name in &args.names {
        output::print(format!("{kind} {name} deleted"))?;
    }
    args.wait.wait(&args.connection, client, position, |_| false).await
}
