//! The local socket, by which the CNI plugin and the commands of a node reach the agent.

use std::{
    io,
    os::fd::OwnedFd,
    path::Path,
    sync::{
        Arc,
        mpsc::{self, Sender, SyncSender},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use selvedge_listener::{Handlers, Slot, descriptors, spawn_runtime};
use selvedge_plan::Query;
use selvedge_workloads::socket;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::spawn_blocking,
    time::timeout,
};

use crate::{Status, event::Event, mesh::Roster, trace::Traced};

pub const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Status,
    Metrics,
    Roster,
    Explain(Query),
    Pause(Duration),
    #[serde(untagged)]
    Runtime(selvedge_workloads::Request),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Reply {
    Status(Box<Status>),
    Metrics(String),
    Roster(Option<Roster>),
    Traced(Box<Traced>),
    Done(()),
    Runtime(selvedge_workloads::Reply),
}

/// Asks the agent that uses `run_dir`.
pub fn status(run_dir: &Path) -> io::Result<Status> {
    socket::call(&socket::path(run_dir), &Request::Status, None)
}

/// Its page for Prometheus.
pub fn metrics(run_dir: &Path) -> io::Result<String> {
    socket::call(&socket::path(run_dir), &Request::Metrics, None)
}

pub fn roster(run_dir: &Path) -> io::Result<Option<Roster>> {
    socket::call(&socket::path(run_dir), &Request::Roster, None)
}

pub fn explain(run_dir: &Path, query: Query) -> io::Result<Traced> {
    socket::call(&socket::path(run_dir), &Request::Explain(query), None)
}

/// Has it leave what other programs change as it is, for this long from now.
pub fn pause(run_dir: &Path, time: Duration) -> io::Result<()> {
    socket::call(&socket::path(run_dir), &Request::Pause(time), None)
}

pub fn serve<N: Send + 'static>(run_dir: &Path, events: Sender<Event<N>>) -> Result<()> {
    let path = socket::path(run_dir);
    let listener = socket::listen(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
    listener.set_nonblocking(true)?;
    let runtime = spawn_runtime("local")?;
    let _entered = runtime.enter();
    let listener = UnixListener::from_std(listener)?;
    // A call may bring a descriptor, and so takes two. Calls beyond the capacity wait in the socket's backlog.
    let handlers = Handlers::new(descriptors::budget(3, 256), socket::REPLY_TIMEOUT);
    let queries = Arc::new(Semaphore::new(1));
    runtime.spawn(async move {
        let handle = |stream, slot| {
            let answering = answer(stream, slot, events.clone(), queries.clone());
            async { answering.await.inspect_err(|error| tracing::debug!("a local call failed: {error:#}")) }
        };
        handlers.serve(&listener, handle).await
    });
    Ok(())
}

/// `queries` lets one request that only reads into the driver's queue at a time, so that a container's start never waits
/// behind many of them.
async fn answer<N: Send + 'static>(
    mut stream: UnixStream,
    slot: Slot<i32>,
    events: Sender<Event<N>>,
    queries: Arc<Semaphore>,
) -> Result<()> {
    let read = async {
        let (mut bytes, fd) = stream.async_io(Interest::READABLE, || socket::receive(&stream)).await?;
        (&mut stream).take(socket::MAX_REQUEST_BYTES).read_to_end(&mut bytes).await?;
        io::Result::Ok((bytes, fd))
    };
    let (bytes, fd) = timeout(REQUEST_DEADLINE, read).await??;
    // The caller only wanted to know whether an agent listens.
    if bytes.is_empty() {
        return Ok(());
    }
    let request = serde_json::from_slice(&bytes)?;
    let busy = slot.busy().context("its connection made room for another")?;
    let turn = match request {
        Request::Runtime(_) | Request::Pause(_) => None,
        _ => Some(queries.acquire_owned().await?),
    };
    // The thread keeps the slot until the driver has answered, even past the deadline. That bounds the driver's queue.
    let ask_driver = move || {
        let _turn = turn;
        (pass_on(&events, request, fd), busy)
    };
    let (Some(reply), busy) = spawn_blocking(ask_driver).await? else { return Ok(()) };
    let reply = serde_json::to_vec(&reply)?;
    timeout(REQUEST_DEADLINE, stream.write_all(&reply)).await??;
    drop(busy);
    Ok(())
}

fn pass_on<N>(events: &Sender<Event<N>>, request: Request, fd: Option<OwnedFd>) -> Option<Reply> {
    match request {
        Request::Status => ask(events, Event::Status).map(|status| Reply::Status(status.into())),
        Request::Metrics => ask(events, Event::Metrics).map(Reply::Metrics),
        Request::Roster => ask(events, Event::Roster).map(Reply::Roster),
        Request::Explain(query) => {
            ask(events, |reply| Event::Explain(query, reply)).map(|it| Reply::Traced(it.into()))
        }
        Request::Pause(time) => {
            ask(events, |reply| Event::Pause(time.min(LONGEST_PAUSE), reply)).map(Reply::Done)
        }
        Request::Runtime(request) => {
            ask(events, |reply| Event::Runtime(request, fd, reply)).map(Reply::Runtime)
        }
    }
}

/// None if the driver has stopped.
pub fn ask<N, T>(events: &Sender<Event<N>>, event: impl FnOnce(SyncSender<T>) -> Event<N>) -> Option<T> {
    let (reply, answer) = mpsc::sync_channel(1);
    events.send(event(reply)).ok()?;
    answer.recv().ok()
}
