//! Keeps Selvedge's entry in its CNI configuration, beside the plugins that an operator or a service mesh has chained.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_files::{WatchFlags, deferred::write_or_defer};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    install::{PLUGIN, Precedence},
    output::VERSIONS,
};

/// The newest version for a runtime that does not know `cniVersions`, and for a plugin that cannot be asked.
const SAFE_VERSION: &str = "1.0.0";
const VERSION_TIMEOUT: Duration = Duration::from_secs(2);
/// Lets another program finish its edits, and install the plugin that they name.
const DEBOUNCE: Duration = Duration::from_millis(200);

#[derive(Clone)]
struct Conflist {
    path: PathBuf,
    bin_dir: PathBuf,
    socket: String,
    precedence: Precedence,
}

/// Writes the configuration, and from then on adjusts it to each plugin that is chained. Call it once.
pub fn install_configuration(
    conf_dir: &Path,
    bin_dir: &Path,
    socket: &Path,
    precedence: Precedence,
) -> Result<()> {
    let socket = std::path::absolute(socket)?;
    let socket =
        socket.to_str().with_context(|| format!("{} cannot be written in JSON", socket.display()))?;
    let conflist = Conflist {
        path: conf_dir.join(precedence.file()),
        bin_dir: bin_dir.into(),
        socket: socket.into(),
        precedence,
    };
    let (directory, writer) = (conf_dir.to_owned(), conflist.clone());
    write_or_defer(&conflist.path, move || {
        selvedge_files::create_directory(&directory, 0o755)?;
        writer.update()
    })?;
    if let Err(error) = conflist.follow(conf_dir) {
        tracing::warn!(
            "CNI plugins that are chained from now on will be noticed only at a restart: {error:#}"
        );
    }
    Ok(())
}

impl Conflist {
    /// A runtime reloads its configuration whenever the file is written, so a file that is already correct is not touched.
    fn update(&self) -> Result<()> {
        let name = self.path.display().to_string();
        let bytes = selvedge_files::read(&self.path)?.unwrap_or_default();
        let text = selvedge_files::decode_text(&name, &bytes)?;
        // To overwrite it would silently drop its plugins, which may be what secures the pods.
        let old = serde_json::from_str(if text.trim().is_empty() { "{}" } else { &text });
        let new = old.map_err(Into::into).and_then(|old| self.merge(old));
        let new = new.with_context(|| format!("{name} cannot be read; correct or delete it"))?;
        let is_correct = serde_json::from_slice(&bytes).is_ok_and(|old: Map<_, _>| old == new);
        // Another program's edit while the plugins were asked is handled in the next round.
        if !is_correct && selvedge_files::read(&self.path)?.unwrap_or_default() == bytes {
            selvedge_files::replace(&self.path, &serde_json::to_vec_pretty(&new)?, 0o644)?;
        }
        Ok(())
    }

    fn merge(&self, mut list: Map<String, Value>) -> Result<Map<String, Value>> {
        let plugins =
            Option::<Vec<Map<String, Value>>>::deserialize(list.remove("plugins").unwrap_or_default());
        let mut plugins =
            Vec::from_iter(plugins.context("plugins")?.into_iter().flatten().map(Value::Object));
        if !plugins.iter().any(|plugin| plugin["type"] == PLUGIN) {
            plugins.insert(0, json!({ "type": PLUGIN }));
        }
        let others = || plugins.iter().filter(|plugin| plugin["type"] != PLUGIN);
        let mut versions = Vec::from(VERSIONS);
        for name in others().filter_map(|plugin| plugin["type"].as_str()) {
            let newest =
                list.get("cniVersion").and_then(Value::as_str).unwrap_or(SAFE_VERSION).min(SAFE_VERSION);
            let supported = self.versions_of(name);
            versions.retain(|&ours| {
                supported.as_ref().map_or(ours <= newest, |all| all.iter().any(|theirs| theirs == ours))
            });
            ensure!(!versions.is_empty(), "plugin {name:?} has no CNI version in common with the others");
        }
        let mut capabilities = json!({ "portMappings": true });
        if !others().any(|plugin| plugin["capabilities"]["bandwidth"] == true) {
            capabilities["bandwidth"] = true.into();
        }
        if self.precedence == Precedence::Usual {
            (capabilities["aliases"], capabilities["ips"]) = (true.into(), true.into());
        }
        for own in plugins.iter_mut().filter(|plugin| plugin["type"] == PLUGIN) {
            (own["socket"], own["capabilities"]) = (self.socket.as_str().into(), capabilities.clone());
        }
        // A runtime that supports CNI 1.1.0 picks the newest version from `cniVersions` instead.
        let version = versions.iter().rfind(|&&version| version <= SAFE_VERSION).or(versions.last());
        list.extend(
            [("cniVersion", json!(version)), ("cniVersions", json!(versions)), ("plugins", plugins.into())]
                .map(|(key, value)| (key.into(), value)),
        );
        list.entry("name").or_insert("selvedge".into());
        Ok(list)
    }

    /// None if the plugin is elsewhere, or cannot run here, as in the agent's pod if it needs the host's libraries.
    fn versions_of(&self, plugin: &str) -> Option<Vec<String>> {
        let mut command = Command::new(self.bin_dir.join(Path::new(plugin).file_name()?));
        command
            .env_clear()
            .env("CNI_COMMAND", "VERSION")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.spawn().ok()?;
        _ = write!(child.stdin.take()?, "{}", json!({ "cniVersion": SAFE_VERSION }));
        let deadline = Instant::now() + VERSION_TIMEOUT;
        while child.try_wait().ok()?.is_none() {
            if Instant::now() > deadline {
                _ = child.kill().and_then(|()| child.wait());
                return None;
            }
            thread::sleep(Duration::from_millis(2));
        }
        let response =
            serde_json::Deserializer::from_reader(child.stdout?).into_iter::<Value>().next()?.ok()?;
        Deserialize::deserialize(&response["supportedVersions"]).ok()
    }

    /// A file that was deleted stays so, since that is how an operator hands the node to another network.
    fn follow(self, conf_dir: &Path) -> Result<()> {
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO;
        Ok(selvedge_files::watch(&[conf_dir], self.precedence.file(), events, move || {
            thread::sleep(DEBOUNCE);
            if let Some(Err(error)) = self.path.exists().then(|| self.update()) {
                tracing::warn!("{error:#}");
            }
        })?)
    }
}
