//! The facts about its Swarm that any node, worker or manager, can get from its own dockerd.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use selvedge_model::NodeName;
use serde::Deserialize;

use crate::{
    Engine,
    objects::{Addressed, or_empty},
};

#[derive(Clone, Debug)]
pub struct Membership {
    pub node: NodeName,
    /// The address that the node advertises to other nodes.
    pub address: IpAddr,
    /// The address that Swarm's overlay networks use for this node.
    pub data_path_address: IpAddr,
    pub managers: Vec<IpAddr>,
    /// Docker's data root.
    pub root: PathBuf,
}

impl Membership {
    pub async fn ask(engine: &Engine) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Info {
            docker_root_dir: PathBuf,
            swarm: Swarm,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Swarm {
            #[serde(rename = "NodeID")]
            node: String,
            node_addr: String,
            local_node_state: String,
            #[serde(deserialize_with = "or_empty")]
            remote_managers: Vec<Addressed>,
        }

        let Info { docker_root_dir: root, swarm } = engine.get("/info").await?;
        match swarm.local_node_state.as_str() {
            "locked" => bail!("this node's Swarm is locked; run `docker swarm unlock`"),
            _ if swarm.node.is_empty() => bail!("this node is not part of a Swarm"),
            _ => {}
        }
        let address = swarm.node_addr.parse().ok().context("Docker does not know this node's address yet")?;
        let managers = swarm.remote_managers.iter().filter_map(Addressed::host).collect();
        let data_path_address = data_path_address(&root).unwrap_or(address);
        Ok(Self { node: NodeName::new(swarm.node), address, data_path_address, managers, root })
    }
}

/// Reads the address that `--data-path-addr` resolved to from Docker's state file, because the API does not expose it.
fn data_path_address(root: &Path) -> Option<IpAddr> {
    let state: serde_json::Value =
        serde_json::from_slice(&fs::read(root.join("swarm/docker-state.json")).ok()?).ok()?;
    state["DataPathAddr"].as_str()?.parse().ok()
}
