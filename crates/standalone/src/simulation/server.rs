//! The real server, called without a network.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};
use prost::Message;
use selvedge_protocol::{
    Position, Role, Update,
    call::{Call, Dump, Refusal},
    chunk,
    wire::Chunk,
};
use selvedge_server::{Control, Location, NetworkOptions, Options};
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
};
use tokio_stream::wrappers::ReceiverStream;

pub type Feed = ReceiverStream<tonic::Result<Chunk>>;

/// Dropping it is like killing its process.
pub struct Server {
    control: std::sync::Arc<Control>,
    runtime: Runtime,
}

/// The ways in which a store can go back to an earlier state.
#[derive(Clone, Copy, Debug)]
pub enum RestoreMethod {
    /// As a snapshot of the machine's disk would: revisions go back.
    File,
    OverTheStore,
    ToANewStore,
}

pub struct Backup {
    pub file: Vec<u8>,
    pub dump: Dump,
}

pub fn store_path(directory: &Path) -> std::path::PathBuf {
    directory.join("store")
}

impl Backup {
    pub fn restore(&self, directory: &Path, how: RestoreMethod) -> Result<()> {
        let path = store_path(directory);
        match how {
            RestoreMethod::File => return Ok(fs::write(path, &self.file)?),
            RestoreMethod::ToANewStore => fs::remove_file(&path)?,
            RestoreMethod::OverTheStore => {}
        }
        selvedge_server::restore(&Location::File(path), directory, &self.dump, true).map(drop)
    }
}

impl Server {
    /// Its range has eight subnets, so they are soon given out again.
    pub fn start(directory: &Path) -> Result<Self> {
        let network = NetworkOptions { workload_ranges: vec!["10.32.0.0/21".parse()?], ..Default::default() };
        let store = Location::File(store_path(directory));
        let control = Control::open(
            &Options { state_dir: directory.into(), store, listen: None, network, token_lifetime: None },
            0,
        )?;
        Ok(Self { control: control.into(), runtime: Builder::new_current_thread().enable_time().build()? })
    }

    pub fn call<C: Call>(&self, role: Option<Role>, call: C) -> Result<C::Reply, Refusal> {
        self.call_at_once(role, [call]).remove(0)
    }

    /// They race on threads of their own. The replies are in the order of the calls.
    pub fn call_at_once<C: Call>(
        &self,
        role: Option<Role>,
        calls: impl IntoIterator<Item = C>,
    ) -> Vec<Result<C::Reply, Refusal>> {
        let mut running = JoinSet::new();
        for (index, call) in calls.into_iter().enumerate() {
            let (control, role, request) =
                (self.control.clone(), role.clone(), serde_json::to_vec(&call.into()).unwrap());
            running.spawn_on(
                async move { (index, control.handle(role, request.into()).await) },
                self.runtime.handle(),
            );
        }
        let mut replies = self.runtime.block_on(running.join_all());
        replies.sort_by_key(|(index, _)| *index);
        replies.into_iter().map(|(_, reply)| serde_json::from_slice(&reply?).unwrap()).collect()
    }

    pub fn watch(&self, role: Option<Role>, held: Option<Position>) -> Result<Feed, Refusal> {
        self.runtime.block_on(self.control.subscribe(role, held))
    }

    /// Call this only when an update is due. None if the server has hung up.
    pub fn next(&self, feed: &mut Feed) -> Result<Option<Update>> {
        let next =
            async { tokio::time::timeout(Duration::from_secs(60), chunk::receive(feed, usize::MAX)).await };
        let message = self.runtime.block_on(next).context("the watch keeps a commit back")?;
        Ok(message.ok().map(Update::decode).transpose()?)
    }
}
