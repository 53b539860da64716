//! Reads containers and networks from Docker's API.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    path::PathBuf,
};

use anyhow::Result;
use selvedge_model::{Health, short_id};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore};

use crate::{
    Access, Attachment, Container, DRIVER, DnsSettings, Engine, Role, Starting,
    engine::{filtered, has_status},
    images::{Images, digest},
    labels::{self, Labels},
};

/// Inspecting a container blocks while that container starts, so many inspections must be able to run concurrently.
const MAX_CONCURRENT_CALLS: usize = 32;

pub struct Inspector {
    pub engine: Engine,
    calls: Semaphore,
    /// By both name and id.
    networks: Mutex<HashMap<String, NetworkKind>>,
    images: Mutex<Images>,
}

#[derive(Clone, Copy, PartialEq)]
enum NetworkKind {
    Ours,
    Foreign,
    ForeignInternal,
}

/// The response of `/containers/{id}/json`. Go encodes empty lists and maps as `null`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspected {
    name: String,
    created: String,
    image: String,
    state: State,
    config: Config,
    host_config: HostConfig,
    network_settings: NetworkSettings,
}

/// An item of `/containers/json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    names: Vec<String>,
    #[serde(rename = "ImageID")]
    image: String,
    labels: Option<Labels>,
    network_settings: Option<NetworkSettings>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct State {
    status: String,
    pid: i32,
    error: String,
    #[serde(alias = "Healthcheck")]
    health: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
    labels: Option<Labels>,
    stop_signal: String,
    healthcheck: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HostConfig {
    restart_policy: Value,
    dns: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NetworkSettings {
    sandbox_key: PathBuf,
    networks: Option<BTreeMap<String, Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Endpoint {
    #[serde(rename = "EndpointID")]
    endpoint: String,
    /// The container's name. Only a network's own list has it.
    name: String,
    aliases: Option<Vec<String>>,
    /// Since Docker 26, the container's host name is only here.
    #[serde(rename = "DNSNames")]
    dns_names: Option<Vec<String>>,
    links: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Network {
    pub id: String,
    pub name: String,
    pub internal: bool,
    driver: String,
    containers: Option<HashMap<String, Endpoint>>,
}

impl Endpoint {
    fn names(&self) -> impl Iterator<Item = &String> {
        self.aliases.iter().chain(&self.dns_names).flatten()
    }
}

impl Network {
    pub async fn all(engine: &Engine) -> Result<Vec<Self>> {
        engine.get("/networks").await
    }

    pub async fn find(engine: &Engine, id: &str) -> Result<Self> {
        engine.get(&format!("/networks/{id}")).await
    }

    pub fn is_ours(&self) -> bool {
        self.driver == DRIVER
    }

    fn kind(&self) -> NetworkKind {
        match (self.is_ours(), self.internal) {
            (true, _) => NetworkKind::Ours,
            (false, false) => NetworkKind::Foreign,
            (false, true) => NetworkKind::ForeignInternal,
        }
    }
}

impl Inspector {
    /// Image labels are cached in the file `images`.
    pub fn new(engine: Engine, images: PathBuf) -> Self {
        Self {
            engine,
            calls: Semaphore::new(MAX_CONCURRENT_CALLS),
            networks: Mutex::default(),
            images: Images::open(images).into(),
        }
    }

    pub async fn forget_networks(&self) {
        self.networks.lock().await.clear();
    }

    /// Lists the ids of all containers, including stopped ones, and drops unused images from the cache.
    pub async fn ids(&self) -> Result<HashSet<String>> {
        let all: Vec<Value> = self.engine.get("/containers/json?all=1").await?;
        self.images
            .lock()
            .await
            .retain(&all.iter().filter_map(|container| container["ImageID"].as_str().map(digest)).collect());
        Ok(all.iter().filter_map(|container| container["Id"].as_str().map(Into::into)).collect())
    }

    /// Lists the ids of all endpoints on Selvedge's networks.
    pub async fn endpoints(&self) -> Result<HashSet<String>> {
        let mut endpoints = HashSet::new();
        for Network { id, .. } in Network::all(&self.engine).await?.into_iter().filter(Network::is_ours) {
            // A network may be removed meanwhile.
            let network = self.find::<Network>(&format!("/networks/{id}")).await?.unwrap_or_default();
            endpoints
                .extend(network.containers.into_iter().flatten().map(|(_, attachment)| attachment.endpoint));
        }
        Ok(endpoints)
    }

    /// Returns None if the container no longer exists.
    pub async fn container(&self, id: &str) -> Result<Option<Container>> {
        let _permit = self.calls.acquire().await?;
        let Some(found) = self.find::<Inspected>(&format!("/containers/{id}/json")).await? else {
            return Ok(None);
        };
        let Inspected { name, created, image, state, config, host_config, network_settings } = found;
        let name = name.trim_start_matches('/');
        let networks = network_settings.networks.unwrap_or_default();
        let mut ours = Vec::new();
        let mut has_foreign_way_out = false;
        for (network, endpoint) in &networks {
            let kind = self.kind_of(network).await?;
            ours.extend((kind == Some(NetworkKind::Ours)).then_some((network, endpoint)));
            has_foreign_way_out |= kind == Some(NetworkKind::Foreign);
        }

        let foreign = networks.iter().filter(|(network, _)| ours.iter().all(|(own, _)| own != network));
        let links = ours.iter().flat_map(|(_, endpoint)| endpoint.links.iter().flatten());
        let dns = DnsSettings {
            servers: host_config.dns.iter().flatten().filter_map(|server| server.parse().ok()).collect(),
            foreign_networks: foreign
                .map(|(network, endpoint)| (network.clone(), endpoint.names().cloned().collect()))
                .collect(),
            has_foreign_way_out,
            links: links.filter_map(|link| parse_link(link)).collect(),
        };

        let health = state.health(&config);
        let labels = config.labels.unwrap_or_default();
        let image_labels = self.image_labels(&image).await?;
        let (project, access) = identify(&labels, image_labels.as_ref());
        let role = match &image_labels {
            Some(image) => labels::role(&labels, image),
            None if labels::has_selvedge_label(&labels) => {
                Err("its image is gone, so it is not known which labels are its own".into())
            }
            None => access.error.clone().map_or(Ok(None), Err),
        };
        let declarations = match &role {
            Ok(Some(Role { services, spec: Some(spec), .. })) => {
                services.iter().map(|service| (service.clone(), spec.clone())).collect()
            }
            Ok(_) => Vec::new(),
            Err(_) => labels::restrictions(&labels, &image_labels.unwrap_or_default()),
        };
        let in_project = |alias: &String| {
            project.as_ref().map_or(alias.clone(), |project| format!("{alias}.{project}")).to_lowercase()
        };
        let attachment = |(network, endpoint): (&String, &Endpoint)| {
            let aliases = endpoint.names().filter(|alias| ![name, short_id(id)].contains(&alias.as_str()));
            let aliases = BTreeSet::from_iter(aliases.map(in_project)).into_iter().collect();
            Attachment { network: network.clone(), endpoint: endpoint.endpoint.clone(), aliases }
        };
        let attachments = Vec::from_iter(ours.into_iter().map(attachment));

        let restarts =
            ["always", "unless-stopped"].iter().any(|policy| host_config.restart_policy["Name"] == *policy);
        let is_running = ["running", "paused", "stopping"].contains(&state.status.as_str());
        Ok(Some(Container {
            name: name.into(),
            created,
            health,
            has_foreign_network: attachments.len() < networks.len(),
            project,
            role,
            declarations,
            access,
            namespace: Some(network_settings.sandbox_key).filter(|_| is_running),
            dns,
            pid: Some(state.pid).filter(|_| is_running),
            stop_signal: config.stop_signal,
            needs_restart: restarts
                && !is_running
                && !attachments.is_empty()
                && is_driver_unavailable(&state.error),
            attachments,
        }))
    }

    /// Describes the container that is joining an endpoint, and counts its Selvedge networks. Unlike an inspection, none
    /// of these calls waits for the container's start to finish.
    pub async fn starting(&self, network: &str, endpoint: &str) -> Result<Option<(Starting, usize)>> {
        let mut attached = Network::find(&self.engine, network).await?.containers.into_iter().flatten();
        let Some((_, Endpoint { name, .. })) = attached.find(|(_, listed)| listed.endpoint == endpoint)
        else {
            return Ok(None);
        };
        // The filter is a regular expression, in which a name's dot matches any character.
        let path = filtered("/containers/json", json!({ "name": [format!("^/?{name}$")] })) + "&all=1";
        let mut listed = self.engine.get::<Vec<Listed>>(&path).await?.into_iter();
        let Some(Listed { image, labels, network_settings, .. }) =
            listed.find(|listed| listed.names.contains(&format!("/{name}")))
        else {
            return Ok(None);
        };
        let (project, access) =
            identify(&labels.unwrap_or_default(), self.image_labels(&image).await?.as_ref());
        let mut ours = 0;
        for network in network_settings.and_then(|settings| settings.networks).unwrap_or_default().keys() {
            ours += usize::from(self.kind_of(network).await? == Some(NetworkKind::Ours));
        }
        Ok(Some((Starting { name, project, access }, ours)))
    }

    /// Describes a container by the attributes of its `create` event, which are its labels, its name and its image's name.
    pub async fn created(&self, attributes: &Value) -> Result<Starting> {
        let labels = Labels::deserialize(attributes)?;
        let image = match labels.get("image").filter(|name| !name.is_empty()) {
            Some(name) => self.read_image_labels(name).await?,
            None => Some(Labels::new()),
        };
        let (project, access) = identify(&labels, image.as_ref());
        Ok(Starting { name: labels.get("name").cloned().unwrap_or_default(), project, access })
    }

    async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        match self.engine.get(path).await {
            Err(error) if has_status(&error, 404) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn kind_of(&self, network: &str) -> Result<Option<NetworkKind>> {
        let mut known = self.networks.lock().await;
        if !known.contains_key(network) {
            let all = Network::all(&self.engine).await?;
            known.extend(
                all.iter()
                    .flat_map(|listed| [&listed.id, &listed.name].map(|key| (key.clone(), listed.kind()))),
            );
        }
        Ok(known.get(network).copied())
    }

    /// Returns None if the image was removed before its labels could be cached.
    async fn image_labels(&self, image: &str) -> Result<Option<Labels>> {
        // A container that Podman runs from a directory (`--rootfs`) has no image.
        if digest(image).is_empty() {
            return Ok(Some(Labels::new()));
        }
        let mut known = self.images.lock().await;
        if known.get(image).is_none()
            && let Some(labels) = self.read_image_labels(image).await?
        {
            known.insert(image, labels);
        }
        Ok(known.get(image))
    }

    async fn read_image_labels(&self, image: &str) -> Result<Option<Labels>> {
        let Some(found) = self.find::<Value>(&format!("/images/{image}/json")).await? else {
            return Ok(None);
        };
        Ok(Some(Option::<Labels>::deserialize(&found["Config"]["Labels"])?.unwrap_or_default()))
    }
}

/// A container's Compose project, and what its labels allow. `image` is None if the image's labels are unknown.
fn identify(labels: &Labels, image: Option<&Labels>) -> (Option<String>, Access) {
    let compose = match image {
        Some(image) => labels::compose(labels, image),
        None => labels::compose_without_image(labels),
    };
    (compose.map(|compose| compose.project), labels::access(labels, image.unwrap_or(&Labels::new())))
}

impl State {
    fn health(&self, config: &Config) -> Health {
        // Podman reports no health status until the check has run once.
        let has_check = config.healthcheck["Test"][0].as_str().is_some_and(|kind| kind != "NONE");
        match self.status.as_str() {
            _ if has_check && self.health["Status"] != "healthy" => Health::Unhealthy,
            "running" => Health::Healthy,
            "stopping" => Health::Stopping,
            _ => Health::Unhealthy,
        }
    }
}

/// Parses `CONTAINER:ALIAS` into the alias and the container's name. Either may be given as a path.
fn parse_link(link: &str) -> Option<(String, String)> {
    let (container, alias) = link.split_once(':')?;
    let last = |path: &str| path.rsplit('/').next().unwrap_or(path).to_lowercase();
    Some((last(alias), last(container)))
}

/// Whether Docker's error for a failed start says that the Selvedge driver was missing or not ready.
fn is_driver_unavailable(error: &str) -> bool {
    let fragments =
        [format!("plugin \"{DRIVER}\" not found"), format!("{DRIVER}.sock"), "the node is not ready".into()];
    fragments.iter().any(|fragment| error.contains(fragment))
}
