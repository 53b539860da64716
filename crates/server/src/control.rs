//! The one door to the server: who is calling, and whether they may.

use std::sync::Arc;

use selvedge_model::{NodeName, ServiceName, words::abridged};
use selvedge_protocol::{
    ChunkResponse, ControlService, Position, Role,
    call::{Await, Barrier, ConnectedNodes, GetDrainReport, NodeView, Read, Refusal, Request, View},
    chunk, feed, listener,
    record::{Key, NODES, NodeRecord, SERVICES, ServiceRecord},
    wire::{Chunk, WatchRequest},
};
use serde::{Serialize, de::IgnoredAny};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

use crate::{
    admin, apply, backups, bootstrap,
    claims::Totals,
    clients::{Peer, allowance},
    drains,
    nodes::{self, Caller},
    options::Options,
    state::{State, blocking},
    state_files::{self, Remembered},
    store::Store,
    tokens,
    transaction::{Result, failed},
    watch::NodeWatch,
    workloads,
};

/// A server without its network.
pub struct Control(pub(crate) Arc<State>);

fn peer<T>(request: &tonic::Request<T>) -> Peer {
    listener::peer_certificate(request).map(|certificate| Peer::of(&certificate)).unwrap_or_default()
}

#[tonic::async_trait]
impl ControlService for Control {
    async fn call(&self, request: tonic::Request<Streaming<Chunk>>) -> tonic::Result<ChunkResponse> {
        let (peer, quotas) = (peer(&request), &self.0.quotas);
        let standing = peer.standing(&self.0.revocations()).cloned();
        let call_permit = match &standing {
            Some(Role::Node(_, key)) => Some(quotas.node_calls.take(*key).await?),
            _ => None,
        };
        let request = chunk::request(request, allowance(standing.as_ref())).await?;
        let work_permit = match standing {
            None => Some(quotas.anonymous_calls.take(()).await?),
            Some(_) => None,
        };
        // Work on another thread cannot be cancelled, so the permits must outlast a caller that hangs up.
        let control = Self(self.0.clone());
        let work = tokio::spawn(async move {
            let reply = control.handle_peer(peer, request).await;
            drop(work_permit);
            (reply, call_permit)
        });
        let (reply, call_permit) = work.await.map_err(|error| failed(error.into()))?;
        let reply = reply.or_else(|refusal| encode::<()>(Err(refusal)));
        let reply = reply.map_err(|refusal| Status::internal(refusal.to_string()))?;
        Ok(chunk::reply_holding(reply, call_permit))
    }

    async fn watch(&self, request: tonic::Request<WatchRequest>) -> tonic::Result<ChunkResponse> {
        let chunks = self.subscribe(peer(&request).role, request.into_inner().position).await?;
        Ok(Response::new(Box::pin(chunks)))
    }
}

impl Control {
    /// Founds a cluster if the store is new. Other servers of the store are told to call at `port`.
    pub fn open(options: &Options, port: u16) -> anyhow::Result<Self> {
        selvedge_files::create_directory(&options.state_dir, 0o700)?;
        let (directory, location) = (&options.state_dir, &options.store);
        let store = Store::open(location, || state_files::check_no_cluster_was_here(directory, location))?;
        let (network, authority) = bootstrap::found_or_load(&store, options)?;
        let remembered =
            Remembered::load(directory, authority.fingerprint(), &format!("the store {location}"))?;
        let state = State::new(store, directory, network, authority, port);
        if let Some(revocations) = remembered.revocations {
            state.revocations().merge(revocations);
        }
        state_files::enforce_revocations(&state)?;
        Ok(Self(Arc::new(state)))
    }

    /// What follows the position that a node has `held`, for as long as it listens.
    pub async fn subscribe(
        &self,
        role: Option<Role>,
        held: Option<Position>,
    ) -> Result<ReceiverStream<tonic::Result<Chunk>>> {
        let Some(Role::Node(name, key)) = role else {
            return Err(Refusal::Denied("only a node can watch".into()));
        };
        let (state, caller) = (self.0.clone(), Caller { name, key });
        caller.check_not_removed(&state)?;
        let (permit, member) = (state.quotas.node_watches.take(key).await?, caller.clone());
        blocking(&state, move |state| check_member(state, member)).await?;
        Ok(feed::stream(NodeWatch::new(state, caller), held, permit))
    }

    /// Both the request and the reply are JSON. The caller is in this process, and is trusted to have the `role`.
    pub async fn handle(&self, role: Option<Role>, request: bytes::Bytes) -> Result<Vec<u8>> {
        self.handle_peer(Peer { role, admin_id: None }, request).await
    }

