//! Serves the local socket, by which the plugins and the commands on a node reach the agent.

use std::{io, os::fd::OwnedFd, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use selvedge_api::{MAX_PAUSE, Request};
use selvedge_listener::{Handlers, Slot, descriptors, spawn_runtime};
use selvedge_workloads::socket;
use serde_json::to_vec;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::spawn_blocking,
    time::timeout,
};

use crate::{
    event::{Event, EventSender},
    flows::Collector,
};

/// For reading a request, and again for writing its response.
const IO_TIMEOUT: Duration = Duration::from_secs(10);

pub fn serve<E: Send + 'static>(run_dir: &Path, events: EventSender<E>, flows: Collector) -> Result<()> {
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
            let responding = respond(stream, slot, events.clone(), flows.clone(), queries.clone());
            async { responding.await.inspect_err(|error| tracing::debug!("a local call failed: {error:#}")) }
        };
        handlers.serve(&listener, handle).await
    });
    Ok(())
}

/// `queries` admits one read-only request to the loop's queue at a time, so that a container's start never waits behind
/// many of them.
async fn respond<E: Send + 'static>(
    mut stream: UnixStream,
    slot: Slot<i32>,
    events: EventSender<E>,
    flows: Collector,
    queries: Arc<Semaphore>,
) -> Result<()> {
    let read = async {
        let (mut bytes, fd) = stream.async_io(Interest::READABLE, || socket::receive(&stream)).await?;
        (&mut stream).take(socket::MAX_REQUEST_BYTES).read_to_end(&mut bytes).await?;
        io::Result::Ok((bytes, fd))
    };
    let (bytes, fd) = timeout(IO_TIMEOUT, read).await??;
    // The caller only wanted to know whether an agent listens.
    if bytes.is_empty() {
        return Ok(());
    }
    let request = serde_json::from_slice(&bytes)?;
    let busy = slot.busy().context("its connection made room for another")?;
    let turn = match request {
        Request::Runtime(_) | Request::Pause(_) => None,
        // It may wait for the control plane, and must not keep the others waiting.
        Request::Workloads(_) => None,
        _ => Some(queries.acquire_owned().await?),
    };
    // The thread keeps the slot until the loop has answered, even past the deadline. That bounds the loop's queue.
    let call = move || {
        let _turn = turn;
        (call_loop(&events, &flows, request, fd), busy)
    };
    let (Some(response), busy) = spawn_blocking(call).await? else { return Ok(()) };
    timeout(IO_TIMEOUT, stream.write_all(&response?)).await??;
    drop(busy);
    Ok(())
}

/// Returns the response as JSON, or None if the agent has stopped.
fn call_loop<E>(
    events: &EventSender<E>,
    flows: &Collector,
    request: Request,
    fd: Option<OwnedFd>,
) -> Option<serde_json::Result<Vec<u8>>> {
    Some(match request {
        Request::Status => to_vec(&events.call(Event::Status)?),
        Request::Metrics => to_vec(&events.call(Event::Metrics)?),
        Request::Members => to_vec(&events.call(Event::Members)?),
        Request::Explain(query) => to_vec(&events.call(|reply| Event::Explain(query, reply))?),
        Request::Pause(time) => to_vec(&events.call(|reply| Event::PauseRepair(time.min(MAX_PAUSE), reply))?),
        Request::RotateKey => to_vec(&events.call(|reply| Event::RotateKey(Some(reply)))?),
        Request::Services(name) => to_vec(&events.call(|reply| Event::Services(name, reply))?),
        Request::Nodes => to_vec(&events.call(Event::Nodes)?),
        Request::Workloads(query) => to_vec(&events.call(|reply| Event::Workloads(query, reply))?),
        Request::Policies => to_vec(&events.call(Event::Policies)?),
        Request::Flows(query) => to_vec(&flows.report(query).map_err(|error| format!("{error:#}"))),
        Request::FlowToken => to_vec(&flows.issue_token().ok()?),
        Request::Runtime(request) => to_vec(&events.call(|reply| Event::Runtime(request, fd, reply))?),
    })
}
