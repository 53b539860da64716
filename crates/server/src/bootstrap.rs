//! Creates a new cluster's permanent settings (its ranges, its overlay and its CA), or loads those of an existing
//! cluster.

use anyhow::{Context, Result};
use selvedge_model::Network;
use selvedge_protocol::record::Key;

use crate::{
    authority::{Authority, SECRETS, Secrets},
    options::Options,
    store::{Damaged, Store},
    tokens,
    transaction::Transaction,
};

pub fn bootstrap_or_load(store: &Store, options: &Options) -> Result<(Network, Authority)> {
    // Another server may be bootstrapping the same store at the same time.
    let load =
        |transaction: &mut Transaction| Ok(transaction.get(Key::Network)?.zip(transaction.get(SECRETS)?));
    if store.transact(load)?.0.is_none() {
        let network = options.network.resolve()?;
        let secrets = Secrets::generate(tokens::expiry(options.token_lifetime))?;
        store.transact(|transaction| match transaction.keys()?.is_empty() {
            true => transaction.put(Key::Network, &network).and(transaction.put(SECRETS, &secrets)),
            false => Ok(()),
        })?;
    }
    let (network, secrets): (Network, Secrets) = store.transact(load)?.0.ok_or_else(|| Damaged {
        store: options.store.to_string(),
        cause: "it has lost the cluster's network or its keys".into(),
    })?;
    options.network.check_against(&network)?;
    Ok((network, Authority::new(secrets).context("the store's certificate authority is damaged")?))
}
