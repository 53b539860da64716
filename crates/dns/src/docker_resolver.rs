//! Asks Docker's resolver, from inside a container, for what only it knows: the names on the container's other networks,
//! and the answers of the container's own DNS servers.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr::{Name, RecordType},
};
use selvedge_listener::{Slots, descriptors};
use selvedge_model::Subnet;
use selvedge_netlink::namespace;
use tokio::{
    net::{TcpSocket, UdpSocket},
    task::spawn_blocking,
    time::timeout,
};

use crate::{
    answer,
    redirect::{BYPASS_SOURCE, DOCKER_RESOLVER},
    upstream, wire,
};

/// Docker gives each of a container's own DNS servers 4 seconds, so this lets it try a second and a third.
const DEADLINE: Duration = Duration::from_secs(9);

/// The DNS settings of one of this node's Docker containers.
#[derive(Debug, Default)]
pub struct DockerClient {
    /// The path of its network namespace.
    pub sandbox: PathBuf,
    /// Whether it is also on a network of another driver.
    pub has_foreign_network: bool,
    /// Whether any such network is not internal.
    pub has_foreign_way_out: bool,
    /// The running containers' names on such networks, each with its network. Other Compose projects are left out.
    pub foreign_names: HashMap<String, String>,
    /// The names that Docker knows on its Selvedge networks.
    pub selvedge_names: HashSet<String>,
    /// Whether it has DNS servers other than the cluster's, and a route to them.
    pub has_own_servers: bool,
    /// The name of the container that each of its `--link` aliases stands for.
    pub links: HashMap<String, String>,
}

impl DockerClient {
    /// Whether `NAME[.NETWORK]` is one of the [`foreign_names`](Self::foreign_names).
    pub(crate) fn has_foreign_name(&self, name: &Name) -> bool {
        let name = plain(name);
        let is_qualified = |(dot, _)| {
            self.foreign_names
                .get(&name[..dot])
                .is_some_and(|network| network.eq_ignore_ascii_case(&name[dot + 1..]))
        };
        self.foreign_names.contains_key(&name) || name.match_indices('.').any(is_qualified)
    }
}

/// In lower case, and without the final dot.
fn plain(name: &Name) -> String {
    name.to_lowercase().to_ascii().trim_end_matches('.').into()
}

pub struct DockerResolver {
    slots: Slots<IpAddr>,
    in_flight: Mutex<HashSet<Key>>,
}

/// A container, and the id and the question of a query.
type Key = (PathBuf, Vec<u8>);

fn key(container: &DockerClient, question: &[u8]) -> Option<Key> {
    Some((container.sandbox.clone(), [&question[..2], &question[wire::question(question)?]].concat()))
}

struct InFlight<'a>(&'a DockerResolver, Key);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.in_flight().remove(&self.1);
    }
}

/// One query of a container.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub client: IpAddr,
    pub container: &'a DockerClient,
    pub question: &'a [u8],
    /// The parsed `question`.
    pub request: &'a Message,
    pub over_tcp: bool,
    pub workload_ranges: &'a [Subnet],
}

impl DockerResolver {
    pub fn new() -> Self {
        Self { slots: Slots::new(descriptors::budget(4, 512)), in_flight: Mutex::default() }
    }

    /// Returns None if Docker has nothing to add, or is not running.
    pub async fn resolve(&self, lookup: Lookup<'_>) -> Option<Vec<u8>> {
        let Lookup { client, container, question, request, over_tcp, .. } = lookup;
        // If the container's DNS server is the cluster's, Docker forwards our query back to us with the same id.
        let has_come_back = self.in_flight().contains(&key(container, question)?);
        if has_come_back || !container.has_foreign_network && !container.has_own_servers {
            return None;
        }
        let ask = async { self.slots.acquire(client).await.run(self.ask_for_foreign_name(lookup)).await };
        match timeout(DEADLINE, ask).await {
            Ok(Some(outcome)) => outcome,
            Ok(None) | Err(_) => {
                answer::encode(&answer::reply(request, ResponseCode::ServFail), request, over_tcp)
            }
        }
    }

