//! Builds the client for the Kubernetes API server.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use hyper::Uri;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use tower::{BoxError, ServiceBuilder};

use crate::kubelet;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A watch is silent when nothing changes, so only TCP keepalive can detect a dead server. Detection takes four of
/// these intervals.
const KEEPALIVE: Duration = Duration::from_secs(5);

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

/// Formats a `kube` error as one line. The full chain of causes would repeat the same message.
pub fn error_message(error: &anyhow::Error) -> String {
    match error.downcast_ref::<kube::Error>() {
        Some(kube::Error::Api(status)) if !status.message.is_empty() => status.message.clone(),
        Some(kube::Error::Api(status)) => format!("HTTP status {}", status.code),
        _ => error.root_cause().to_string(),
    }
}
