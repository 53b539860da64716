//! The network and IPAM driver: dockerd posts JSON to a socket in its plugin directory.
//!
//! The socket's file stays when the agent ends. dockerd then tries each call again for 30 seconds, so a restart
//! fails none.

mod addresses;
mod endpoints;

use std::{
    collections::HashMap,
    convert::Infallible,
    net::IpAddr,
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Response, StatusCode, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use selvedge_listener::{Handlers, Slot, descriptors};
use selvedge_model::{Network, Subnet};
use selvedge_workloads::{Attached, Failure, Reply, Request, socket};
use serde_json::{Value, json};
use tokio::{
    net::UnixListener,
    sync::{Mutex, watch},
    time::timeout,
};

use crate::{DRIVER, Engine};

/// How long a call waits for a node that is starting. dockerd gives up after 30 seconds.
const PATIENCE: Duration = Duration::from_secs(20);
/// Of a whole call. It is longer than dockerd waits for one.
const DEADLINE: Duration = Duration::from_secs(60);
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// The node's place in its cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeNetwork {
    pub network: Network,
    pub subnets: Vec<Subnet>,
}

/// Resolves to None if the agent is ending.
pub type RequestHandler =
    Box<dyn Fn(Request) -> Pin<Box<dyn Future<Output = Option<Reply>> + Send>> + Send + Sync>;

pub struct Driver {
    engine: Engine,
    ask: RequestHandler,
    /// Or why the node takes no workloads.
    place: watch::Receiver<Result<NodeNetwork, String>>,
    /// The IPv6 addresses that go with the IPv4 ones just given out, by the endpoint's MAC.
    seconds: Mutex<HashMap<String, (IpAddr, IpAddr)>>,
    /// The network that was last let in, which Docker may not list yet.
    newest: Mutex<Option<(String, Instant)>>,
}

pub fn path(plugin_dir: &Path) -> PathBuf {
    plugin_dir.join(format!("{DRIVER}.sock"))
}

impl Driver {
    pub fn new(
        engine: Engine,
        ask: RequestHandler,
        place: watch::Receiver<Result<NodeNetwork, String>>,
    ) -> Self {
        Self { engine, ask, place, seconds: Mutex::default(), newest: Mutex::default() }
    }

    /// Returns once it listens.
    pub fn start(self, plugin_dir: &Path) -> Result<()> {
        let (driver, path) = (Arc::new(self), path(plugin_dir));
        selvedge_files::create_directory(plugin_dir, 0o700)?;
        let listener =
            socket::listen(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        // Each call has a connection of its own, so an idle one is never one that dockerd is about to use.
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
        let answer = async {
            let body = Limited::new(request.into_body(), MAX_REQUEST_BYTES)
                .collect()
                .await
                .map_err(|why| anyhow!(why))?
                .to_bytes();
            let call = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? };
            // If the connection is already being closed to make room, dockerd will call again.
            let Some(_busy) = slot.busy() else { return std::future::pending().await };
            self.answer(&method, &call).await
        };
        let (status, body) = match answer.await {
            Ok(Some(body)) => (StatusCode::OK, body),
            Ok(None) => (StatusCode::NOT_FOUND, json!({ "Err": format!("Selvedge does not know {method}") })),
            // The two kinds of driver name it differently.
            Err(error) => {
                (StatusCode::OK, json!({ "Err": format!("{error:#}"), "Error": format!("{error:#}") }))
            }
        };
        let mut response = Response::new(Full::from(body.to_string()));
        *response.status_mut() = status;
        Ok(response)
    }

    async fn answer(&self, method: &str, call: &Value) -> Result<Option<Value>> {
        match method.split_once('.') {
            Some(("Plugin", "Activate")) => {
                Ok(Some(json!({ "Implements": ["NetworkDriver", "IpamDriver"] })))
            }
            Some(("IpamDriver", method)) => self.answer_about_addresses(method, call).await,
            Some(("NetworkDriver", method)) => self.answer_about_endpoints(method, call).await,
            _ => Ok(None),
        }
    }

    async fn place(&self) -> Result<NodeNetwork> {
        let mut place = self.place.clone();
        _ = timeout(PATIENCE, place.wait_for(Result::is_ok)).await;
        place.borrow().clone().map_err(|why| Failure::not_ready(&why).into())
    }

    async fn ask(&self, request: Request) -> Result<Option<Attached>> {
        match (self.ask)(request).await {
            Some(Err(failure)) => bail!(failure),
            Some(Ok(attached)) => Ok(attached),
            // dockerd tries again if the connection breaks, and not if it gets an error.
            None => std::future::pending().await,
        }
    }
}

fn text<'a>(call: &'a Value, key: &str) -> &'a str {
    call[key].as_str().unwrap_or_default()
}
