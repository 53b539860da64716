//! The agent keeps one node in step with its cluster.
//!
//! One thread, the [`driver`], owns the cluster's state and the kernel, and takes [`Event`](event::Event)s
//! from a queue. The [`session`] talks to the server and the [`local`] socket to runtimes, and neither can
//! hold the driver up. When the agent ends, the kernel keeps what it has.

mod cache;
mod driver;
mod event;
mod identity;
mod kernel;
mod listeners;
mod local;
mod mirror;
mod runtime_calls;
mod session;
mod sole;
mod status;
mod underlay;
mod uninstall;

use std::{net::IpAddr, path::PathBuf, sync::mpsc, thread, time::Duration};

use anyhow::{Context, Result, anyhow};
use selvedge_model::NodeName;
use selvedge_netlink::route::LinkRemovals;
use selvedge_protocol::{ServerAddress, Token};
use selvedge_workloads::cni;
use tokio::sync::oneshot;

use crate::{driver::Driver, event::Event, identity::Identity, session::Session};
pub use crate::{local::status, status::Status, underlay::main_address, uninstall::uninstall};

#[derive(Clone)]
pub struct Options {
    /// Empty for those of the last start.
    pub servers: Vec<ServerAddress>,
    pub token: Option<Token>,
    /// None for the name that the node joined with, or else the host's.
    pub node_name: Option<NodeName>,
    /// None for the address from which the server is reached.
    pub address: Option<IpAddr>,
    /// Whether to skip encapsulation to peers on the same link that do so too.
    pub direct_routing: bool,
    pub track_overlay: bool,
    /// How often everything is read back from the kernel. None for never.
    pub check_period: Option<Duration>,
    pub directories: Directories,
}

#[derive(Clone, Debug)]
pub struct Directories {
    pub state: PathBuf,
    pub run: PathBuf,
    pub cni_conf: PathBuf,
    pub cni_bin: PathBuf,
}

/// Runs until `stop` resolves, or until something happens that waiting cannot mend.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let directories = &options.directories;
    let _sole = sole::claim(directories)?;
    let (events, inbox) = mpsc::channel();

    // Every file is read before any is written, so that a newer release's files stay as they are.
    let identity = Identity::load(&options)?;
    let mut removals = LinkRemovals::open()?;
    let (driver, outbox) = Driver::open(&options, identity.name.clone(), events.clone())?;
    identity.save()?;
    cni::install_binary(&directories.cni_bin).context("cannot install the CNI plugin; see --cni-bin-dir")?;
    tracing::info!("selvedge {} is node {:?}", env!("CARGO_PKG_VERSION"), identity.name.as_str());

    local::serve(&directories.run, events.clone())?;
    let removed = events.clone();
    thread::Builder::new()
        .name("links".into())
        .spawn(move || while removals.wait().is_ok() && removed.send(Event::LinkRemoved).is_ok() {})?;
    let session = Session::new(&options, identity, driver.position(), events.clone(), outbox);
    let (done, ended) = oneshot::channel();
    thread::Builder::new().name("driver".into()).spawn(move || {
        driver.run(&inbox);
        done.send(())
    })?;

    let end = tokio::select! {
        () = stop => None,
        end = session.run() => Some(end),
    };
    _ = events.send(Event::Stop);
    ended.await.context("the driver ended unexpectedly")?;
    match end {
        None => Ok(()),
        Some(session::End::Refused(error)) => Err(error),
        Some(session::End::Removed) => {
            uninstall::leave(directories)?;
            Err(anyhow!(
                "this node was removed from the cluster, and no longer serves it; \
                 to join again, run `selvedge uninstall` and then the join command"
            ))
        }
    }
}