    async fn handle_peer(&self, peer: Peer, request: bytes::Bytes) -> Result<Vec<u8>> {
        let (state, admin) = (&self.0, peer.role == Some(Role::Admin));
        let (request, node) = blocking(state, move |state| authenticate(state, peer, &request)).await?;
        let known = admin || node.is_some();
        match (request, node) {
            (Request::Ready(_), _) if known => encode(Ok(())),
            (Request::Preview(call), _) => encode(nodes::preview(state, call)),
            (Request::Join(join), _) => self.run(|state| nodes::join(state, join)).await,

            (Request::Announce(call), Some(node)) => {
                self.run(move |state| nodes::announce(state, &node, call)).await
            }
            (Request::Report(call), Some(node)) => {
                self.run(move |state| workloads::report(state, &node, call)).await
            }
            (Request::Progress(progress), Some(node)) => {
                state.presence.note(&node.name, progress);
                encode(Ok(()))
            }

            (Request::Read(call), _) if known => self.run(|state| read(state, call)).await,
            (Request::Await(Await { position }), _) if known => encode(self.barrier(position).await),

            (Request::Apply(call), _) if admin => self.run(|state| apply::apply(state, call)).await,
            (Request::DeleteServices(call), _) if admin => self.run(|state| apply::delete(state, call)).await,
            (Request::DeleteNodes(call), _) if admin => self.revoke(|state| nodes::delete(state, call)).await,
            (Request::ShowToken(call), _) if admin => self.revoke(|state| tokens::show(state, call)).await,
            (Request::RotateAdmin(_), _) if admin => self.revoke(admin::rotate).await,
            (Request::Backup(_), _) if admin => self.run(backups::dump).await,
            (Request::ConnectedNodes(ConnectedNodes { after }), _) if admin => {
                encode(Ok(state.presence.attendees(after).await))
            }
            (Request::Drain(call), node) if known => {
                self.run(move |state| drains::drain(state, node.as_ref(), call)).await
            }
            (Request::DrainNode(call), node) if known => {
                self.run(move |state| drains::drain_node(state, node.as_ref(), call)).await
            }
            (Request::CountConnections(call), node) if known => {
                self.run(move |state| drains::count(state, node.as_ref(), call)).await
            }
            (Request::GetDrainReport(GetDrainReport { node }), _) if known => encode(Ok(state
                .presence
                .progress(&node)
                .map(|progress| progress.drain_report.unwrap_or_default()))),

            (_, Some(_)) => Err(Refusal::Denied(
                "a node's credentials can only read, and drain what is its own; \
                 run this on the server, or give --credentials a copy of its admin.json"
                    .into(),
            )),
            (_, None) => Err(Refusal::Denied("these credentials do not allow that".into())),
        }
    }

    async fn run<T: Serialize>(
        &self,
        work: impl FnOnce(&State) -> Result<T> + Send + 'static,
    ) -> Result<Vec<u8>> {
        blocking(&self.0, |state| encode(work(state))).await
    }

    /// For work that may revoke something. The state directory has that before the caller hears of it.
    async fn revoke<T: Serialize>(
        &self,
        work: impl FnOnce(&State) -> Result<T> + Send + 'static,
    ) -> Result<Vec<u8>> {
        self.run(|state| work(state).inspect(|_| state_files::update(state))).await
    }

    async fn barrier(&self, position: Position) -> Result<Barrier> {
        let (members, now) =
            blocking(&self.0, |state| state.store.transact(|t| t.list::<IgnoredAny>(NODES))).await?;
        if position.store != now.store || position.revision > now.revision {
            return Err(Refusal::Denied("the server's store was replaced in the meantime".into()));
        }
        // The server may have restarted since, and nodes report in terms of its present run.
        let members = members.into_iter().map(|(name, _)| NodeName::new(name)).collect();
        let barrier = self.0.presence.barrier(members, Position { revision: position.revision, ..now }).await;
        Ok(Barrier { position: Some(now), ..barrier })
    }
}

/// Parses a request that has arrived in full, and checks that the peer's credentials still count. Returns the peer if it is
/// a member node.
fn authenticate(state: &State, peer: Peer, request: &[u8]) -> Result<(Request, Option<Caller>)> {
    let request = serde_json::from_slice(request).map_err(|error| {
        let why = abridged(&error.to_string());
        Refusal::Denied(format!("the server does not understand the request; is it an older release? {why}"))
    })?;
    // Another server may have acknowledged something. If etcd is away, what was last read will do only for a look.
    if !matches!(request, Request::Progress(_) | Request::ConnectedNodes(_) | Request::GetDrainReport(_))
        && let Err(why) = state.store.refresh()
        && !matches!(request, Request::Read(_))
    {
        return Err(Refusal::Failed(format!("{why:#}")));
    }
    if let Some(id) = &peer.admin_id {
        admin::check(state, id)?;
    }
    let node = match peer.role {
        Some(Role::Node(name, key)) if !matches!(request, Request::Join(_)) => {
            Some(check_member(state, Caller { name, key })?)
        }
        _ => None,
    };
    Ok((request, node))
}

fn check_member(state: &State, caller: Caller) -> Result<Caller> {
    caller.check_not_removed(state)?;
    state.store.transact(|transaction| caller.record(transaction)).map(|_| caller)
}

fn read(state: &State, Read { services: names }: Read) -> Result<View> {
    let (parts, position) = state.store.transact(|transaction| {
        let services: Vec<(String, ServiceRecord)> = match &names {
            None => transaction.list(SERVICES)?,
            Some(names) => {
                let get = |name: &ServiceName| {
                    transaction
                        .get(Key::Service(name.clone()))
                        .map(|record| record.map(|r| (name.to_string(), r)))
                        .transpose()
                };
                names.iter().filter_map(get).collect::<Result<_>>()?
            }
        };
        Ok((
            transaction.list::<NodeRecord>(NODES)?,
            Totals::read(transaction)?,
            services,
            workloads::all(transaction)?,
        ))
    })?;
    let (nodes, totals, services, workloads) = parts;
    let nodes = nodes.into_iter().map(|(name, NodeRecord { node, draining, .. })| {
        let name = NodeName::new(name);
        let progress = state.presence.progress(&name);
        (name, NodeView { node, draining, progress })
    });
    let services = services.into_iter().map(|(name, record)| (ServiceName::new(name), record.spec)).collect();
    Ok(View {
        position,
        network: state.network.clone(),
        nodes: nodes.collect(),
        service_count: totals.services,
        services,
        workloads,
    })
}

fn encode<T: Serialize>(reply: Result<T>) -> Result<Vec<u8>> {
    serde_json::to_vec(&reply).map_err(|error| failed(error.into()))
}
