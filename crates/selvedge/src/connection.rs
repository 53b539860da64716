//! How a command finds its server and authenticates to it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use selvedge_files::Stored;
use selvedge_model::NodeName;
use selvedge_protocol::{
    Client, Credentials, Error, Role, ServerAddress,
    call::{Ready, Refusal},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionArgs {
    /// Path of a copy of the server's admin.json [default: admin.json or the node's credentials in the state directory]
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
    /// Server addresses [default: those in the credentials]
    #[arg(long, value_delimiter = ',', value_name = "HOST[:PORT]")]
    server: Vec<ServerAddress>,
    /// State directory of the server or the agent
    #[arg(long, default_value = selvedge_files::STATE_DIR, value_name = "DIR")]
    state_dir: PathBuf,
}

impl ConnectionArgs {
    pub async fn connect(&self) -> Result<Client> {
        let mut credentials = self.credentials()?;
        if !self.server.is_empty() {
            credentials.servers = self.server.clone();
        }
        // A server that has lost etcd still serves reads, so it is used only if no other server is ready.
        let mut first = None;
        for _ in 0..credentials.servers.len() {
            let client = Client::connect(&credentials).await?;
            if credentials.servers.len() == 1
                || !matches!(client.call(Ready {}).await, Err(Error::Refused(Refusal::Failed(_))))
            {
                return Ok(client);
            }
            first.get_or_insert(client);
            credentials.servers.rotate_left(1);
        }
        first.context("no server address is configured")
    }

    /// Whether credentials exist, even if they cannot be read.
    pub fn has_credentials(&self) -> bool {
        let usual = [Credentials::admin_path(&self.state_dir), Credentials::node_path(&self.state_dir)];
        usual.iter().chain(&self.credentials).any(|path| !matches!(path.try_exists(), Ok(false)))
    }

    /// The name of the local node, if this machine has joined a cluster.
    pub fn own_node(&self) -> Option<NodeName> {
        match Credentials::load(&Credentials::node_path(&self.state_dir)).ok()??.role()? {
            Role::Node(name, _) => Some(name),
            _ => None,
        }
    }

    fn credentials(&self) -> Result<Credentials> {
        if let Some(path) = &self.credentials {
            return Credentials::load(path)?.with_context(|| format!("there is no file {}", path.display()));
        }
        let load = |path: PathBuf| Credentials::load(&path);
        let found = match load(Credentials::admin_path(&self.state_dir))? {
            None => load(Credentials::node_path(&self.state_dir))?,
            admin => admin,
        };
        found.with_context(|| {
            let directory = self.state_dir.display();
            format!(
                "there are no credentials in {directory}; \
                 run this on the server, or pass a copy of its admin.json with --credentials"
            )
        })
    }
}
