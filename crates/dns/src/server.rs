//! The sockets, over UDP and TCP.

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
    forwarder::Forwarder,
    lookup::View,
    resolv_conf::ResolvConf,
    wire::{read_frame, write_frame},
};

/// A container may ask before its runtime has said which project it is in. The answer waits for that, this long.
const INTRODUCTION: Duration = Duration::from_secs(3);
/// One that is this old and still awaited will not be introduced.
const YOUTH: Duration = Duration::from_secs(30);

/// How many datagrams may wait to be read, and how many more may wait for their answers.
const DATAGRAMS: usize = 4096;
/// How many are started before the socket is read again.
const DATAGRAMS_AT_ONCE: usize = 16;
/// By then the client has asked again.
const QUEUE_DEADLINE: Duration = Duration::from_secs(2);
/// The deadline for answering a question, and over TCP also for sending one and for reading the answer.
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
    /// Waits, so that the port can be bound again at once.
    fn drop(&mut self) {
        self.runtime.block_on(self.tasks.shutdown());
    }
}

struct Shared {
    directory: RwLock<Directory>,
    resolv_conf: ResolvConf,
    forwarder: Forwarder,
    datagrams: Handlers<IpAddr>,
    connections: Handlers<IpAddr>,
}

impl Server {
    /// It does not listen yet.
    pub fn start(resolv_conf: PathBuf) -> io::Result<Self> {
        let shared = Shared {
            directory: RwLock::default(),
            resolv_conf: ResolvConf::new(resolv_conf),
            forwarder: Forwarder::new(),
            datagrams: Handlers::new(DATAGRAMS, STEP_DEADLINE),
            connections: Handlers::new(descriptors::budget(6, 1024), CONNECTION_LIFETIME + 3 * STEP_DEADLINE),
        };
        Ok(Self { shared: shared.into(), runtime: spawn_runtime("dns")? })
    }

    /// Questions wait until it is dropped.
    pub fn directory(&self) -> RwLockWriteGuard<'_, Directory> {
        self.shared.directory.write().expect("a panic ends the process")
    }

    /// Explains which names of some of a node's workloads are not answered, and why. Those that do not run, or that
    /// their runtime has not described yet, are left out.
    pub fn withheld_names<'a>(
        &self,
        node: &NodeName,
        ids: impl IntoIterator<Item = &'a WorkloadId>,
    ) -> Vec<String> {
        let (settings, directory) = (self.shared.resolv_conf.settings(), self.shared.directory());
        let view = View { directory: &directory, host_domains: &settings.domains, project: None };
        (ids.into_iter().filter_map(|id| directory.member(node, id)))
            .filter(|member| !member.is_awaited && member.workload.health != Health::Unwell)
            .flat_map(|member| view.withheld(&member.workload))
            .collect()
    }

    /// Listens at all of the addresses, or at none. The node need not have them yet.
    pub fn listen(&self, addresses: &[IpAddr], port: u16) -> io::Result<Listening> {
        let mut listening = Listening { runtime: self.runtime.clone(), tasks: JoinSet::new() };
        let _runtime = self.runtime.enter();
        for &address in addresses {
            let (address, shared) = (SocketAddr::new(address, port), self.shared.clone());
            let socket = UdpSocket::from_std(bind::udp_freebind(address)?)?;
            let listener = TcpListener::from_std(bind::tcp_freebind(address)?)?;
            listening.tasks.spawn(async move {
                let converse = |stream, slot: Slot<_>| converse(shared.clone(), stream, *slot.client());
                tokio::join!(
                    serve_datagrams(&shared, socket.into()),
                    shared.connections.serve(&listener, converse)
                );
            });
        }
        Ok(listening)
    }
}

async fn serve_datagrams(shared: &Arc<Shared>, socket: Arc<UdpSocket>) {
    let mut queue = DatagramQueue::new(DATAGRAMS, QUEUE_DEADLINE);
    loop {
        if queue.is_empty() {
            _ = socket.readable().await;
        }
        // A stranger gets nothing, not even a refusal that could be reflected at someone.
        queue.fill(|buffer| socket.try_recv_from(buffer), |sender| shared.directory().is_client(sender));
        for _ in 0..DATAGRAMS_AT_ONCE {
            let Some((question, client)) = queue.pop() else { break };
            // A question that is still waiting must not keep the port open.
            let (server, socket) = (shared.clone(), Arc::downgrade(&socket));
            let respond = async move {
                let answer = server.answer(client.ip(), &question, false).await?;
                socket.upgrade()?.send_to(&answer, client).await.ok()
            };
            shared.datagrams.spawn(client.ip(), |_| respond).await;
        }
        yield_now().await;
    }
}

async fn converse(shared: Arc<Shared>, mut stream: TcpStream, client: IpAddr) -> Option<()> {
    let opened = Instant::now();
    while shared.directory().is_client(client) && opened.elapsed() < CONNECTION_LIFETIME {
        let question = timeout(STEP_DEADLINE, read_frame(&mut stream)).await.ok()?.ok()?;
        let answer = shared.answer(client, &question, true).await?;
        timeout(STEP_DEADLINE, write_frame(&mut stream, &answer)).await.ok()?.ok()?;
        // A client that sends its questions without a pause must take turns with the others.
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
        let deadline = Instant::now() + INTRODUCTION;
        let is_awaited = |member: &Member| {
            member.is_awaited && member.workload.created > (SystemTime::now() - YOUTH).into()
        };
        while self.directory().member_at(client).is_some_and(is_awaited) && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        let settings = self.resolv_conf.settings();
        let verdict = answer::answer(&self.directory(), &settings.domains, client, &request);
        let reply = match verdict {
            Verdict::Reply(reply) => reply,
            Verdict::Forward => {
                // The host may list the cluster's name servers too.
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
