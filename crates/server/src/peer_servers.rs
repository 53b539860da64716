//! The other servers of a shared store. Each tells the others how its own nodes are, so any can answer for all.

use std::{collections::HashSet, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use selvedge_protocol::{Client, Credentials, Error, call::ConnectedNodes};
use serde::de::IgnoredAny;
use tokio::{task::JoinSet, time::sleep};

use crate::{
    admin,
    state::{State, blocking},
    transaction::failed,
};

/// Followed by each one's address.
pub const SERVERS: &str = "server/";

const RETRY: Duration = Duration::from_millis(500);

/// `own` is where the others reach this server.
pub async fn follow(state: Arc<State>, own: SocketAddr) -> Infallible {
    let (mut known, mut tasks) = (HashSet::from([own]), JoinSet::new());
    loop {
        let listed = blocking(&state, move |state| {
            state.store.transact(|transaction| {
                transaction
                    .put(format!("{SERVERS}{own}"), &())
                    .and_then(|()| transaction.list::<IgnoredAny>(SERVERS))
            })
        });
        for address in listed
            .await
            .into_iter()
            .flat_map(|(all, _)| all)
            .filter_map(|(address, _)| address.parse::<SocketAddr>().ok())
        {
            if known.insert(address) {
                tasks.spawn(listen(state.clone(), address));
            }
        }
        sleep(RETRY).await;
    }
}

async fn listen(state: Arc<State>, address: SocketAddr) {
    let mut credentials = None;
    loop {
        let Err(error) = hear(&state, &mut credentials, address).await;
        if state.presence.forget_colleague(address) {
            tracing::warn!("the server at {address} is no longer heard: {error}");
        }
        sleep(RETRY).await;
    }
}

async fn hear(
    state: &Arc<State>,
    kept: &mut Option<Credentials>,
    address: SocketAddr,
) -> Result<Infallible, Error> {
    let (id, _) = blocking(state, |state| state.store.transact(admin::id)).await?;
    let credentials = match kept.take().filter(|old| old.admin_id().as_ref() == Some(&id)) {
        Some(old) => old,
        None => {
            Credentials { servers: vec![address.into()], ..state.authority.new_admin(&id).map_err(failed)? }
        }
    };
    let credentials = kept.insert(credentials);
    let (client, mut after) = (Client::connect(credentials).await?, None);
    loop {
        let (version, mut nodes) = client.call(ConnectedNodes { after }).await?;
        // All servers count the same revisions, each in a run of its own.
        let run = blocking(state, |state| state.store.transact(|_| Ok(()))).await?.1.run;
        nodes
            .values_mut()
            .filter_map(|progress| progress.applied.as_mut())
            .for_each(|applied| applied.run = run);
        let pause = Duration::from_millis(10) + Duration::from_micros(50) * nodes.len() as u32;
        state.presence.hear_colleague(address, nodes);
        after = Some(version);
        sleep(pause).await;
    }
}
