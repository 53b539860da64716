//! Serves DNS over UDP and TCP.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard},
    time::{Duration, Instant, SystemTime},
};

use hickory_proto::op::ResponseCode;
use selvedge_listener::{DatagramQueue, Handlers, Slot, bind, descriptors, spawn_runtime};
use selvedge_model::{Health, NodeName, WorkloadId};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    runtime::Handle,
    task::{JoinSet, yield_now},
    time::{sleep, timeout},
};

use crate::{
    answer::{self, Verdict},
    directory::{Directory, Member},
    docker_resolver::{DockerClient, DockerResolver, Lookup},
    forwarder::Forwarder,
    resolv_conf::ResolvConf,
    visibility::View,
    wire::{read_frame, write_frame},
};

/// A container may send a query before its runtime has reported its Compose project. The response waits this long
/// for that report.
const PROJECT_WAIT: Duration = Duration::from_secs(3);
/// Queries from a container that is older than this do not wait, because its project will never be reported.
const MAX_AGE_FOR_PROJECT_WAIT: Duration = Duration::from_secs(30);

/// How many datagrams may wait in the queue, and how many more may be in progress.
const MAX_DATAGRAMS: usize = 4096;
/// How many queued queries are started before the socket is read again.
const DATAGRAM_BATCH: usize = 16;
/// A query that has been queued for this long is dropped, because the client has already retried.
const QUEUE_DEADLINE: Duration = Duration::from_secs(2);
/// The deadline for responding to a query. Over TCP it also applies to receiving the query and to sending the
/// response.
const STEP_DEADLINE: Duration = Duration::from_secs(10);
/// A connection that is this old is closed after its next answer.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(120);

pub struct Server {
    shared: Arc<Shared>,
    runtime: Handle,
}

/// Open sockets. Dropping it closes them.
pub struct Listening {
    runtime: Handle,
    tasks: JoinSet<()>,
}

impl Drop for Listening {
    /// Waits until the sockets are closed, so that the port can be bound again at once.
    fn drop(&mut self) {
        self.runtime.block_on(self.tasks.shutdown());
    }
}

struct Shared {
    directory: RwLock<Directory>,
    resolv_conf: ResolvConf,
    forwarder: Forwarder,
    docker: DockerResolver,
    datagrams: Handlers<IpAddr>,
    connections: Handlers<IpAddr>,
}

impl Server {
    /// Starts the server's thread. Call [`listen`](Self::listen) to open sockets.
    pub fn start(resolv_conf: PathBuf) -> io::Result<Self> {
        let shared = Shared {
            directory: RwLock::default(),
            resolv_conf: ResolvConf::new(resolv_conf),
            forwarder: Forwarder::new(),
            docker: DockerResolver::new(),
            datagrams: Handlers::new(MAX_DATAGRAMS, STEP_DEADLINE),
            connections: Handlers::new(descriptors::budget(6, 1024), CONNECTION_LIFETIME + 3 * STEP_DEADLINE),
        };
        Ok(Self { shared: shared.into(), runtime: spawn_runtime("dns")? })
    }

    /// Locks the directory for writing. Queries wait until the guard is dropped.
    pub fn directory(&self) -> RwLockWriteGuard<'_, Directory> {
        self.shared.directory.write().expect("a panic ends the process")
    }

    /// Explains which names of the given workloads are withheld, and why. It skips workloads that are not running,
    /// or that their runtime has not described yet.
    pub fn withheld_names<'a>(
        &self,
        node: &NodeName,
        ids: impl IntoIterator<Item = &'a WorkloadId>,
    ) -> Vec<String> {
        let settings = self.shared.resolv_conf.settings();
        let directory = self.shared.directory();
        let view =
            View { directory: &directory, host_domains: &settings.domains, project: None, networks: None };
        (ids.into_iter().filter_map(|id| directory.member(node, id)))
            .filter(|member| !member.is_awaited && member.workload.health != Health::Unhealthy)
            .flat_map(|member| view.withheld(&member.workload))
            .collect()
    }

    /// Listens at all of the addresses, or at none. The node need not have them yet.
    pub fn listen(&self, addresses: &[IpAddr], port: u16) -> io::Result<Listening> {
        let mut listening = Listening { runtime: self.runtime.clone(), tasks: JoinSet::new() };
        let _runtime = self.runtime.enter();
        for &address in addresses {
            let address = SocketAddr::new(address, port);
            let shared = self.shared.clone();
            let socket = UdpSocket::from_std(bind::udp_freebind(address)?)?;
            let listener = TcpListener::from_std(bind::tcp_freebind(address)?)?;
            listening.tasks.spawn(async move {
                let serve_connection =
                    |stream, slot: Slot<_>| serve_connection(shared.clone(), stream, *slot.client());
                tokio::join!(
                    serve_datagrams(&shared, socket.into()),
                    shared.connections.serve(&listener, serve_connection)
                );
            });
        }
        Ok(listening)
    }
}

