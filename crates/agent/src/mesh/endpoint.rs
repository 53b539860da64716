//! Where other nodes ask for this one's paths. It changes nothing, and answers only the gateways of the cluster's nodes.

use std::{net::IpAddr, sync::Arc, time::Duration};

use selvedge_listener::{Handlers, Recent, Slot, bind, descriptors};
use selvedge_model::MESH_PORT;
use selvedge_plan::Plan;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Handle,
    task::{JoinHandle, spawn_blocking},
    time::{sleep, timeout},
};

use super::{Answer, Question, Roster, gather::ask, survey::survey};

const QUESTION_BYTES: u64 = 1024;
const QUESTION_DEADLINE: Duration = Duration::from_secs(5);
/// Of a whole call, which may have to be passed on to another node.
const DEADLINE: Duration = Duration::from_secs(40);
const BIND_RETRY: Duration = Duration::from_secs(1);

pub struct Endpoint {
    shared: Arc<Shared>,
    runtime: Handle,
    /// The address, and the task that listens there.
    listening: Option<(IpAddr, JoinHandle<()>)>,
}

/// Results are shared for a moment, so no caller can keep the driver or the network busy.
struct Shared {
    fetch: Box<dyn Fn() -> Option<Roster> + Send + Sync>,
    roster: Recent<Option<Arc<Roster>>>,
    paths: Recent<Answer>,
    handlers: Handlers<IpAddr>,
}

impl Endpoint {
    /// It answers in tasks of the caller's runtime. `fetch` may block.
    pub fn new(fetch: impl Fn() -> Option<Roster> + Send + Sync + 'static) -> Self {
        let handlers = Handlers::new(descriptors::budget(2, 64), DEADLINE);
        let shared =
            Shared { fetch: Box::new(fetch), roster: Recent::default(), paths: Recent::default(), handlers };
        Self { shared: Arc::new(shared), runtime: Handle::current(), listening: None }
    }

    pub fn follow(&mut self, plan: &Plan) {
        let place = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
        let address = place.and_then(|place| place.subnets.first()).map(|own| own.gateway());
        if self.listening.as_ref().map(|(address, _)| *address) != address {
            self.close();
            self.listening =
                address.map(|address| (address, self.runtime.spawn(listen(address, self.shared.clone()))));
        }
    }

    fn close(&mut self) {
        if let Some((_, task)) = self.listening.take() {
            task.abort();
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close();
    }
}

/// While another program has the port, it is tried again.
async fn listen(address: IpAddr, shared: Arc<Shared>) {
    let mut has_warned = false;
    loop {
        match bind::tcp_freebind((address, MESH_PORT).into()).and_then(TcpListener::from_std) {
            Ok(listener) => {
                shared.handlers.serve(&listener, |stream, slot| answer(stream, slot, shared.clone())).await;
            }
            Err(why) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("`selvedge mesh` cannot ask at {address}, TCP port {MESH_PORT}: {why}")
            }
            Err(_) => {}
        }
        sleep(BIND_RETRY).await;
    }
}

async fn answer(mut stream: TcpStream, slot: Slot<IpAddr>, shared: Arc<Shared>) -> Option<()> {
    let fetcher = shared.clone();
    let roster = shared.roster.get(move || (fetcher.fetch)().map(Arc::new)).await??;
    roster.peers.iter().chain([&roster.own]).find(|member| member.gateways.contains(slot.client()))?;

    let mut bytes = Vec::new();
    timeout(QUESTION_DEADLINE, (&mut stream).take(QUESTION_BYTES).read_to_end(&mut bytes))
        .await
        .ok()?
        .ok()?;
    let Question { node, may_pass_on } = serde_json::from_slice(&bytes).ok()?;
    let answer = match roster.peers.iter().position(|peer| may_pass_on && peer.node == node) {
        _ if node == roster.own.node => {
            shared
                .paths
                .get(move || survey(&roster).map_err(|why| format!("it cannot send ICMP: {why}")))
                .await?
        }
        Some(index) => {
            // The thread cannot be cancelled, so it keeps the slot.
            let busy = slot.busy()?;
            let pass_on = move || {
                let _busy = busy;
                ask(&roster, &roster.peers[index], &node).unwrap_or_else(|why| Err(why.to_string()))
            };
            spawn_blocking(pass_on).await.ok()?
        }
        None => Err(format!("node {:?} answers at its address", roster.own.node.as_str())),
    };
    stream.write_all(&serde_json::to_vec(&answer).ok()?).await.ok()
}
