//! Keeps the cluster's objects on disk, for an agent that starts while the API server is away.
//!
//! Each kind has a file of JSON values: a header, the objects of its last list, a mark, and the changes since. A change is
//! written before the agent can take it, and a file that cannot be written is deleted. So a file is never older than the
//! kernel, and cannot reopen what was closed.
//!
//! During a rollout two agents follow the cluster. The new one writes drafts, and puts them in place when it takes over.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs::{self, File},
    io::{self, BufWriter, Seek, Write},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use selvedge_model::NodeName;
use serde::{Deserialize, Serialize};
use serde_json::{Deserializer, value::RawValue};
use tempfile::{NamedTempFile, TempPath};
use tokio::{sync::Notify, task::spawn_blocking, time::sleep};

use crate::objects::{self, Item, Kind};

const FORMAT: u32 = 1;
const PREFIX: &str = "kubernetes-";
const DRAFT: &str = ".draft";
/// The name in the entry that ends a list.
const END_OF_LIST: &str = "";
/// A file is compacted when its changes take more room than this, and than its list.
const MIN_CHANGE_BYTES: u64 = 1 << 20;
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(PartialEq, Serialize, Deserialize)]
struct Header {
    format: u32,
    api_server: String,
    node: NodeName,
}

/// An object's name, and the object unless it was deleted.
type Entry<'a> = (String, Option<&'a RawValue>);

pub struct Cache {
    directory: PathBuf,
    header: Header,
    state: Mutex<State>,
    written: Notify,
}

#[derive(Default)]
struct State {
    has_taken_over: bool,
    /// By kind. None if the kind must have no file.
    logs: HashMap<&'static str, Option<Log>>,
}

struct Log {
    file: File,
    /// None once the file is in place.
    draft: Option<TempPath>,
    listed_bytes: u64,
    is_synced: bool,
}

/// A list that is being written. It holds the first error, if there has been one.
pub struct List(io::Result<BufWriter<NamedTempFile>>);

impl List {
    pub fn add(&mut self, name: &str, object: &RawValue) {
        self.write(&(name, object));
    }

    fn write(&mut self, value: &impl Serialize) {
        if let Ok(file) = &mut self.0
            && let Err(error) = write_line(file, value)
        {
            self.0 = Err(error);
        }
    }

    fn finish(mut self) -> Result<Log> {
        self.write(&(END_OF_LIST, ()));
        let (mut file, draft) = self.0?.into_inner().map_err(io::IntoInnerError::into_error)?.into_parts();
        Ok(Log { listed_bytes: file.stream_position()?, file, draft: Some(draft), is_synced: false })
    }
}

impl Cache {
    pub fn new(state_dir: &Path, api_server: &str, node: &NodeName) -> Self {
        let header = Header { format: FORMAT, api_server: api_server.into(), node: node.clone() };
        Self { directory: state_dir.into(), header, state: Mutex::default(), written: Notify::new() }
    }

    /// Call this with the instance lock, before anything is taken from the mirror.
    pub fn take_over(&self) {
        let mut state = self.state();
        state.has_taken_over = true;
        for (kind, log) in std::mem::take(&mut state.logs) {
            self.set(&mut state, kind, Ok(log));
        }
        // A draft that is an hour old was left by an agent that was killed.
        let is_abandoned = |path: &PathBuf| {
            let age =
                fs::metadata(path).and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
            path.to_string_lossy().ends_with(DRAFT) && age > Some(Duration::from_secs(3600))
        };
        files(&self.directory).into_iter().filter(is_abandoned).for_each(|path| _ = fs::remove_file(path));
    }

    pub fn begin_list(&self) -> List {
        _ = selvedge_files::create_directory(&self.directory, 0o700);
        let file = tempfile::Builder::new().prefix(PREFIX).suffix(DRAFT).tempfile_in(&self.directory);
        let mut list = List(file.map(|file| BufWriter::with_capacity(1 << 16, file)));
        list.write(&self.header);
        list
    }

    pub fn replace<K: Kind>(&self, list: List) {
        self.set(&mut self.state(), K::PLURAL, list.finish().map(Some));
    }

    /// For a kind that the API server does not offer, so that a later start does not wait for it.
    pub fn ensure_listed<K: Kind>(&self) {
        if !self.state().logs.contains_key(K::PLURAL) && !self.path(K::PLURAL).exists() {
            self.replace::<K>(self.begin_list());
        }
    }

    pub fn forget<K: Kind>(&self) {
        self.set(&mut self.state(), K::PLURAL, Ok(None));
    }

    pub fn record<K: Kind>(&self, name: &str, object: Option<&RawValue>) {
        let mut state = self.state();
        let Some(mut log) = state.logs.get_mut(K::PLURAL).and_then(Option::take) else { return };
        let append = || {
            let mut line = Vec::new();
            write_line(&mut line, &(name, object))?;
            log.file.write_all(&line)?;
            log.is_synced = false;
            if log.file.stream_position()? <= log.listed_bytes + log.listed_bytes.max(MIN_CHANGE_BYTES) {
                return Ok(Some(log));
            }
            let bytes = fs::read(log.draft.as_deref().unwrap_or(&self.path(K::PLURAL)))?;
            let mut list = self.begin_list();
            self.objects(&bytes)?.into_iter().for_each(|(name, object)| list.add(&name, object));
            list.finish().map(Some)
        };
        let log = append();
        self.set(&mut state, K::PLURAL, log);
    }

    /// What an earlier agent last knew of a kind. A predecessor that still runs may know more.
    pub fn load<K: Kind>(&self) -> Option<Vec<Item<K>>> {
        let path = self.path(K::PLURAL);
        let bytes = self.state().has_taken_over.then(|| fs::read(&path).ok())??;
        let read = || -> Result<_> {
            self.objects(&bytes)?.into_values().map(|object| Ok(objects::read::<K>(object)?.item)).collect()
        };
        read()
            .inspect_err(|error| {
                tracing::warn!("cannot use {}: {error:#}", path.display());
                self.forget::<K>();
            })
            .ok()
    }

