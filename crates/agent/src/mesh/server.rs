//! Serves the mesh endpoint. It changes nothing, and answers only the gateway addresses of the cluster's nodes.

use std::{net::IpAddr, sync::Arc, time::Duration};

use hyper::{Response, StatusCode};
use selvedge_api::{
    flows::{FlowQuery, FlowReport},
    mesh::{FLOWS, IN_SYNC, Members, PATHS, PROBE, Path, RELAY, VOUCH, fetch_paths, is_vouched_for},
};
use selvedge_listener::{Handlers, Slot, bind, descriptors, http};
use selvedge_model::{MESH_PORT, NodeName, Timestamp};
use serde::Serialize;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, watch},
    task::spawn_blocking,
    time::sleep,
};

use super::measure::measure;
use crate::{
    flows::Collector,
    probe::{Via, probe_all},
};

/// For a whole request, which may have to be relayed to another node.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Server {
    members: watch::Receiver<Option<Members>>,
    /// Held during a measurement, so that many requests at once cannot flood the network with pings.
    measuring: Arc<Mutex<()>>,
    flows: Collector,
    handlers: Handlers<IpAddr>,
}

/// Retries while another program has the port.
async fn listen(address: IpAddr) -> TcpListener {
    let mut has_warned = false;
    loop {
        match bind::tcp_freebind((address, MESH_PORT).into()).and_then(TcpListener::from_std) {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(
                    "cannot listen on TCP port {MESH_PORT} of {address} for `selvedge mesh`: {error}"
                )
            }
            Err(_) => {}
        }
        sleep(BIND_RETRY_INTERVAL).await;
    }
}

impl Server {
    pub fn new(members: watch::Receiver<Option<Members>>, flows: Collector) -> Self {
        let handlers = Handlers::new(descriptors::budget(2, 64), REQUEST_TIMEOUT);
        Self { members, measuring: Arc::default(), flows, handlers }
    }

    pub async fn serve(self, address: IpAddr) {
        let listener = listen(address).await;
        self.handlers.serve(&listener, |stream, slot| self.clone().handle_connection(stream, slot)).await;
    }

    async fn handle_connection(self, stream: TcpStream, slot: Slot<IpAddr>) {
        let client = self
            .members
            .borrow()
            .iter()
            .flat_map(Members::iter)
            .find_map(|(node, member)| member.gateways.contains(slot.client()).then(|| node.clone()));
        if let Some(client) = client {
            http::serve_request(stream, |target| self.respond(&client, target.to_owned())).await;
        }
    }

    async fn respond(&self, client: &NodeName, target: String) -> hyper::http::Result<Response<String>> {
        if target == IN_SYNC {
            json(Ok(self.members.borrow().as_ref().is_some_and(|members| !members.is_stale)))
        } else if let Some(token) = target.strip_prefix(VOUCH) {
            json(Ok(self.flows.has_issued(token)))
        } else if let Some(rest) = target.strip_prefix(FLOWS) {
            json(self.flows(client, rest).await)
        } else if let Some(address) = target.strip_prefix(PROBE) {
            json(self.probe(client, address).await)
        } else {
            json(self.paths(&target).await)
        }
    }

    async fn flows(&self, client: &NodeName, request: &str) -> Result<FlowReport, String> {
        let (token, after) = request.split_once('/').unwrap_or((request, ""));
        let members = self.members.borrow().clone().ok_or("it has left the overlay")?;
        if !is_vouched_for(&members, client, token).await {
            return Err("the agent of the asking node does not confirm that root is asking".into());
        }
        let (flows, query) = (self.flows.clone(), FlowQuery { after: after.parse().ok().map(Timestamp) });
        let report = spawn_blocking(move || flows.report(query)).await.map_err(|error| error.to_string())?;
        report.map_err(|error| format!("{error:#}"))
    }

    async fn probe(&self, client: &NodeName, address: &str) -> Result<bool, String> {
        let to: IpAddr = address.parse().map_err(|_| "that is no address")?;
        let is_clients = |members: &&Members| {
            members
                .peers
                .get(client)
                .is_some_and(|peer| peer.subnets.iter().any(|subnet| subnet.contains(to)))
        };
        let from =
            self.members.borrow().as_ref().filter(is_clients).and_then(|members| members.source_for(to));
        let from = from.ok_or("that address is not in the asking node's subnets")?;
        let probed = spawn_blocking(move || {
            let mut is_answered = false;
            probe_all(&[(Via::Address(from), to)], |_, reply| {
                is_answered = reply.is_some_and(|reply| !reply.is_reset)
            });
            is_answered
        });
        probed.await.map_err(|error| error.to_string())
    }

    async fn paths(&self, target: &str) -> Result<Vec<Path>, String> {
        let members = self.members.borrow().clone().ok_or("it has left the overlay")?;
        if target.strip_prefix(PATHS) == Some(members.node.as_str()) {
            // The thread cannot be cancelled, so it holds the lock itself.
            let measuring = self.measuring.clone().lock_owned().await;
            let measured = spawn_blocking(move || {
                let _measuring = measuring;
                measure(&members)
            });
            measured
                .await
                .map_err(|error| error.to_string())?
                .map_err(|error| format!("it cannot send ICMP: {error}"))
        } else if let Some(peer) = target.strip_prefix(RELAY).map(NodeName::new) {
            fetch_paths(&members, &peer, &peer).await.map_err(|error| error.to_string())?
        } else {
            Err(format!("node {:?} answers at its address", members.node.as_str()))
        }
    }
}

fn json(result: Result<impl Serialize, String>) -> hyper::http::Result<Response<String>> {
    match result.and_then(|value| serde_json::to_string(&value).map_err(|error| error.to_string())) {
        Ok(json) => Response::builder().body(json),
        Err(error) => Response::builder().status(StatusCode::SERVICE_UNAVAILABLE).body(error),
    }
}
