//! The entry point of every call: authenticates the caller, authorizes the request and dispatches it.

use std::sync::Arc;

use selvedge_model::{NodeName, ServiceName, words::abridged};
use selvedge_protocol::{
    ChunkResponse, ControlService, Position, Role,
    call::{
        ApplyAndPrune, ApplyWithAllowLists, Await, Barrier, ConnectedNodes, GetDrainReport, NodeView, Read,
        Refusal, Request, View,
    },
    chunk, feed, listener,
    record::{Key, NODES, NodeRecord, SERVICES, ServiceRecord},
    wire::{Chunk, WatchRequest},
};
use serde::{Serialize, de::IgnoredAny};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

use crate::{
    admin, apply, backups, bootstrap,
    caller::Caller,
    claims::Totals,
    clients::{Peer, request_limits},
    drains, nodes,
    options::Options,
    prune::Prune,
    state::{State, blocking},
    state_files::{self, SavedFiles},
    store::Store,
    tokens,
    transaction::{Result, failed},
    watch::NodeWatch,
    workloads,
};

/// The server's request handling, without a listening socket. Simulations call it directly.
pub struct Control(pub(crate) Arc<State>);

fn peer<T>(request: &tonic::Request<T>) -> Peer {
    listener::peer_certificate(request).map(|certificate| Peer::of(&certificate)).unwrap_or_default()
}

