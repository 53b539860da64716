//! Docker's network and IPAM driver. dockerd posts JSON requests to a socket in its plugin directory.
//!
//! The socket file is left in place when the agent exits. dockerd then retries each call for 30 seconds, so no call
//! fails during an agent restart.

mod addresses;
mod endpoints;
mod networks;

use std::{
    collections::HashMap,
    convert::Infallible,
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Response, StatusCode, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use selvedge_listener::{Handlers, Slot, descriptors};
use selvedge_model::{Network, Subnet, WorkloadId};
use selvedge_workloads::{Attached, Failure, Reply, Request, socket};
use serde_json::{Value, json};
use tokio::{
    net::UnixListener,
    sync::{Mutex, watch},
    time::timeout,
};

use self::{addresses::Reserved, networks::KnownNetworks};
use crate::{DRIVER, Inspector, Starting, watcher::Inventory};

/// How long a call waits for the node to become ready. dockerd gives up after 30 seconds.
const READY_TIMEOUT: Duration = Duration::from_secs(20);
/// The deadline for a whole call. It is longer than dockerd's own timeout.
const DEADLINE: Duration = Duration::from_secs(60);
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// The cluster's network settings, and the subnets that are assigned to this node.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeNetwork {
    pub network: Network,
    pub subnets: Vec<Subnet>,
}

/// Passes a request to the agent. Resolves to None if the agent is shutting down.
pub type RequestHandler =
    Box<dyn Fn(Request) -> Pin<Box<dyn Future<Output = Option<Reply>> + Send>> + Send + Sync>;

/// Tells the agent which container a workload belongs to. The agent must know that before it handles its next request.
pub type StartHandler = Box<dyn Fn(WorkloadId, Starting) + Send + Sync>;

pub struct Driver {
    inspector: Arc<Inspector>,
    inventory: watch::Receiver<Inventory>,
    on_start: StartHandler,
    handler: RequestHandler,
    /// An error gives the reason why the node does not accept workloads.
    node_network: watch::Receiver<Result<NodeNetwork, String>>,
    /// By the endpoint's MAC, which is all that links Docker's calls for it.
    reserved: Mutex<HashMap<String, Reserved>>,
    networks: Mutex<KnownNetworks>,
}

pub fn path(plugin_dir: &Path) -> PathBuf {
    plugin_dir.join(format!("{DRIVER}.sock"))
}

impl Driver {
    /// The names of Docker's networks are kept in the file `networks`.
    pub fn new(
        networks: PathBuf,
        inspector: Arc<Inspector>,
        inventory: watch::Receiver<Inventory>,
        on_start: StartHandler,
        handler: RequestHandler,
        node_network: watch::Receiver<Result<NodeNetwork, String>>,
    ) -> Self {
        Self {
            inspector,
            inventory,
            on_start,
            handler,
            node_network,
            reserved: Mutex::default(),
            networks: KnownNetworks::open(networks).into(),
        }
    }

    /// Binds the socket, and serves it in a background task.
    pub fn start(self, plugin_dir: &Path) -> Result<()> {
        let driver = Arc::new(self);
        let path = path(plugin_dir);
        selvedge_files::create_directory(plugin_dir, 0o700)?;
        let listener =
            socket::listen(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        // Keep-alive is off, so closing an idle connection never races with dockerd reusing it.
        let handle = move |stream, slot: Slot<_>| {
            let driver = driver.clone();
            let service = service_fn(move |request| driver.clone().respond(request, slot.clone()));
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service)
        };
        let handlers = Handlers::new(descriptors::budget(3, 256), DEADLINE);
        tokio::spawn(async move { handlers.serve(&listener, handle).await });
        Ok(())
    }

    async fn respond(
        self: Arc<Self>,
        request: hyper::Request<Incoming>,
        slot: Slot<i32>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let method = request.uri().path().trim_start_matches('/').to_owned();
        let result = async {
            let body = Limited::new(request.into_body(), MAX_REQUEST_BYTES)
                .collect()
                .await
                .map_err(|error| anyhow!(error))?
                .to_bytes();
            let call = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? };
            // If this connection is already being evicted to make room for another, dockerd will retry the call.
            let Some(_busy) = slot.busy() else { return std::future::pending().await };
            self.dispatch(&method, &call).await
        };
        let (status, body) = match result.await {
            Ok(Some(body)) => (StatusCode::OK, body),
            Ok(None) => (StatusCode::NOT_FOUND, json!({ "Err": format!("Selvedge does not know {method}") })),
            // Network drivers report an error in `Err`, and IPAM drivers in `Error`.
            Err(error) => {
                (StatusCode::OK, json!({ "Err": format!("{error:#}"), "Error": format!("{error:#}") }))
            }
        };
        let mut response = Response::new(Full::from(body.to_string()));
        *response.status_mut() = status;
        Ok(response)
    }

    async fn dispatch(&self, method: &str, call: &Value) -> Result<Option<Value>> {
        match method.split_once('.') {
            Some(("Plugin", "Activate")) => {
                Ok(Some(json!({ "Implements": ["NetworkDriver", "IpamDriver"] })))
            }
            Some(("IpamDriver", method)) => self.handle_ipam_call(method, call).await,
            Some(("NetworkDriver", method)) => self.handle_network_call(method, call).await,
            _ => Ok(None),
        }
    }

    async fn node_network(&self) -> Result<NodeNetwork> {
        let mut node_network = self.node_network.clone();
        _ = timeout(READY_TIMEOUT, node_network.wait_for(Result::is_ok)).await;
        node_network.borrow().clone().map_err(|reason| Failure::not_ready(&reason).into())
    }

    async fn call_agent(&self, request: Request) -> Result<Option<Attached>> {
        match (self.handler)(request).await {
            Some(Err(failure)) => bail!(failure),
            Some(Ok(attached)) => Ok(attached),
            // dockerd retries after a broken connection but not after an error, so hang until the agent exits.
            None => std::future::pending().await,
        }
    }
}

fn text<'a>(call: &'a Value, key: &str) -> &'a str {
    call[key].as_str().unwrap_or_default()
}