async fn serve_datagrams(shared: &Arc<Shared>, socket: Arc<UdpSocket>) {
    let mut queue = DatagramQueue::new(MAX_DATAGRAMS, QUEUE_DEADLINE);
    loop {
        if queue.is_empty() {
            _ = socket.readable().await;
        }
        // A sender outside the cluster gets no response, not even a refusal that could be used for reflection.
        queue.fill(|buffer| socket.try_recv_from(buffer), |sender| shared.directory().is_client(sender));
        for _ in 0..DATAGRAM_BATCH {
            let Some((question, client)) = queue.pop() else { break };
            // A query that is still in progress must not keep the port open.
            let server = shared.clone();
            let socket = Arc::downgrade(&socket);
            let respond = async move {
                let answer = server.answer(client.ip(), &question, false).await?;
                socket.upgrade()?.send_to(&answer, client).await.ok()
            };
            shared.datagrams.spawn(client.ip(), |_| respond).await;
        }
        yield_now().await;
    }
}

async fn serve_connection(shared: Arc<Shared>, mut stream: TcpStream, client: IpAddr) -> Option<()> {
    let opened = Instant::now();
    while shared.directory().is_client(client) && opened.elapsed() < CONNECTION_LIFETIME {
        let question = timeout(STEP_DEADLINE, read_frame(&mut stream)).await.ok()?.ok()?;
        let answer = shared.answer(client, &question, true).await?;
        timeout(STEP_DEADLINE, write_frame(&mut stream, &answer)).await.ok()?.ok()?;
        // A client that pipelines queries must take turns with the others.
        yield_now().await;
    }
    None
}

impl Shared {
    fn directory(&self) -> RwLockReadGuard<'_, Directory> {
        self.directory.read().expect("a panic ends the process")
    }

    async fn answer(&self, client: IpAddr, question: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
        let request = answer::parse(question)?;
        let deadline = Instant::now() + PROJECT_WAIT;
        let is_awaited = |member: &Member| {
            member.is_awaited
                && member.workload.created > (SystemTime::now() - MAX_AGE_FOR_PROJECT_WAIT).into()
        };
        while self.directory().member_at(client).is_some_and(is_awaited) && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        let settings = self.resolv_conf.settings();
        let verdict = answer::answer(&self.directory(), &settings.domains, client, &request);
        let container = self.directory().local.clients.get(&client).cloned();
        let may_ask_docker = |container: &Arc<DockerClient>| match verdict {
            Verdict::Reply(_) => false,
            // Docker would answer with another project's container, or pass the query on to the outside.
            Verdict::Withhold => request.queries.iter().all(|query| container.has_foreign_name(query.name())),
            Verdict::Forward => true,
        };
        if let Some(container) = &container.filter(may_ask_docker) {
            let ranges = self.directory().network.as_ref().map(|network| network.workloads.clone());
            let workload_ranges = &ranges.unwrap_or_default();
            let lookup = Lookup { client, container, question, request: &request, over_tcp, workload_ranges };
            if let Some(response) = self.docker.resolve(lookup).await {
                return Some(response);
            }
        }
        let reply = match verdict {
            Verdict::Reply(reply) => reply,
            Verdict::Withhold => answer::reply(&request, ResponseCode::NXDomain),
            Verdict::Forward => {
                // The host's resolv.conf may list the cluster's own name servers, and forwarding to them would loop.
                let mut resolvers = settings.resolvers.clone();
                for own in self.directory().network.iter().flat_map(|network| network.name_servers()) {
                    resolvers.retain(|resolver| resolver.ip() != own);
                }
                match self.forwarder.forward(client, question, &request, over_tcp, resolvers).await {
                    None => answer::reply(&request, ResponseCode::ServFail),
                    forwarded => return forwarded,
                }
            }
        };
        answer::encode(&reply, &request, over_tcp)
    }
}
