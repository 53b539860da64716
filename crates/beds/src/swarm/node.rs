//! The methods of [`Node`] that apply only in a Swarm.

use std::time::Instant;

use anyhow::{Result, ensure};
use selvedge_lab::{Namespace, eventually};
use selvedge_swarm::Engine;
use serde_json::Value;
use tokio::runtime::Builder;

use crate::Node;

impl Node {
    /// Returns the id of a service's one container here, once it runs.
    pub fn container(&self, service: &str) -> Result<String> {
        eventually(|| {
            let id = self.run(&format!("docker ps -q -f label=com.docker.swarm.service.name={service}"))?;
            ensure!(
                id.lines().count() == 1,
                "{service} has these containers on {}: {id:?}",
                self.host().name
            );
            Ok(id)
        })
    }

    /// The network namespace of the service's one container on this node.
    pub fn inside(&self, service: &str) -> Result<Namespace> {
        self.namespace_of(&self.container(service)?)
    }

    /// Scales a service, and returns the time at which the request was sent. It calls the API directly, because the
    /// start-up of the `docker` command would distort that time.
    pub fn scale(&self, service: &str, replicas: usize) -> Result<Instant> {
        let engine = Engine::new(self.file("/run/docker.sock")?);
        let path = format!("/services/{service}");
        Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut found: Value = engine.get(&path).await?;
            found["Spec"]["Mode"]["Replicated"]["Replicas"] = replicas.into();
            let path = format!("{path}/update?version={}", found["Version"]["Index"]);
            let sent_at = Instant::now();
            engine.post(&path, found["Spec"].take()).await.map(|()| sent_at)
        })
    }
}
