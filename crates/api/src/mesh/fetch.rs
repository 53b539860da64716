//! Requests to one node's agent.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, anyhow};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use selvedge_model::{MESH_PORT, NodeName};
use serde::de::DeserializeOwned;
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use super::{members::Members, report::Path};
use crate::flows::{FlowQuery, FlowReport};

/// `GET /paths/NODE` measures the paths of the agent's own node, which must have that name.
pub const PATHS: &str = "/paths/";
/// `GET /relay/NODE` has the agent fetch the paths of a peer that the client cannot reach.
pub const RELAY: &str = "/relay/";
/// `GET /probe/ADDRESS` says whether a probe is accepted at an address in the client's own subnets.
pub const PROBE: &str = "/probe/";
/// `GET /in-sync` says whether the agent is following its control plane.
pub const IN_SYNC: &str = "/in-sync";

/// `GET /flows/TOKEN[/AFTER]` returns the node's flows, if the client's own agent vouches for the token.
pub const FLOWS: &str = "/flows/";
/// `GET /vouch/TOKEN` says whether the agent has given the token to root on its node.
pub const VOUCH: &str = "/vouch/";

const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(25);
const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// Where full-size packets are lost, the response that says so must still arrive.
const SEGMENT_BYTES: u32 = 1000;

/// Asks the agent on node `via` for the paths of `node`. The outer error means that the agent did not respond, and the
/// inner one is the agent's reason for having no paths.
pub async fn fetch_paths(
    members: &Members,
    via: &NodeName,
    node: &NodeName,
) -> Result<Result<Vec<Path>, String>> {
    let prefix = if via == node { PATHS } else { RELAY };
    fetch(members, via, &format!("{prefix}{node}")).await
}

/// The errors are those of [`fetch_paths`].
pub async fn fetch_flows(
    members: &Members,
    node: &NodeName,
    token: &str,
    query: FlowQuery,
) -> Result<Result<FlowReport, String>> {
    let after = query.after.map(|after| format!("/{}", after.0)).unwrap_or_default();
    fetch(members, node, &format!("{FLOWS}{token}{after}")).await
}

/// Has `node` probe one of this node's workloads. The errors are those of [`fetch_paths`].
pub async fn fetch_probe(
    members: &Members,
    node: &NodeName,
    address: IpAddr,
) -> Result<Result<bool, String>> {
    fetch(members, node, &format!("{PROBE}{address}")).await
}

pub async fn is_vouched_for(members: &Members, node: &NodeName, token: &str) -> bool {
    matches!(fetch(members, node, &format!("{VOUCH}{token}")).await, Ok(Ok(true)))
}

pub(super) async fn fetch<T: DeserializeOwned>(
    members: &Members,
    via: &NodeName,
    target: &str,
) -> Result<Result<T, String>> {
    let stream = connect(members, via).await?;
    let request = Request::get(target).header(HOST, stream.peer_addr()?.to_string()).body(String::new())?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(|error| anyhow!(error))?
            .to_bytes();
        if head.status.is_success() {
            Ok(Ok(serde_json::from_slice(&body)?))
        } else {
            Ok(Err(String::from_utf8_lossy(&body).into_owned()))
        }
    };
    timeout(RESPONSE_TIMEOUT, async { tokio::join!(exchange, connection).0 }).await?
}

async fn connect(members: &Members, node: &NodeName) -> io::Result<TcpStream> {
    let member = if *node == members.node { Some(&members.own) } else { members.peers.get(node) };
    let to = *member.and_then(|member| member.gateways.first()).ok_or(io::ErrorKind::HostUnreachable)?;
    let from = members.source_for(to).ok_or(io::ErrorKind::HostUnreachable)?;
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.bind(SocketAddr::new(from, 0))?;
    SockRef::from(&socket).set_tcp_mss(SEGMENT_BYTES)?;
    timeout(CONNECT_TIMEOUT, socket.connect(SocketAddr::new(to, MESH_PORT))).await?
}
