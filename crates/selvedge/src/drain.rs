//! `selvedge drain`.

use anyhow::Result;
use selvedge_protocol::call::Drain;

use crate::{barrier::WaitArgs, connection::ConnectionArgs, output};

#[derive(clap::Args)]
pub struct Args {
    /// Its name or its address. It keeps its connections, and gets new ones only if no other backend is ready
    workload: String,
    /// Put it back into rotation
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    let position = client.call(Drain { workload: args.workload.clone(), draining: !args.undo }).await?;
    output::print(format!("workload {} is {}", args.workload, if args.undo { "ready" } else { "draining" }))?;
    args.wait.wait(&args.connection, client, position, |_| false).await
}
