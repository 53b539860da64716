//! The Engine API's objects, reduced to the fields in use. Go encodes an empty value as `null`, or omits it.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use selvedge_model::{NodeName, Subnet, Timestamp};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use crate::{
    labels::selvedge_labels,
    records::{Id, PublishedPort, ServiceRecord, TaskRecord},
};

pub type Labels = BTreeMap<String, String>;

pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

#[derive(Deserialize)]
pub struct Addressed {
    #[serde(default, rename = "Addr")]
    address: String,
}

impl Addressed {
    pub fn host(&self) -> Option<IpAddr> {
        self.address.parse().ok().map(|socket: SocketAddr| socket.ip())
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
    /// Set only for a service.
    task_template: TaskTemplate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct TaskTemplate {
    #[serde(deserialize_with = "or_empty")]
    container_spec: ContainerSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ContainerSpec {
    #[serde(deserialize_with = "or_empty")]
    labels: Labels,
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
    state: String,
    /// Set only for a node.
    addr: String,
}

impl Node {
    pub fn is_down(&self) -> bool {
        self.status.state == "down"
    }

    /// The addresses that Swarm has recorded for the node.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let as_manager = self.manager_status.as_ref().and_then(Addressed::host);
        self.status.addr.parse().ok().into_iter().chain(as_manager).collect()
    }
}

/// An object that is fetched by id and converted into a record.
pub trait Object: DeserializeOwned {
    const PATH: &str;
    type Record;

    fn id(&self) -> &Id;
    fn version(&self) -> u64;
    fn record(self) -> Option<Self::Record>;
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

impl Object for Service {
    const PATH: &str = "/services";
    type Record = ServiceRecord;

    fn id(&self) -> &Id {
        &self.id
    }

    fn version(&self) -> u64 {
        self.version.index
    }

    /// A dnsrr service has no virtual addresses, and Swarm gives it no ingress ports.
    fn record(self) -> Option<ServiceRecord> {
        let number = |number: u32| u16::try_from(number).ok();
        let published = |port: Port| {
            let published = number(port.published_port)?;
            let target = number(port.target_port)?;
            Some(PublishedPort { protocol: port.protocol.parse().ok()?, published, target })
        };
        let (on_host, ingress): (Vec<_>, _) =
            self.endpoint.ports.into_iter().partition(|port| port.publish_mode == "host");
        let is_complete = |port: &PublishedPort| port.published != 0 && port.target != 0;
        let address = |vip: VirtualAddress| Some((vip.network.into(), host(&vip.address)?));
        Some(ServiceRecord {
            name: self.spec.name,
            created: self.created_at,
            labels: selvedge_labels(self.spec.labels),
            container_labels: selvedge_labels(self.spec.task_template.container_spec.labels),
            ports: ingress.into_iter().filter_map(published).filter(is_complete).collect(),
            host_ports: on_host.into_iter().filter_map(published).collect(),
            addresses: self.endpoint.virtual_addresses.into_iter().filter_map(address).collect(),
        })
    }
}

/// Returns the address part of a CIDR such as `10.0.1.2/24`. IPv6 is ignored, because Swarm balances only IPv4.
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

impl Object for Task {
    const PATH: &str = "/tasks";
    type Record = TaskRecord;

    fn id(&self) -> &Id {
        &self.id
    }

    fn version(&self) -> u64 {
        self.version.index
    }

    /// Swarm reports a task as running only once it is healthy.
    fn record(self) -> Option<TaskRecord> {
        let (ingress, others): (Vec<_>, _) =
            self.networks_attachments.into_iter().partition(|attachment| attachment.network.spec.ingress);
        let address = |attachment: Attachment| {
            Some((attachment.network.id, attachment.addresses.iter().find_map(|text| host(text))?))
        };
        Some(TaskRecord {
            service: self.service.filter(|_| self.status.state == "running")?,
            node: self.node?,
            is_unwanted: !["running", "complete"].contains(&self.desired_state.as_str()),
            is_published: !ingress.is_empty(),
            addresses: others.into_iter().filter_map(address).collect(),
            former_ports: None,
            report: Default::default(),
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Attachment {
    pub network: Identified,
    #[serde(default, deserialize_with = "or_empty")]
    pub addresses: Vec<String>,
}

/// A Swarm config, or a network as it appears in a task's attachment.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Identified {
    #[serde(rename = "ID")]
    pub id: Id,
    #[serde(default, deserialize_with = "timestamp")]
    pub created_at: Timestamp,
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

/// The result of inspecting a local bridge network.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Bridge {
    pub id: String,
    #[serde(rename = "IPAM")]
    ipam: Ipam,
    /// The attached containers, by id.
    #[serde(deserialize_with = "or_empty")]
    pub containers: HashMap<String, Member>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Ipam {
    #[serde(deserialize_with = "or_empty")]
    config: Vec<Pool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Pool {
    subnet: Option<String>,
}

#[derive(Deserialize)]
pub struct Member {
    #[serde(default, rename = "IPv4Address")]
    pub address: String,
}

impl Bridge {
    pub fn subnet(&self) -> Option<Subnet> {
        let net = self.ipam.config.iter().find_map(|pool| pool.subnet.as_ref()?.parse().ok())?;
        Some(IpNet::V4(net).into())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ContainerEvent {
    pub action: String,
    pub actor: Actor,
}

#[derive(Deserialize)]
pub struct Actor {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(default, rename = "Attributes", deserialize_with = "or_empty")]
    pub attributes: Labels,
}
