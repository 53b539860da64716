//! Fake workers, which use the certificate of a worker that has left and report its tasks as running. They give a real
//! manager more running tasks than one machine could hold. The messages have only the needed fields of SwarmKit's
//! `dispatcher.proto`.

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

pub struct FakeWorker {
    pub id: String,
    trust: Trust,
}

impl Swarm {
    /// Creates fake workers: for each, the last node joins as a new worker and leaves again. The Swarm's heartbeat
    /// interval must be longer than the run, because they send none.
    pub fn fake_workers(&self, count: usize) -> Result<Vec<FakeWorker>> {
        let node = self.nodes.last().context("no node")?;
        let manager = self.nodes[self.manager].port(2377);
        let join =
            format!("docker swarm join --token {} {manager}", self.docker("swarm join-token -q worker")?);
        let create = |number| {
            node.run(if number == 0 { "true" } else { &join })?;
            let id = eventually(|| {
                let id = node.run("docker info -f '{{.Swarm.NodeID}}'")?;
                let name = self.docker(&format!("node inspect -f '{{{{.Description.Hostname}}}}' {id}"))?;
                (!name.is_empty()).then_some(id).context("the node has not registered with the manager")
            })?;
            let root = format!("/run/fake-worker-{number}");
            node.run(&format!(
                "mkdir -p {root}/swarm && cp -r /var/lib/docker/swarm/certificates {root}/swarm"
            ))?;
            node.run("docker swarm leave")?;
            let worker = FakeWorker { id, trust: Trust::new(&node.file(&root)?) };
            self.report_running(&worker, &[]).map(|()| worker)
        };
        (0..count).map(create).collect()
    }

    pub fn report_running(&self, worker: &FakeWorker, tasks: &[&str]) -> Result<()> {
        let work = report(&worker.trust, self.nodes[self.manager].port(2377), tasks);
        self.client.namespace.enter(|| Builder::new_current_thread().enable_all().build()?.block_on(work))
    }
}

async fn report(trust: &Trust, manager: SocketAddr, tasks: &[&str]) -> Result<()> {
    let connector = TlsConnector::from(Arc::new(trust.client()?));
    let stream = TcpStream::connect(manager).await?;
    let stream = connector.connect("swarm-manager".try_into()?, stream).await?;
    let mut grpc =
        Grpc::new(selvedge_protocol::channel(Endpoint::from_static("http://swarm"), stream).await?);
    let method = |name| format!("/docker.swarmkit.v1.Dispatcher/{name}").parse();

    grpc.ready().await?;
    let mut session =
        grpc.server_streaming(Request::new(()), method("Session")?, ProstCodec::default()).await?;
    let Session { id } = session.get_mut().message().await?.context("the manager sent no session")?;
    for chunk in tasks.chunks(500) {
        let update = |&task: &&str| Update { task: task.into(), status: Some(Status { state: RUNNING }) };
        let updates = Updates { session: id.clone(), updates: chunk.iter().map(update).collect() };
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
