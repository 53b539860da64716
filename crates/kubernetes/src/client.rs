//! Builds the client for the Kubernetes API server.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use hyper::{Request, Uri, body::Bytes, header::RETRY_AFTER};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig},
    core::Status,
};
use tokio::time::timeout;
use tower::{BoxError, ServiceBuilder};

use crate::kubelet;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A watch is silent when nothing changes, so only TCP keepalive can detect a dead server. Detection takes four of
/// these intervals.
const KEEPALIVE: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default)]
pub struct Access {
    /// None means the service account of the agent's own pod.
    pub kubeconfig: Option<PathBuf>,
    /// Overrides the server address from the kubeconfig, or the one that the kubelet uses.
    pub server: Option<String>,
}

/// Returns the client and the server's URL. No request is sent yet.
pub async fn connect(access: &Access) -> Result<(Client, String)> {
    let mut config = match &access.kubeconfig {
        Some(path) => from_file(path).await.with_context(|| format!("cannot use {}", path.display()))?,
        None => {
            Config::incluster().context("not running in a pod with a service account; give --kubeconfig")?
        }
    };
    if let Some(server) = &access.server {
        config.cluster_url = parse_url(server).context("--api-server")?;
    } else if access.kubeconfig.is_none() {
        // A pod's environment names only the API server's ClusterIP, which is unreachable until a service proxy runs.
        match kubelet::server() {
            Some((server, name)) => {
                (config.cluster_url, config.tls_server_name) = (parse_url(&server)?, name)
            }
            None => tracing::warn!(
                "the kubelet's kubeconfig was not found, so the API server is called at its ClusterIP, \
                 which works only while some service proxy serves it; give --api-server"
            ),
        }
    }
    let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
    Ok((build_client(&config).context("cannot use the credentials for the API server")?, server))
}

async fn from_file(path: &Path) -> Result<Config> {
    Ok(Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await?)
}

fn parse_url(text: &str) -> Result<Uri> {
    let text = text.trim();
    let with_scheme = if text.contains("://") { text.into() } else { format!("https://{text}") };
    let url: Uri = with_scheme
        .parse()
        .with_context(|| format!("{text:?} is not a URL such as https://192.0.2.1:6443"))?;
    ensure!(url.scheme_str() == Some("https"), "{text:?} must use https");
    ensure!(url.host().is_some_and(|host| !host.is_empty()), "{text:?} names no host");
    Ok(url)
}

/// Builds the same client as `kube` does, except that it has TCP keepalive and never uses a proxy.
fn build_client(config: &Config) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(3));
    tcp.set_tcp_user_timeout(Some(4 * KEEPALIVE));
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let mut config = config.clone();
    config
        .headers
        .push((hyper::header::USER_AGENT, concat!("selvedge/", env!("CARGO_PKG_VERSION")).parse()?));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

/// How long the server has asked the client to wait.
#[derive(Debug)]
struct RetryAfter(Duration);

impl fmt::Display for RetryAfter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "retry after {:?}", self.0)
    }
}

/// Returns the body of a successful response. `kube`'s own methods would lose the `Retry-After` header of a refusal.
pub async fn send(client: &Client, request: Request<Vec<u8>>) -> Result<Body> {
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    // A proxy's refusal is no Status.
    let mut status: Status = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
    status.code = head.status.as_u16();
    let error = anyhow::Error::from(kube::Error::Api(status.boxed()));
    Err(match head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok()) {
        Some(seconds) => error.context(RetryAfter(Duration::from_secs(seconds))),
        None => error,
    })
}

/// Like [`send`], for a response that is read whole, within `limit`.
pub async fn call(client: &Client, request: Request<Vec<u8>>, limit: Duration) -> Result<Bytes> {
    let exchange = async { Ok(send(client, request).await?.collect_bytes().await?) };
    timeout(limit, exchange).await.ok().context("the API server does not answer")?
}

/// The HTTP status of a refusal. None if the request failed in another way.
pub fn status_code(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    }
}

/// The least time to wait before the request is repeated. It is spread out, because every node gets the same answer.
pub fn retry_after(error: &anyhow::Error) -> Duration {
    let in_status = match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.details.as_ref().map(|details| details.retry_after_seconds),
        _ => None,
    };
    let in_header = error.downcast_ref().map(|RetryAfter(delay)| *delay);
    let delay =
        in_header.or(in_status.map(|seconds| Duration::from_secs(seconds.into()))).unwrap_or_default();
    delay.min(MAX_RETRY_AFTER).mul_f64(1.0 + fastrand::f64() / 4.0)
}

/// Formats a `kube` error as one line. The full chain of causes would repeat the same message.
pub fn error_message(error: &anyhow::Error) -> String {
    match error.downcast_ref::<kube::Error>() {
        Some(kube::Error::Api(status)) if !status.message.is_empty() => status.message.clone(),
        Some(kube::Error::Api(status)) => format!("HTTP status {}", status.code),
        _ => error.root_cause().to_string(),
    }
}