    /// Docker also answers for the cluster's networks, without regard to projects. Such an answer is discarded. It may
    /// have hidden a container on another network, which `NAME.NETWORK` finds.
    async fn ask_for_foreign_name(&self, lookup: Lookup<'_>) -> Option<Vec<u8>> {
        let Lookup { container, question, request, over_tcp, workload_ranges, .. } = lookup;
        let names_workload = |message: &Message| {
            let mut addresses = message.all_sections().filter_map(|record| record.data.ip_addr());
            addresses
                .any(|address| workload_ranges.iter().any(|range| range.contains(address.to_canonical())))
        };
        let response = self.ask(container, question.to_vec(), over_tcp).await?;
        let query = request.queries.first()?;
        let ask_about = async |name: Name, kind| {
            let mut changed = request.clone();
            changed.queries = vec![Query::query(name, kind)];
            Message::from_vec(&self.ask(container, changed.to_vec().ok()?, over_tcp).await?).ok()
        };
        let mut parsed = Message::from_vec(&response).ok()?;
        if is_own_empty_answer(&parsed) && query.query_type() != RecordType::A {
            parsed = ask_about(query.name().clone(), RecordType::A).await?;
        }
        let name = plain(query.name());
        // The container's own servers may have a name of their own for a workload.
        let is_from_own_server = container.has_own_servers && !container.selvedge_names.contains(&name);
        if is_from_own_server || !names_workload(&parsed) {
            return Some(response);
        }
        let network = container.foreign_names.get(&name)?;
        let labels = query.name().iter().chain(network.split('.').map(str::as_bytes));
        let found = ask_about(Name::from_labels(labels).ok()?, query.query_type()).await?;
        if found.metadata.response_code != ResponseCode::NoError || names_workload(&found) {
            return None;
        }
        let mut reply = answer::reply(request, ResponseCode::NoError);
        reply.answers = found.answers;
        for record in &mut reply.answers {
            record.name = query.name().clone();
        }
        answer::encode(&reply, request, over_tcp)
    }

    /// The query gets a new id, so that the client's own retry is not taken for one that has come back.
    async fn ask(&self, container: &DockerClient, mut question: Vec<u8>, over_tcp: bool) -> Option<Vec<u8>> {
        let client_id = [question[0], question[1]];
        let _in_flight = loop {
            question[..2].copy_from_slice(&Message::query().metadata.id.to_be_bytes());
            let key = key(container, &question)?;
            if question[..2] != client_id && self.in_flight().insert(key.clone()) {
                break InFlight(self, key);
            }
        };
        let mut response = exchange(&container.sandbox, &question, over_tcp).await.ok()?;
        response[..2].copy_from_slice(&client_id);
        Some(response)
    }

    fn in_flight(&self) -> MutexGuard<'_, HashSet<Key>> {
        self.in_flight.lock().expect("a panic ends the process")
    }
}

/// Whether Docker knows the name, but has no record of that type. Another server would have added its SOA record.
fn is_own_empty_answer(response: &Message) -> bool {
    response.metadata.response_code == ResponseCode::NoError && response.all_sections().next().is_none()
}

async fn exchange(sandbox: &Path, question: &[u8], over_tcp: bool) -> io::Result<Vec<u8>> {
    if over_tcp {
        let socket = open_within(sandbox, TcpSocket::new_v4).await?;
        socket.bind((BYPASS_SOURCE, 0).into())?;
        return upstream::ask_over_tcp(socket.connect(DOCKER_RESOLVER).await?, question).await;
    }
    let socket = open_within(sandbox, || std::net::UdpSocket::bind((BYPASS_SOURCE, 0))).await?;
    socket.set_nonblocking(true)?;
    socket.connect(DOCKER_RESOLVER)?;
    upstream::ask_over_udp(UdpSocket::from_std(socket)?, question).await
}

async fn open_within<T: Send + 'static>(sandbox: &Path, open: fn() -> io::Result<T>) -> io::Result<T> {
    let namespace = namespace::open(sandbox).ok_or(io::ErrorKind::NotFound)?;
    spawn_blocking(move || namespace::within(namespace, open)?).await?
}