    /// Syncs what was written, so that a power cut loses about a second.
    pub async fn keep_synced(&self) -> Infallible {
        loop {
            self.written.notified().await;
            sleep(SYNC_INTERVAL).await;
            let unsynced = |log: &mut Log| {
                (!std::mem::replace(&mut log.is_synced, true)).then(|| log.file.try_clone().ok())?
            };
            let mut files = Vec::from_iter(self.state().logs.values_mut().flatten().filter_map(unsynced));
            files.extend(File::open(&self.directory));
            _ = spawn_blocking(move || files.iter().for_each(|file| _ = file.sync_all())).await;
        }
    }

    fn objects<'a>(&self, bytes: &'a [u8]) -> Result<HashMap<String, &'a RawValue>> {
        // A power cut can leave half an entry, or zeros.
        let whole = &bytes[..bytes.iter().rposition(|&byte| byte == b'\n').unwrap_or(0)];
        let mut headers = Deserializer::from_slice(whole).into_iter::<Header>();
        let header = headers.next().context("it is empty")??;
        ensure!(header == self.header, "it is from another cluster, node or release");
        let (mut objects, mut is_complete) = (HashMap::new(), false);
        for entry in Deserializer::from_slice(&whole[headers.byte_offset()..]).into_iter::<Entry<'_>>() {
            match entry? {
                (name, _) if name == END_OF_LIST => is_complete = true,
                (name, Some(object)) => _ = objects.insert(name, object),
                (name, None) => _ = objects.remove(&name),
            }
        }
        ensure!(is_complete, "its list is cut off");
        Ok(objects)
    }

    fn set(&self, state: &mut State, kind: &'static str, log: Result<Option<Log>>) {
        let path = self.path(kind);
        let put_in_place = |mut log: Option<Log>| {
            if let Some(draft) =
                log.as_mut().filter(|_| state.has_taken_over).and_then(|log| log.draft.take())
            {
                draft.persist(&path)?;
            }
            Ok(log)
        };
        let log = log.and_then(put_in_place).unwrap_or_else(|error| {
            tracing::warn!("cannot save the {kind}, so a restart will need the API server: {error:#}");
            None
        });
        if log.is_none() && state.has_taken_over {
            _ = fs::remove_file(path);
        }
        state.logs.insert(kind, log);
        self.written.notify_one();
    }

    fn path(&self, kind: &str) -> PathBuf {
        self.directory.join(format!("{PREFIX}{}.cache", kind.to_lowercase()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }
}

fn write_line(file: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *file, value)?;
    file.write_all(b"\n")
}

/// The cache's files in a state directory.
pub fn files(state_dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(state_dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
        .map(|entry| entry.path())
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{json, value::to_raw_value};

    use super::*;
    use crate::objects::ServiceCidr;

    fn open(directory: &Path, api_server: &str) -> Cache {
        let cache = Cache::new(directory, api_server, &NodeName::new("node"));
        cache.take_over();
        cache
    }

    fn record(cache: &Cache, name: &str, range: Option<&str>) {
        let object =
            json!({ "metadata": { "name": name, "uid": "x".repeat(1000) }, "spec": { "cidrs": [range] } });
        cache.record::<ServiceCidr>(name, range.map(|_| to_raw_value(&object).unwrap()).as_deref());
    }

    fn loaded(directory: &Path, api_server: &str) -> Option<Vec<String>> {
        let items = open(directory, api_server).load::<ServiceCidr>()?;
        Some(items.into_iter().map(|(name, ranges)| format!("{name} {}", ranges.unwrap()[0])).collect())
    }

    #[test]
    fn the_last_state_is_loaded_from_a_file_that_stays_small() {
        let directory = tempfile::tempdir().unwrap();
        let cache = open(directory.path(), "here");
        cache.replace::<ServiceCidr>(cache.begin_list());
        record(&cache, "deleted", Some("10.0.0.0/8"));
        for round in 0..5000 {
            record(&cache, "changed", Some(&format!("10.{}.0.0/16", round % 100)));
        }
        record(&cache, "deleted", None);
        let [path] = &files(directory.path())[..] else { panic!("drafts are left") };
        let bytes = fs::read(path).unwrap();
        assert!(bytes.len() < 2 << 20);
        for tail in [&b""[..], b"[\"half\",{", &[0; 100]] {
            fs::write(path, [&bytes, tail].concat()).unwrap();
            assert_eq!(loaded(directory.path(), "here").unwrap(), ["changed 10.99.0.0/16"]);
        }
        assert_eq!(loaded(directory.path(), "another cluster"), None);
        fs::write(path, &bytes[..200]).unwrap();
        assert_eq!(loaded(directory.path(), "here"), None);
    }

    #[test]
    fn a_successor_changes_nothing_until_it_takes_over() {
        let directory = tempfile::tempdir().unwrap();
        let (old, new) =
            (open(directory.path(), "here"), Cache::new(directory.path(), "here", &NodeName::new("node")));
        for (cache, range) in [(&old, "10.1.0.0/16"), (&new, "10.2.0.0/16")] {
            cache.replace::<ServiceCidr>(cache.begin_list());
            record(cache, "a", Some(range));
        }
        assert!(new.load::<ServiceCidr>().is_none());
        assert_eq!(loaded(directory.path(), "here").unwrap(), ["a 10.1.0.0/16"]);
        new.take_over();
        assert_eq!(loaded(directory.path(), "here").unwrap(), ["a 10.2.0.0/16"]);
    }
}
