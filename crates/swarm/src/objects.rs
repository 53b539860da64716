//! The Engine API's objects, with only the fields that are used. Go writes what is empty as `null`, or not at all.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use selvedge_model::{NodeName, Timestamp};
use serde::{Deserialize, Deserializer};

use crate::{
    Engine,
    records::{Id, PublishedPort, ServiceRecord},
};

pub type Labels = BTreeMap<String, String>;

/// How the names of our labels begin.
pub const LABEL: &str = "selvedge.";

pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// What a node knows of its Swarm, whatever its role.
#[derive(Clone, Debug)]
pub struct Membership {
    pub node: NodeName,
    pub address: IpAddr,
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
        Ok(Self { node: NodeName::new(swarm.node), address, managers, root })
    }
}

#[derive(Deserialize)]
pub struct Addressed {
    #[serde(default, rename = "Addr")]
    address: String,
}

impl Addressed {
    pub fn host(&self) -> Option<IpAddr> {
        self.address.parse().ok().map(|at: SocketAddr| at.ip())
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Version {
    #[serde(default, rename = "Index")]
    pub index: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Spec {
    pub name: String,
    #[serde(deserialize_with = "or_empty")]
    pub labels: Labels,
    pub ingress: bool,
}

fn timestamp<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let time = humantime::parse_rfc3339(&String::deserialize(deserializer)?);
    Ok(time.map(Timestamp::from).unwrap_or_default())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    pub id: NodeName,
    #[serde(deserialize_with = "timestamp")]
    pub created_at: Timestamp,
    #[serde(default)]
    pub description: Description,
    #[serde(default)]
    pub status: Status,
    pub manager_status: Option<Addressed>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Description {
    pub hostname: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Status {
    pub state: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Service {
    #[serde(rename = "ID")]
    pub id: Id,
    pub version: Version,
    #[serde(deserialize_with = "timestamp")]
    created_at: Timestamp,
    spec: Spec,
    #[serde(default)]
    endpoint: Endpoint,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Endpoint {
    #[serde(deserialize_with = "or_empty")]
    ports: Vec<Port>,
    #[serde(rename = "VirtualIPs", deserialize_with = "or_empty")]
    virtual_addresses: Vec<VirtualAddress>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Port {
    protocol: String,
    target_port: u32,
    published_port: u32,
    publish_mode: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct VirtualAddress {
    #[serde(rename = "NetworkID")]
    network: String,
    #[serde(rename = "Addr")]
    address: String,
}

impl Service {
    /// A dnsrr service has no virtual addresses, and Swarm gives it no ingress ports.
    pub fn record(self) -> ServiceRecord {
        let published = |port: Port| {
            let number = |number: u32| u16::try_from(number).ok().filter(|&number| number != 0);
            let (published, target) = (number(port.published_port)?, number(port.target_port)?);
            let protocol = port.protocol.parse().ok().filter(|_| port.publish_mode != "host")?;
            Some(PublishedPort { protocol, published, target })
        };
        let address = |it: VirtualAddress| Some((it.network.into(), host(&it.address)?));
        ServiceRecord {
            name: self.spec.name,
            created: self.created_at,
            labels: ours(self.spec.labels),
            ports: self.endpoint.ports.into_iter().filter_map(published).collect(),
            addresses: self.endpoint.virtual_addresses.into_iter().filter_map(address).collect(),
        }
    }
}

pub fn ours(mut labels: Labels) -> Labels {
    labels.retain(|name, _| name.starts_with(LABEL));
    labels
}

/// Of `10.0.1.2/24`. Swarm balances only IPv4.
pub fn host(text: &str) -> Option<IpAddr> {
    text.parse::<IpNet>().ok().map(|net| net.addr()).filter(IpAddr::is_ipv4)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Task {
    #[serde(rename = "ID")]
    pub id: Id,
    pub version: Version,
    #[serde(rename = "ServiceID")]
    pub service: Option<Id>,
    #[serde(rename = "NodeID")]
    pub node: Option<NodeName>,
    #[serde(default)]
    pub status: Status,
    #[serde(default)]
    pub desired_state: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub networks_attachments: Vec<Attachment>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Attachment {
    pub network: Identified,
    #[serde(default, deserialize_with = "or_empty")]
    pub addresses: Vec<String>,
}

/// A config, or a network as a task has it.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Identified {
    #[serde(rename = "ID")]
    pub id: Id,
    #[serde(default)]
    pub version: Version,
    #[serde(default)]
    pub spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Network {
    pub id: Id,
    #[serde(default)]
    pub ingress: bool,
    #[serde(default, deserialize_with = "or_empty")]
    pub options: Labels,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Swarm {
    #[serde(default)]
    pub data_path_port: u16,
}
