//! A client for the local Docker Engine API. Each call opens its own connection, so a dockerd restart needs no
//! recovery.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Method, Request, Response, body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{net::UnixStream, time::timeout};

/// The range of API minor versions that this client is known to work with: Docker 20.10 to 29.
const MIN_API_VERSION: u32 = 41;
const MAX_API_VERSION: u32 = 52;

/// A Swarm manager without a leader takes 20 s to return an error, and listing all tasks may take as long.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Engine {
    socket: PathBuf,
    /// The negotiated API version. It is cleared after any failure, because dockerd may restart as a different release.
    version: Arc<Mutex<Option<u32>>>,
}

#[derive(Debug, thiserror::Error)]
#[error("Docker says: {message}")]
pub struct Refused {
    pub status: u16,
    message: String,
}

pub fn has_status(error: &anyhow::Error, status: u16) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|refused| refused.status == status)
}

/// Appends `filters`, a JSON object of lists, to `path` as a query string.
pub fn filtered(path: &str, filters: Value) -> String {
    format!(
        "{path}?filters={}",
        String::from_iter(form_urlencoded::byte_serialize(filters.to_string().as_bytes()))
    )
}

impl Engine {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, version: Arc::default() }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let body = self.call(Method::GET, path, Bytes::new()).await?;
        let name = path.split('?').next().unwrap_or(path);
        serde_json::from_slice(&body).with_context(|| format!("cannot read Docker's answer to {name}"))
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<()> {
        self.call(Method::POST, path, body.to_string().into()).await.map(drop)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.call(Method::DELETE, path, Bytes::new()).await.map(drop)
    }

    /// Opens an endless response of JSON lines, such as `/events`.
    pub async fn stream(&self, path: &str) -> Result<Lines> {
        let opened = timeout(TIMEOUT, self.open(Method::GET, path, Bytes::new())).await;
        Ok(Lines { body: opened.ok().context("Docker does not answer")??, buffer: Vec::new() })
    }

    /// Logs an error for the releases that crash when a container leaves a plugin's network.
    pub async fn warn_of_plugin_crash(&self) {
        let found = self.get::<Value>("/version").await.unwrap_or_default();
        let release = found["Version"].as_str().and_then(|version| version.split(['+', '-']).next());
        if let Some(release @ ("29.0.0" | "29.0.1" | "29.0.2")) = release {
            tracing::error!(
                "Docker {release} crashes when used with a network plugin; upgrade to 29.0.3 or later"
            );
        }
    }

    async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<Bytes> {
        let call = async { Ok(self.open(method, path, body).await?.collect().await?.to_bytes()) };
        timeout(TIMEOUT, call).await.ok().context("Docker does not answer")?
    }

    async fn open(&self, method: Method, path: &str, body: Bytes) -> Result<Incoming> {
        let known = *self.version.lock().expect("a panic ends the process");
        let version = match known {
            Some(version) => version,
            None => self.negotiate().await?,
        };
        let response = self.send(method, &format!("/v1.{version}{path}"), body).await;
        let is_too_old = response.as_ref().is_ok_and(|response| response.status() == 400);
        *self.version.lock().expect("a panic ends the process") =
            (response.is_ok() && !is_too_old).then_some(version);
        let (head, body) = response?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        #[derive(Deserialize)]
        struct ErrorBody {
            message: String,
        }
        let error_body = serde_json::from_slice::<ErrorBody>(&body.collect().await?.to_bytes());
        let message = error_body.map_or_else(|_| head.status.to_string(), |body| body.message);
        Err(Refused { status: head.status.as_u16(), message }.into())
    }

    async fn negotiate(&self) -> Result<u32> {
        let response = self.send(Method::GET, "/_ping", Bytes::new()).await?;
        choose_version(
            response.headers().get("Api-Version").and_then(|value| value.to_str().ok()).unwrap_or_default(),
        )
    }

    async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Response<Incoming>> {
        let stream = UnixStream::connect(&self.socket).await;
        let stream =
            stream.with_context(|| format!("Docker does not answer at {}", self.socket.display()))?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = Request::builder().method(method).uri(path).header("Host", "docker");
        let request = request.header("Content-Type", "application/json").body(Full::new(body))?;
        sender.send_request(request).await.context("Docker closed the connection")
    }
}

fn choose_version(offered: &str) -> Result<u32> {
    match offered.strip_prefix("1.").and_then(|minor| minor.parse::<u32>().ok()) {
        Some(minor) if minor >= MIN_API_VERSION => Ok(minor.min(MAX_API_VERSION)),
        _ => bail!(
            "Docker offers API version {offered:?}; Selvedge needs 1.{MIN_API_VERSION}, which came with Docker 20.10"
        ),
    }
}

pub struct Lines {
    body: Incoming,
    buffer: Vec<u8>,
}

impl Lines {
    /// Cancel-safe: no data is lost if the future is dropped.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                return Ok(serde_json::from_slice(&Vec::from_iter(self.buffer.drain(..=end)))?);
            }
            let frame =
                self.body.frame().await.and_then(Result::ok).context("Docker closed the connection")?;
            self.buffer.extend(frame.into_data().unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_common_version_is_chosen() {
        assert_eq!(
            ["1.41", "1.47", "1.52", "1.60"].map(|offered| choose_version(offered).unwrap()),
            [41, 47, 52, 52]
        );
        assert!(["1.40", "", "2.0"].iter().all(|offered| choose_version(offered).is_err()));
    }
}