#[tonic::async_trait]
impl ControlService for Control {
    async fn call(&self, request: tonic::Request<Streaming<Chunk>>) -> tonic::Result<ChunkResponse> {
        let peer = peer(&request);
        let quotas = &self.0.quotas;
        let valid_role = peer.valid_role(&self.0.revocations()).cloned();
        let call_permit = match &valid_role {
            Some(Role::Node(_, key)) => Some(quotas.node_calls.take(*key).await?),
            _ => None,
        };
        let request = chunk::request(request, request_limits(valid_role.as_ref())).await?;
        let work_permit = match valid_role {
            None => Some(quotas.anonymous_calls.take(()).await?),
            Some(_) => None,
        };
        // Work on a blocking thread cannot be cancelled, so a separate task holds the permits even if the caller
        // disconnects.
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
    /// Opens the store, and bootstraps a cluster if the store is new. `port` is the port that the server listens on.
    pub fn open(options: &Options, port: u16) -> anyhow::Result<Self> {
        selvedge_files::create_directory(&options.state_dir, 0o700)?;
        let directory = &options.state_dir;
        let location = &options.store;
        let store = Store::open(location, || state_files::check_no_earlier_cluster(directory, location))?;
        let (network, authority) = bootstrap::bootstrap_or_load(&store, options)?;
        let saved = SavedFiles::load(directory, authority.fingerprint(), &format!("the store {location}"))?;
        let state = State::new(store, directory, network, authority, port);
        if let Some(revocations) = saved.revocations {
            state.revocations().merge(revocations);
        }
        state_files::enforce_revocations(&state)?;
        Ok(Self(Arc::new(state)))
    }

    /// Starts a watch that sends every update after the position `held`.
    pub async fn subscribe(
        &self,
        role: Option<Role>,
        held: Option<Position>,
    ) -> Result<ReceiverStream<tonic::Result<Chunk>>> {
        let Some(Role::Node(name, key)) = role else {
            return Err(Refusal::Denied("only a node can watch".into()));
        };
        let state = self.0.clone();
        let caller = Caller { name, key };
        caller.check_not_removed(&state)?;
        let permit = state.quotas.node_watches.take(key).await?;
        let member = caller.clone();
        blocking(&state, move |state| check_member(state, member)).await?;
        Ok(feed::stream(NodeWatch::new(state, caller), held, permit))
    }

    /// Handles a JSON request and returns a JSON reply. The caller is in this process, and is trusted to have
    /// `role`.
    pub async fn handle(&self, role: Option<Role>, request: bytes::Bytes) -> Result<Vec<u8>> {
        self.handle_peer(Peer { role, admin_id: None }, request).await
    }

    async fn handle_peer(&self, peer: Peer, request: bytes::Bytes) -> Result<Vec<u8>> {
        let state = &self.0;
        let admin = peer.role == Some(Role::Admin);
        let (request, node) = blocking(state, move |state| authenticate(state, peer, &request)).await?;
        let known = admin || node.is_some();
        match (request, node) {
            (Request::Ready(_), _) if known => encode(Ok(())),
            (Request::Preview(call), _) => encode(nodes::preview(state, call)),
            (Request::Join(join), _) => self.run(|state| nodes::join(state, join)).await,

            (Request::Announce(call), Some(node)) => {
                self.run(move |state| nodes::announce(state, &node, call)).await
            }
            (Request::AnnounceKey(call), Some(node)) => {
                self.run(move |state| nodes::announce_key(state, &node, call)).await
            }
            (Request::Report(call), Some(node)) => {
                self.run(move |state| workloads::report(state, &node, call)).await
            }
            (Request::Progress(progress), Some(node)) => {
                state.presence.set_progress(&node.name, progress);
                encode(Ok(()))
            }

            (Request::Read(call), _) if known => self.run(|state| read(state, call)).await,
            (Request::Await(Await { position }), _) if known => encode(self.barrier(position).await),

            (Request::Apply(call) | Request::ApplyWithAllowLists(ApplyWithAllowLists(call)), _) if admin => {
                self.run(|state| apply::apply(state, call, None)).await
            }
            (Request::ApplyAndPrune(ApplyAndPrune { apply, limit }), _) if admin => {
                self.run(move |state| apply::apply(state, apply, Some(Prune { limit }))).await
            }
            (Request::DeleteServices(call), _) if admin => self.run(|state| apply::delete(state, call)).await,
            (Request::DeleteNodes(call), _) if admin => self.revoke(|state| nodes::delete(state, call)).await,
            (Request::ShowToken(call), _) if admin => self.revoke(|state| tokens::show(state, call)).await,
            (Request::RotateAdmin(_), _) if admin => self.revoke(admin::rotate).await,
            (Request::Backup(_), _) if admin => self.run(backups::dump).await,
            (Request::ConnectedNodes(ConnectedNodes { after }), _) if admin => {
                encode(Ok(state.presence.connected_nodes(after).await))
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

    /// Runs work that may revoke credentials. The state directory is updated before the caller gets the reply.
    async fn revoke<T: Serialize>(
        &self,
        work: impl FnOnce(&State) -> Result<T> + Send + 'static,
    ) -> Result<Vec<u8>> {
        self.run(|state| work(state).inspect(|_| state_files::update(state))).await
    }

    async fn barrier(&self, position: Position) -> Result<Barrier> {
        let (members, now) = blocking(&self.0, |state| {
            state.store.transact(|transaction| transaction.list::<IgnoredAny>(NODES))
        })
        .await?;
        if position.store != now.store || position.revision > now.revision {
            return Err(Refusal::Denied("the server's store was replaced in the meantime".into()));
        }
        // The server may have restarted since `position`, and nodes report positions in its current run.
        let members = members.into_iter().map(|(name, _)| NodeName::new(name)).collect();
        let barrier = self.0.presence.barrier(members, Position { revision: position.revision, ..now }).await;
        Ok(Barrier { position: Some(now), ..barrier })
    }
}

/// Parses a complete request, and checks that the peer's credentials are still valid. Also returns the peer if it is
/// a member node.
fn authenticate(state: &State, peer: Peer, request: &[u8]) -> Result<(Request, Option<Caller>)> {
    let request = serde_json::from_slice(request).map_err(|error| {
        let reason = abridged(&error.to_string());
        Refusal::Denied(format!(
            "the server does not understand the request; is it an older release? {reason}"
        ))
    })?;
    // Another server may have acknowledged a write, so the store is refreshed first. If etcd is unreachable, only
    // `Read` may use stale records.
    if !matches!(request, Request::Progress(_) | Request::ConnectedNodes(_) | Request::GetDrainReport(_))
        && let Err(reason) = state.store.refresh()
        && !matches!(request, Request::Read(_))
    {
        return Err(Refusal::Failed(format!("{reason:#}")));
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
                        .map(|record| record.map(|record| (name.to_string(), record)))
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
