//! Backs up all records to one file and restores them, for either kind of store.

mod validation;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::{Result, ensure};
use selvedge_model::{NodeName, SERVER_PORT};
use selvedge_protocol::{Fingerprint, call::Dump, record::NODES};
use serde_json::Value;

use crate::{
    admin::{self, ADMIN_ID},
    authority::{Authority, SECRETS, Secrets},
    claims,
    peer_servers::SERVERS,
    revocations::Revocations,
    rollback,
    state::State,
    state_files::SavedFiles,
    store::{Damaged, Location, Store},
    tokens::{self, TOKEN_LIFETIME},
    transaction::{self, Transaction},
};

pub fn dump(state: &State) -> transaction::Result<Dump> {
    let (records, _) = state.store.transact(all_records)?;
    tracing::info!("an administrator took a backup, which holds the cluster's keys");
    Ok(Dump { records, sha256: None })
}

fn all_records(transaction: &mut Transaction) -> transaction::Result<BTreeMap<String, Value>> {
    Ok(transaction.list("")?.into_iter().filter(|(key, _)| !key.starts_with(SERVERS)).collect())
}

/// What a restore did, besides putting the records back.
#[derive(Default)]
pub struct Restored {
    /// The new location of the damaged store, if it was moved aside.
    pub set_aside: Option<String>,
    /// The backup's nodes that have been deleted since.
    pub left_out: Vec<NodeName>,
    /// The backup's nodes, if there was no way to tell whether they have been deleted since.
    pub unconfirmed: Vec<NodeName>,
    pub has_new_token: bool,
    pub has_new_admin: bool,
}

/// What a restore keeps of the store that it replaces.
struct Kept {
    secrets: Secrets,
    admin_id: Option<String>,
    revocations: Revocations,
}

/// Restores a backup in one commit. Running servers that share the store continue with the restored records. A store
/// that has a cluster or is damaged is replaced only with `force`. Revocations in the store or in `state_dir` stay
/// in effect.
pub fn restore(location: &Location, state_dir: &Path, dump: &Dump, force: bool) -> Result<Restored> {
    let (network, secrets) = validation::check(dump)?;
    let authority = Authority::new(secrets.clone())?;
    let saved = SavedFiles::load(state_dir, authority.fingerprint(), "the backup")?;

    let mut restored = Restored::default();
    let (store, kept) = match open(location, authority.fingerprint()) {
        Err(error) if force && error.is::<Damaged>() => {
            restored.set_aside = Some(location.set_aside()?);
            open(location, authority.fingerprint())?
        }
        opened => opened?,
    };
    if let Some(Kept { secrets: old, .. }) = &kept {
        ensure!(
            old.certificate == secrets.certificate,
            "the store has another cluster; restore to an empty one"
        );
        ensure!(
            force,
            "the store has this cluster already; to lose what has changed since the backup, add --force"
        );
    }

    // The records are corrected in memory, so that no server ever sees a revoked key in the store.
    let staging = State::new(Store::in_memory()?, state_dir, network, authority, SERVER_PORT);
    staging.store.transact(|transaction| {
        for (key, value) in &dump.records {
            transaction.put(key, value)?;
        }
        claims::skip_ahead(transaction, &staging.network)
    })?;
    let knows_deletions = kept.is_some() || saved.revocations.is_some();
    keep_revoked(&staging, kept, saved, &mut restored)?;
    let (records, _) = staging.store.transact(all_records)?;
    if !knows_deletions {
        restored.unconfirmed =
            records.keys().filter_map(|key| key.strip_prefix(NODES)).map(NodeName::new).collect();
    }

    store.transact(|transaction| {
        for key in transaction.keys()?.iter().filter(|key| !key.starts_with(SERVERS)) {
            transaction.delete(key)?;
        }
        for (key, value) in &records {
            transaction.put(key, value)?;
        }
        Ok(())
    })?;
    Ok(restored)
}

/// Creates the store if it is missing.
fn open(location: &Location, authority: Fingerprint) -> Result<(Arc<Store>, Option<Kept>)> {
    let store = Store::open(location, || Ok(()))?;
    let kept = store.transact(|transaction| {
        let Some(secrets) = transaction.get(SECRETS)? else { return Ok(None) };
        let admin_id = transaction.get(ADMIN_ID)?;
        let revocations = Revocations::read(transaction, authority)?;
        Ok(Some(Kept { secrets, admin_id, revocations }))
    });
    let (kept, _) =
        kept.map_err(|reason| Damaged { store: location.to_string(), cause: reason.to_string() })?;
    Ok((store, kept))
}

/// Revokes again, in the backup's records, every credential that was revoked since the backup or may have been.
fn keep_revoked(
    staging: &State,
    kept: Option<Kept>,
    saved: SavedFiles,
    restored: &mut Restored,
) -> Result<()> {
    staging.store.transact(|transaction| {
        if let Some(Kept { secrets, admin_id, .. }) = &kept {
            transaction.put(SECRETS, secrets)?;
            return transaction.set(ADMIN_ID, admin_id.as_ref());
        }
        // With the store lost, a credential stays valid only if it matches the server's last copy in the state
        // directory. The token is replaced whenever admin.json is, so an unchanged token proves that both are
        // current.
        let secret = tokens::secrets(transaction)?.token_secret;
        let admin_id = admin::id(transaction)?;
        restored.has_new_token = saved.token.as_ref().is_none_or(|last| last.secret != secret);
        restored.has_new_admin =
            restored.has_new_token && saved.admin.as_ref().and_then(|last| last.admin_id()) != Some(admin_id);
        if restored.has_new_admin {
            admin::replace(transaction)?;
        } else if restored.has_new_token {
            tokens::replace(transaction, Some(TOKEN_LIFETIME))?;
        }
        Ok(())
    })?;
    for revocations in [kept.map(|kept| kept.revocations), saved.revocations].into_iter().flatten() {
        staging.revocations().merge(revocations);
    }
    let enforced = rollback::enforce_revocations(staging)?;
    restored.left_out = enforced.nodes;
    restored.has_new_token |= enforced.token;
    restored.has_new_admin |= enforced.admin;
    Ok(())
}
