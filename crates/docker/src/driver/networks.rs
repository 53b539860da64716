//! Finds out which of the cluster's networks a Docker network is.
//!
//! Docker tells its driver only a network's id. The name comes from the API, which does not answer while dockerd starts its
//! containers after a reboot, so it is kept on disk.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use selvedge_files::Stored;
use selvedge_model::{Family, Membership, NetworkName, short_id, words::quoted};
use selvedge_workloads::Failure;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    Driver,
    addresses::{ADDRESS_SPACE, Generation},
};
use crate::inspector::Network;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Known {
    /// By Docker's id.
    networks: BTreeMap<String, Membership>,
}

impl Stored for Known {
    const FORMAT: u32 = 1;
}

pub struct KnownNetworks {
    /// None if the existing file could not be read, in which case it must not be overwritten.
    file: Option<PathBuf>,
    known: Known,
}

impl KnownNetworks {
    pub fn open(file: PathBuf) -> Self {
        let known = Known::load(&file).inspect_err(|error| tracing::warn!("{error:#}"));
        Self { file: known.is_ok().then_some(file), known: known.ok().flatten().unwrap_or_default() }
    }

    fn insert(&mut self, id: &str, network: Membership) {
        self.known.networks.insert(id.into(), network);
        self.save();
    }

    pub(super) fn remove(&mut self, id: &str) {
        if self.known.networks.remove(id).is_some() {
            self.save();
        }
    }

    fn save(&self) {
        if let Some(file) = &self.file {
            let (known, path) = (self.known.clone(), file.clone());
            selvedge_files::deferred::write(file, move || known.save(&path));
        }
    }
}

impl Driver {
    /// `generation` is None if the agent has restarted since it gave out the endpoint's address.
    pub(super) async fn membership(&self, id: &str, generation: Option<Generation>) -> Result<Membership> {
        if let Some(known) = self.networks.lock().await.known.networks.get(id) {
            return Ok(known.clone());
        }
        let membership = if generation == Some(Generation::Flat) {
            Membership::default()
        } else {
            let found = timeout(LOOKUP_TIMEOUT, Network::find(&self.inspector.engine, id)).await;
            let Network { name, internal, .. } =
                found.unwrap_or_else(|_| Err(anyhow!("Docker does not answer"))).map_err(|error| {
                    Failure::not_ready(&format!(
                        "the name of network {} is not known: {error:#}",
                        short_id(id)
                    ))
                })?;
            let membership = Membership::new(NetworkName::parse(&name)?, internal)?;
            ensure!(
                generation.is_some() || membership.name.is_default(),
                Failure::not_ready("its agent has restarted; start the container again")
            );
            membership
        };
        self.networks.lock().await.insert(id, membership.clone());
        Ok(membership)
    }

    /// Refuses options that the cluster cannot honour.
    pub(super) async fn create_network(&self, call: &Value) -> Result<()> {
        let node = self.node_network().await?;
        let pools = |key: &str| call[key].as_array().map_or(&[][..], Vec::as_slice);
        ensure!(
            pools("IPv4Data")
                .iter()
                .chain(pools("IPv6Data"))
                .all(|pool| pool["AddressSpace"] == ADDRESS_SPACE),
            "give --ipam-driver selvedge too, or in a Compose file `ipam: {{driver: selvedge}}`: the cluster gives out the addresses"
        );
        // Bridge options such as `host_binding_ipv4` and `enable_icc` are meant to restrict access, so ignoring them is
        // unsafe.
        let options = call["Options"]["com.docker.network.generic"].as_object();
        let mut keys = options.into_iter().flat_map(|options| options.keys());
        if let Some(key) = keys.find(|key| key.starts_with("com.docker.network.bridge.")) {
            bail!(
                "leave option {} out: it is for Docker's bridge, and would have no effect here",
                quoted(key)
            );
        }
        ensure!(
            node.network.families().all(|family| family == Family::V4) || !pools("IPv6Data").is_empty(),
            "the cluster has IPv6; give --ipv6, or in a Compose file `enable_ipv6: true`"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Known>("1/docker-networks.json");
    }
}
