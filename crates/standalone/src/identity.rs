//! The node's name and credentials: those that it saved when it joined, checked against its flags.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use selvedge_agent::{Options, host_name};
use selvedge_files::{Stored, deferred};
use selvedge_model::{NodeName, check_name};
use selvedge_protocol::{Credentials, Role};

use crate::config::Config;

pub struct Identity {
    pub name: NodeName,
    pub credentials: Credentials,
    path: PathBuf,
    /// Whether the key was made by this run.
    is_new: bool,
}

impl Identity {
    /// Writes nothing.
    pub fn load(options: &Options, config: &Config) -> Result<Self> {
        const HOW: &str = "the server prints the whole command when it starts";
        let path = Credentials::node_path(&options.state_dir);
        let saved = Credentials::load(&path)?;
        let is_new = saved.is_none();
        let joined_as = match saved.as_ref().and_then(Credentials::role) {
            Some(Role::Node(name, _)) => Some(name),
            _ => None,
        };
        let mut credentials = match (saved, &config.token, &joined_as) {
            (Some(saved), Some(token), Some(_)) if token.authority != saved.authority => {
                bail!(
                    "this node belongs to another cluster than the token; \
                     to leave that one, run `selvedge uninstall`"
                )
            }
            (Some(saved), _, Some(_)) => saved,
            // The server may have admitted this key already, and its answer been lost.
            (Some(saved), Some(token), None) => Credentials { authority: token.authority, ..saved },
            (None, Some(token), _) => Credentials::generate(Vec::new(), token.authority)?,
            (_, None, _) => bail!("this node has not joined a cluster: give --server and --token; {HOW}"),
        };
        if !config.servers.is_empty() {
            credentials.servers = config.servers.clone();
        }
        ensure!(!credentials.servers.is_empty(), "give --server; {HOW}");

        let name = match (joined_as, options.node_name.clone()) {
            (Some(joined), Some(given)) if joined != given => bail!(
                "{} is that of node {:?}, not {:?}; to rename a node, delete it and run `selvedge uninstall`",
                path.display(),
                joined.as_str(),
                given.as_str()
            ),
            (joined, given) => joined.or(given).map_or_else(host_name, Ok)?,
        };
        check_name("node", name.as_str())?;
        Ok(Self { name, credentials, path, is_new })
    }

    /// A new key must be on the disk before the node joins with it. A new certificate or list of servers can wait for the disk.
    pub fn save(&mut self) -> Result<()> {
        if self.is_new {
            return self.credentials.save(&self.path).inspect(|()| self.is_new = false);
        }
        let (credentials, path) = (self.credentials.clone(), self.path.clone());
        let save = move || credentials.save(&path);
        if deferred::write_or_defer(&self.path, save.clone()).is_err() {
            deferred::write(&self.path, save);
        }
        Ok(())
    }
}
