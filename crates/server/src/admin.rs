//! Decides which administrators' certificates are valid: those whose common name is the admin id in the store.
//!
//! A new admin id is random, so someone who took the CA key from an earlier backup cannot issue a valid certificate.

use selvedge_protocol::{Role, Token, call::Refusal};

use crate::{
    revocations,
    state::State,
    tokens::{self, TOKEN_LIFETIME},
    transaction::{Result, Transaction},
};

/// The record is absent until the credentials are first replaced.
pub const ADMIN_ID: &str = "admin-id";

pub fn id(transaction: &mut Transaction) -> Result<String> {
    Ok(transaction.get(ADMIN_ID)?.unwrap_or_else(|| Role::ADMIN.into()))
}

pub fn check(state: &State, presented: &str) -> Result<()> {
    let (current, _) = state.store.transact(id)?;
    if presented == current && !state.revocations().has_secret(presented) {
        return Ok(());
    }
    Err(Refusal::Denied(
        "these credentials were replaced; copy admin.json from the server's state directory again".into(),
    ))
}

/// Replaces the token too, since whoever had the credentials could read it.
pub fn replace(transaction: &mut Transaction) -> Result<()> {
    let old = id(transaction)?;
    revocations::revoke_secret(transaction, &old)?;
    transaction.put(ADMIN_ID, &format!("{}-{}", Role::ADMIN, Token::new_secret()))?;
    tokens::replace(transaction, Some(TOKEN_LIFETIME))
}

pub fn rotate(state: &State) -> Result<()> {
    state.store.transact(replace)?;
    tracing::info!("the administrator's credentials and the token were replaced");
    Ok(())
}
