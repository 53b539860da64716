//! The calls to the agent that the CNI and netavark plugins share. They tolerate an agent that is restarting.

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use selvedge_netlink::route::Routing;

use crate::{Attach, Attached, Failure, Interface, Placement, Reply, Request, link, socket};

/// How long an attachment waits for an agent that is being restarted.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(5);
pub const MAX_INPUT_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the Selvedge agent does not answer at {0}: {1}")]
    Unreachable(String, io::Error),
    #[error(transparent)]
    Agent(#[from] Failure),
    #[error("{0}")]
    Io(String),
}

impl CallError {
    /// Whether the same call may succeed if it is retried.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Agent(Failure::NotReady(_)))
            || matches!(self, Self::Unreachable(_, error) if socket::is_down(error))
    }

    /// Whether the connection broke after the agent may have received the request.
    fn was_interrupted(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        matches!(self, Self::Unreachable(_, error) if !matches!(error.kind(), NotFound | ConnectionRefused))
    }
}

pub fn attach(
    agent: &Path,
    attach: Attach,
    placement: Placement,
    namespace: &File,
) -> Result<Attached, CallError> {
    let interface = attach.interface.clone();
    let request = if placement == Placement::default() {
        Request::Attach(attach)
    } else {
        Request::AttachAt(attach, placement.into())
    };
    let deadline = Instant::now() + ATTACH_TIMEOUT;
    loop {
        match call_agent(agent, &request, Some(namespace)) {
            Err(error) if error.is_transient() && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(50));
                // An agent that exited before it replied may have created the link already.
                if error.was_interrupted() {
                    remove_link(&interface)?;
                }
            }
            result => return result?.ok_or_else(|| CallError::Io("the agent's response is empty".into())),
        }
    }
}

pub fn detach(agent: &Path, interface: &Interface) -> Result<(), CallError> {
    match call_agent(agent, &Request::Detach(interface.clone()), None) {
        // The agent frees the address when it finds the link gone.
        Err(CallError::Unreachable(..) | CallError::Agent(Failure::NotReady(_))) => remove_link(interface),
        result => result.map(drop),
    }
}

fn remove_link(interface: &Interface) -> Result<(), CallError> {
    let name = link::host_link(&interface.id());
    let removed = Routing::open().and_then(|mut host| host.delete_link(&name));
    removed.map_err(|error| CallError::Io(format!("cannot remove link {name}: {error}")))
}

pub fn call_agent(
    agent: &Path,
    request: &Request,
    namespace: Option<&File>,
) -> Result<Option<Attached>, CallError> {
    let reply = socket::call::<Reply>(agent, request, namespace.map(File::as_fd));
    Ok(reply.map_err(|error| CallError::Unreachable(agent.display().to_string(), error))??)
}
