//! The token with which machines join. Members never need it again, so it can be replaced at any time.

use std::time::{Duration, SystemTime};

use selvedge_model::Timestamp;
use selvedge_protocol::{
    Token,
    call::{JoinToken, Refusal, ShowToken},
};
use subtle::ConstantTimeEq;

use crate::{
    authority::{SECRETS, Secrets},
    revocations,
    state::State,
    transaction::{Result, Transaction, failed},
};

/// How long a token lets machines join, unless the operator asks otherwise.
pub const TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub fn secrets(transaction: &mut Transaction) -> Result<Secrets> {
    transaction.get(SECRETS)?.ok_or_else(|| failed(anyhow::anyhow!("the store has lost its secrets")))
}

pub fn expiry(lifetime: Option<Duration>) -> Option<Timestamp> {
    SystemTime::now().checked_add(lifetime?).map(Into::into)
}

fn has_expired(secrets: &Secrets) -> bool {
    secrets.token_expires.is_some_and(|end| end <= Timestamp::from(SystemTime::now()))
}

pub fn check(transaction: &mut Transaction, state: &State, secret: &str) -> Result<()> {
    let secrets = secrets(transaction)?;
    let is_current = bool::from(secret.as_bytes().ct_eq(secrets.token_secret.as_bytes()));
    let reason = if !is_current || state.revocations().has_secret(secret) {
        "the token is not this cluster's, or was replaced; `selvedge token` prints the right one"
    } else if has_expired(&secrets) {
        "the token has expired; `selvedge token` prints a fresh one"
    } else {
        return Ok(());
    };
    Err(Refusal::Denied(reason.into()))
}

pub fn replace(transaction: &mut Transaction, lifetime: Option<Duration>) -> Result<()> {
    let mut secrets = secrets(transaction)?;
    revocations::revoke_secret(transaction, &secrets.token_secret)?;
    (secrets.token_secret, secrets.token_expires) = (Token::new_secret(), expiry(lifetime));
    transaction.put(SECRETS, &secrets)
}

pub fn show(state: &State, ShowToken { rotate, lifetime, only_if_expired }: ShowToken) -> Result<JoinToken> {
    let ((secrets, is_replaced), _) = state.store.transact(|transaction| {
        let is_replaced = rotate && (!only_if_expired || has_expired(&secrets(transaction)?));
        if is_replaced {
            replace(transaction, lifetime)?;
        }
        Ok((secrets(transaction)?, is_replaced))
    })?;
    if is_replaced {
        tracing::info!("the token was replaced");
    }
    let expires = secrets.token_expires;
    let has_expired = has_expired(&secrets);
    let token = Token { authority: state.authority.fingerprint(), secret: secrets.token_secret }.reveal();
    Ok(JoinToken { token, expires, has_expired })
}
