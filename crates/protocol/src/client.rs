//! One connection to one server. The client never reconnects: its owner decides how to handle a broken connection.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use hyper_util::rt::TokioIo;
use prost::Message;
use selvedge_model::{Invalid, SERVER_PORT};
use serde::{Serialize, de::DeserializeOwned};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_stream::Stream;
use tonic::{
    client::Grpc,
    codegen::http::uri::PathAndQuery,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use crate::{
    Credentials, KEEPALIVE, Position, Update,
    call::{Call, Refusal, Request},
    chunk, tls,
    wire::{CALL_PATH, Chunk, WATCH_PATH, WatchRequest},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// `HOST` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct ServerAddress {
    host: String,
    port: u16,
}

impl From<SocketAddr> for ServerAddress {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for ServerAddress {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) =
            text.parse().or_else(|_| bare.parse().map(|ip: IpAddr| SocketAddr::new(ip, SERVER_PORT)))
        {
            return Ok(address.into());
        }
        let (host, port) =
            text.split_once(':').map_or((text, Ok(SERVER_PORT)), |(host, port)| (host, port.parse()));
        match port {
            Ok(port)
                if !host.is_empty()
                    && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) =>
            {
                Ok(Self { host: host.into(), port })
            }
            _ => Err(Invalid(format!("{text:?} is not a host, or a host and a port"))),
        }
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.port, self.host.contains(':')) {
            (SERVER_PORT, _) => f.write_str(&self.host),
            (port, true) => write!(f, "[{}]:{port}", self.host),
            (port, false) => write!(f, "{}:{port}", self.host),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:#}")]
    Unreachable(anyhow::Error),
    #[error("the server at {0} belongs to another cluster than the token or the credentials")]
    OtherCluster(ServerAddress),
    /// A request may or may not have been carried out.
    #[error("the connection to the server broke: {0}")]
    Broken(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        serde_json::from_slice(status.details()).map_or_else(|_| broken(&status), Self::Refused)
    }
}

/// Only the innermost cause means something to an operator.
fn broken(error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    Error::Broken(
        cause
            .downcast_ref::<tonic::Status>()
            .map_or_else(|| cause.to_string(), |status| status.message().into()),
    )
}

#[derive(Clone)]
pub struct Client {
    channel: Channel,
    server: SocketAddr,
}

impl Client {
    /// Connects to the first of the credentials' servers that responds.
    pub async fn connect(credentials: &Credentials) -> Result<Self, Error> {
        Self::connect_with(
            tls::client(credentials).map_err(Error::Unreachable)?,
            tls::SERVER_NAME,
            &credentials.servers,
        )
        .await
    }

    /// Connects to the first of `servers` that responds. Its certificate must be valid for `name`.
    pub async fn connect_with(
        tls: rustls::ClientConfig,
        name: &'static str,
        servers: &[ServerAddress],
    ) -> Result<Self, Error> {
        let connector = TlsConnector::from(Arc::new(tls));
        let mut failure = Error::Unreachable(anyhow!("no server is named"));
        for address in servers {
            let dialled = tokio::time::timeout(CONNECT_TIMEOUT, dial(&connector, name, address)).await;
            failure = match dialled.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
                Ok((stream, server)) => return Self::over(stream, server).await,
                Err(error) if is_other_cluster(&error) => Error::OtherCluster(address.clone()),
                Err(error) => Error::Unreachable(
                    anyhow!(error).context(format!("cannot reach the server at {address}")),
                ),
            };
        }
        Err(failure)
    }

    async fn over(stream: TlsStream<TcpStream>, server: SocketAddr) -> Result<Self, Error> {
        let endpoint = Endpoint::from_static("http://selvedge")
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(2 * KEEPALIVE);
        let channel = channel(endpoint, stream).await.map_err(|error| broken(&error))?;
        Ok(Self { channel, server })
    }

    pub fn server(&self) -> SocketAddr {
        self.server
    }

    pub async fn call<C: Call>(&self, call: C) -> Result<C::Reply, Error> {
        let request: Request = call.into();
        self.request(&request).await
    }

    /// Sends any JSON request, and decodes the reply. For servers that have calls of their own.
    pub async fn request<Reply: DeserializeOwned>(&self, request: &impl Serialize) -> Result<Reply, Error> {
        let request = serde_json::to_vec(request).map_err(|error| broken(&error))?;
        let reply = self.send(tokio_stream::iter(chunk::split(request.into()))).await?;
        Ok(serde_json::from_slice::<Result<_, Refusal>>(&reply).map_err(|error| broken(&error))??)
    }

    /// Sends a request that is already split into chunks, and returns the undecoded reply.
    pub async fn send(&self, request: impl Stream<Item = Chunk> + Send + 'static) -> Result<Bytes, Error> {
        let request = tonic::Request::new(request);
        let path = PathAndQuery::from_static(CALL_PATH);
        let response = self.grpc().await?.streaming(request, path, ProstCodec::default()).await?;
        Ok(chunk::receive(&mut response.into_inner(), usize::MAX).await?)
    }

    pub async fn watch(&self, position: Option<Position>) -> Result<Watch, Error> {
        let request = tonic::Request::new(WatchRequest { position });
        let path = PathAndQuery::from_static(WATCH_PATH);
        let response = self.grpc().await?.server_streaming(request, path, ProstCodec::default()).await?;
        Ok(Watch(response.into_inner()))
    }

    async fn grpc(&self) -> Result<Grpc<Channel>, Error> {
        let mut grpc = Grpc::new(self.channel.clone());
        grpc.ready().await.map_err(|error| broken(&error))?;
        Ok(grpc)
    }
}

/// Opens an HTTP/2 channel over an existing connection. The channel cannot reconnect.
pub async fn channel(
    endpoint: Endpoint,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<Channel, tonic::transport::Error> {
    let mut stream = Some(TokioIo::new(stream));
    let once =
        tower::service_fn(move |_| std::future::ready(stream.take().context("the connection was closed")));
    endpoint.connect_with_connector(once).await
}

pub struct Watch(tonic::Streaming<Chunk>);

impl Watch {
    /// Returns the next update, once all of its chunks have arrived.
    pub async fn next(&mut self) -> Result<Update, Error> {
        Update::decode(chunk::receive(&mut self.0, usize::MAX).await?).map_err(|error| broken(&error))
    }
}

async fn dial(
    connector: &TlsConnector,
    name: &'static str,
    address: &ServerAddress,
) -> io::Result<(TlsStream<TcpStream>, SocketAddr)> {
    let stream = TcpStream::connect((address.host.as_str(), address.port)).await?;
    stream.set_nodelay(true)?;
    let server = stream.peer_addr()?;
    let name = name.try_into().map_err(io::Error::other)?;
    Ok((connector.connect(name, stream).await?, server))
}

fn is_other_cluster(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_address_prints_as_it_can_be_typed() {
        for text in
            ["db.example", "db.example:99", "192.0.2.1", "192.0.2.1:99", "2001:db8::1", "[2001:db8::1]:99"]
        {
            assert_eq!(text.parse::<ServerAddress>().unwrap().to_string(), text);
        }
        assert_eq!("[2001:db8::1]".parse::<ServerAddress>().unwrap().port, SERVER_PORT);
        assert!("https://db.example".parse::<ServerAddress>().is_err());
    }
}
