//! The files beside the store: `admin.json`, `token`, `revocations.json` and `cursors.json`.
//!
//! The files are updated whenever any server changes the store, and a failed write is retried every second. The
//! first three also prove that a cluster existed, if its store is lost.

use std::{
    convert::Infallible,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use selvedge_files::Stored;
use selvedge_model::words::some;
use selvedge_protocol::{Credentials, Fingerprint, ServerAddress, Token, call::ShowToken};
use tokio::time::sleep;

use crate::{
    admin, cursors,
    mutex::lock,
    revocations::Revocations,
    rollback,
    state::{State, blocking},
    store::Location,
    tokens,
    transaction::failed,
};

const UPDATE_INTERVAL: Duration = Duration::from_secs(1);

fn token_path(state_dir: &Path) -> PathBuf {
    state_dir.join("token")
}

fn existing(state_dir: &Path) -> Vec<String> {
    let all = [Credentials::admin_path(state_dir), token_path(state_dir), Revocations::path(state_dir)];
    all.iter().filter(|path| path.symlink_metadata().is_ok()).map(|path| path.display().to_string()).collect()
}

/// Refuses to bootstrap if the state directory has a cluster's files. A new cluster would have a new CA, which would
/// cut off every node of the old one.
pub fn check_no_earlier_cluster(state_dir: &Path, store: &Location) -> Result<()> {
    let files = existing(state_dir);
    ensure!(
        files.is_empty(),
        "the store {store} is missing or empty, but this server has had a cluster; check --store, \
         or run `selvedge restore BACKUP`. To found a new cluster instead, remove {}",
        files.join(" ")
    );
    Ok(())
}

/// What a server last wrote to a state directory.
pub struct SavedFiles {
    pub admin: Option<Credentials>,
    pub token: Option<Token>,
    pub revocations: Option<Revocations>,
}

impl SavedFiles {
    /// Fails if the files belong to another cluster than `authority`. `source` says where `authority` came from, for
    /// the error.
    pub fn load(state_dir: &Path, authority: Fingerprint, source: &str) -> Result<Self> {
        const ADVICE: &str = "a server writes this file anew from its store, once it is removed";
        let token = selvedge_files::read_at_most(&token_path(state_dir), 1 << 20).context(ADVICE)?;
        let found = Self {
            admin: Credentials::load(&Credentials::admin_path(state_dir)).context(ADVICE)?,
            token: token.and_then(|bytes| str::from_utf8(&bytes).ok()?.parse().ok()),
            revocations: Revocations::load(&Revocations::path(state_dir)).context(ADVICE)?,
        };
        let authorities = [
            found.admin.as_ref().map(|admin| admin.authority),
            found.token.as_ref().map(|token| token.authority),
            found.revocations.as_ref().map(|revocations| revocations.authority),
        ];
        if authorities.into_iter().flatten().any(|other| other != authority) {
            bail!(
                "{source} has another cluster than the state directory; check --store and --state-dir, \
                 or give that cluster up by removing {}",
                existing(state_dir).join(" ")
            );
        }
        Ok(found)
    }
}

/// Restores the revocations that a rolled-back store has lost, and logs them.
pub fn enforce_revocations(state: &State) -> Result<()> {
    let enforced = rollback::enforce_revocations(state)?;
    let prefix = "the store is from an earlier time";
    if !enforced.nodes.is_empty() {
        tracing::warn!("{prefix}, so these nodes were deleted again: {}", some(&enforced.nodes));
    }
    if enforced.token {
        let what = if enforced.admin { "admin.json and the token were" } else { "the token was" };
        tracing::warn!("{prefix}, so {what} replaced again");
    }
    Ok(())
}

/// Brings the files up to date. A failure is only logged, and [`keep_current`] tries again.
pub fn update(state: &State) {
    let mut status = lock(&state.files);
    let results = [
        enforce_revocations(state),
        write_revocations(state),
        write_token(state),
        write_admin(state, &status.servers),
        cursors::update(&state.store, &state.directory, &state.network, &mut status.cursors),
    ];
    let failure = results.into_iter().find_map(Result::err).map(|error| format!("{error:#}"));
    match (&status.failure, &failure) {
        (None, Some(reason)) => tracing::warn!("{reason}; this is tried again every second"),
        (Some(_), None) => tracing::info!("the files in {} are up to date again", state.directory.display()),
        _ => {}
    }
    status.failure = failure;
}

fn write_revocations(state: &State) -> Result<()> {
    let path = Revocations::path(&state.directory);
    let current = state.revocations().clone();
    if Revocations::load(&path).ok().flatten().as_ref() == Some(&current) {
        Ok(())
    } else {
        current.save(&path)
    }
}

fn write_token(state: &State) -> Result<()> {
    let path = token_path(&state.directory);
    let line = tokens::show(state, ShowToken::default())?.token + "\n";
    if selvedge_files::holds(&path, line.as_bytes(), 0o600) {
        return Ok(());
    }
    selvedge_files::replace(&path, line.as_bytes(), 0o600)
}

fn write_admin(state: &State, servers: &[ServerAddress]) -> Result<()> {
    if servers.is_empty() {
        return Ok(());
    }
    let path = Credentials::admin_path(&state.directory);
    let (id, _) = state.store.transact(admin::id)?;
    let is_valid = |old: &Credentials| {
        old.authority == state.authority.fingerprint() && old.admin_id().as_ref() == Some(&id)
    };
    // An operator may have given a group access on purpose, but access for all users is treated as a mistake.
    let is_public = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o007 != 0);
    let credentials = match Credentials::load(&path).ok().flatten().filter(is_valid) {
        Some(old) if old.servers == servers && !is_public => return Ok(()),
        Some(old) => old,
        None => state.authority.new_admin(&id)?,
    };
    Credentials { servers: servers.into(), ..credentials }.save(&path)
}

/// Updates the files after each change of the store, and seals the store once it is quiet.
pub async fn keep_current(state: Arc<State>) -> Infallible {
    let mut seen = None;
    let mut sealed = None;
    loop {
        sleep(UPDATE_INTERVAL).await;
        let step = blocking(&state, move |state| {
            let position = Some(state.store.read().map_err(failed)?.position);
            if position != seen || lock(&state.files).failure.is_some() {
                update(state);
            }
            if position == seen && position != sealed {
                if let Err(error) = state.store.seal() {
                    tracing::debug!("cannot seal the store: {error:#}");
                }
                return Ok((position, position));
            }
            Ok((position, sealed))
        });
        if let Ok(positions) = step.await {
            (seen, sealed) = positions;
        }
    }
}
