//! Serves the mesh endpoint. It changes nothing, and answers only the gateway addresses of the cluster's nodes.

use std::{net::IpAddr, sync::Arc, time::Duration};

use hyper::{Response, StatusCode};
use selvedge_api::mesh::{IN_SYNC, Members, PATHS, Path, RELAY, fetch_paths};
use selvedge_listener::{Handlers, Slot, bind, descriptors, http};
use selvedge_model::{MESH_PORT, NodeName};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, watch},
    task::spawn_blocking,
    time::sleep,
};

use super::measure::measure;

/// For a whole request, which may have to be relayed to another node.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Server {
    members: watch::Receiver<Option<Members>>,
    /// Held during a measurement, so that many requests at once cannot flood the network with pings.
    measuring: Arc<Mutex<()>>,
}

pub async fn serve(address: IpAddr, members: watch::Receiver<Option<Members>>) {
    let (server, listener) = (Server { members, measuring: Arc::default() }, listen(address).await);
    let handlers = Handlers::new(descriptors::budget(2, 64), REQUEST_TIMEOUT);
    handlers.serve(&listener, |stream, slot| server.clone().handle_connection(stream, slot)).await;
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
    async fn handle_connection(self, stream: TcpStream, slot: Slot<IpAddr>) {
        let is_member =
            |members: &Members| members.iter().any(|(_, member)| member.gateways.contains(slot.client()));
        if self.members.borrow().as_ref().is_some_and(is_member) {
            http::serve_request(stream, |target| self.respond(target.to_owned())).await;
        }
    }

    async fn respond(&self, target: String) -> hyper::http::Result<Response<String>> {
        if target == IN_SYNC {
            let is_in_sync = self.members.borrow().as_ref().is_some_and(|members| !members.is_stale);
            return Response::builder().body(is_in_sync.to_string());
        }
        let paths = self.paths(&target).await;
        match paths.and_then(|paths| serde_json::to_string(&paths).map_err(|error| error.to_string())) {
            Ok(json) => Response::builder().body(json),
            Err(error) => Response::builder().status(StatusCode::SERVICE_UNAVAILABLE).body(error),
        }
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
