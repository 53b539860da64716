//! Speaks for a worker that has left, and says that its tasks run. So a real manager can have more running
//! tasks than one machine has room for. The messages are the few fields of SwarmKit's `dispatcher.proto` that it takes.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use prost::Message;
use selvedge_lab::eventually;
use selvedge_swarm::Trust;
use tokio::{net::TcpStream, runtime::Builder};
use tokio_rustls::TlsConnector;
use tonic::{Request, client::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;

use super::Swarm;

const RUNNING: i32 = 512;

pub struct StandIn {
    pub id: String,
    trust: Trust,
}

impl Swarm {
    /// The last node leaves, and joins as a new one for each. The Swarm's heartbeat must be too long to be missed.
    pub fn stand_ins(&self, count: usize) -> Result<Vec<StandIn>> {
        let (node, manager) = (self.nodes.last().context("no node")?, self.nodes[self.manager].port(2377));
        let join =
            format!("docker swarm join --token {} {manager}", self.docker("swarm join-token -q worker")?);
        let stand_in = |number| {
            node.run(if number == 0 { "true" } else { &join })?;
            let id = eventually(|| {
                let id = node.run("docker info -f '{{.Swarm.NodeID}}'")?;
                let name = self.docker(&format!("node inspect -f '{{{{.Description.Hostname}}}}' {id}"))?;
                (!name.is_empty()).then_some(id).context("the manager has not heard from it")
            })?;
            let root = format!("/run/stand-in-{number}");
            node.run(&format!(
                "mkdir -p {root}/swarm && cp -r /var/lib/docker/swarm/certificates {root}/swarm"
            ))?;
            node.run("docker swarm leave")?;
            let stand_in = StandIn { id, trust: Trust::new(&node.file(&root)?) };
            self.pretend_to_run(&stand_in, &[]).map(|()| stand_in)
        };
        (0..count).map(stand_in).collect()
    }

    pub fn pretend_to_run(&self, stand_in: &StandIn, tasks: &[&str]) -> Result<()> {
        let work = report(&stand_in.trust, self.nodes[self.manager].port(2377), tasks);
        self.client.namespace.enter(|| Builder::new_current_thread().enable_all().build()?.block_on(work))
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
