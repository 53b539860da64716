//! Speaks for a worker whose dockerd is gone, and says that its tasks run. So a real manager can have more running
//! tasks than one machine has room for. The messages are the few fields of SwarmKit's `dispatcher.proto` that it takes.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use prost::Message;
use selvedge_swarm::Trust;
use tokio::{net::TcpStream, runtime::Builder};
use tokio_rustls::TlsConnector;
use tonic::{Request, client::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;

use super::Node;

const RUNNING: i32 = 512;

impl Node {
    /// The Swarm's heartbeat must be long enough for it never to be missed.
    pub fn pretend_to_run(&self, manager: &Node, tasks: &[&str]) -> Result<()> {
        let trust = Trust::new(&self.file("/var/lib/docker")?);
        let work = report(&trust, manager.port(2377), tasks);
        self.host().namespace.enter(|| Builder::new_current_thread().enable_all().build()?.block_on(work))
    }
}

async fn report(trust: &Trust, manager: SocketAddr, tasks: &[&str]) -> Result<()> {
    let (connector, stream) =
        (TlsConnector::from(Arc::new(trust.client()?)), TcpStream::connect(manager).await?);
    let stream = connector.connect("swarm-manager".try_into()?, stream).await?;
    let mut grpc =
        Grpc::new(selvedge_protocol::channel(Endpoint::from_static("http://swarm"), stream).await?);
    let method = |name| format!("/docker.swarmkit.v1.Dispatcher/{name}").parse();

    grpc.ready().await?;
    let mut session =
        grpc.server_streaming(Request::new(()), method("Session")?, ProstCodec::default()).await?;
    let Session { id } = session.get_mut().message().await?.context("the manager gives no session")?;
    for some in tasks.chunks(500) {
        let update = |&task: &&str| Update { task: task.into(), status: Some(Status { state: RUNNING }) };
        let updates = Updates { session: id.clone(), updates: some.iter().map(update).collect() };
        grpc.ready().await?;
        grpc.unary::<_, (), _>(Request::new(updates), method("UpdateTaskStatus")?, ProstCodec::default())
            .await?;
    }
    Ok(())
}

#[derive(Message)]
struct Session {
    #[prost(string, tag = 1)]
    id: String,
}

#[derive(Message)]
struct Updates {
    #[prost(string, tag = 1)]
    session: String,
    #[prost(message, repeated, tag = 3)]
    updates: Vec<Update>,
}

#[derive(Message)]
struct Update {
    #[prost(string, tag = 1)]
    task: String,
    #[prost(message, optional, tag = 2)]
    status: Option<Status>,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = 2)]
    state: i32,
}
