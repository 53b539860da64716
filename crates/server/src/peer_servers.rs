//! Follows the other servers of a shared store. Each server reports the progress of its own nodes, so that any
//! server can report on all nodes.

use std::{collections::HashSet, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use selvedge_protocol::{Client, Credentials, Error, call::ConnectedNodes};
use serde::de::IgnoredAny;
use tokio::{task::JoinSet, time::sleep};

use crate::{
    admin,
    state::{State, blocking},
    transaction::failed,
};

/// The key prefix under which each server registers its address.
pub const SERVERS: &str = "server/";

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Registers this server at the address `own`, and follows every other registered server.
pub async fn follow(state: Arc<State>, own: SocketAddr) -> Infallible {
    let mut known = HashSet::from([own]);
    let mut tasks = JoinSet::new();
    loop {
        let listed = blocking(&state, move |state| {
            // An etcd that is over its quota refuses the write, and the other servers must be followed all the same.
            _ = state.store.transact(|transaction| transaction.put(format!("{SERVERS}{own}"), &()));
            state.store.transact(|transaction| transaction.list::<IgnoredAny>(SERVERS))
        });
        for address in listed
            .await
            .into_iter()
            .flat_map(|(all, _)| all)
            .filter_map(|(address, _)| address.parse::<SocketAddr>().ok())
        {
            if known.insert(address) {
                tasks.spawn(follow_peer(state.clone(), address));
            }
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn follow_peer(state: Arc<State>, address: SocketAddr) {
    let mut credentials = None;
    loop {
        let Err(error) = poll_peer(&state, &mut credentials, address).await;
        if state.presence.forget_peer(address) {
            tracing::warn!("lost the connection to the peer server at {address}: {error}");
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn poll_peer(
    state: &Arc<State>,
    cached: &mut Option<Credentials>,
    address: SocketAddr,
) -> Result<Infallible, Error> {
    let (id, _) = blocking(state, |state| state.store.transact(admin::id)).await?;
    let credentials = match cached.take().filter(|old| old.admin_id().as_ref() == Some(&id)) {
        Some(old) => old,
        None => {
            Credentials { servers: vec![address.into()], ..state.authority.new_admin(&id).map_err(failed)? }
        }
    };
    let credentials = cached.insert(credentials);
    let client = Client::connect(credentials).await?;
    let mut after = None;
    loop {
        let (version, mut nodes) = client.call(ConnectedNodes { after }).await?;
        // All servers have the same revisions but different run ids, so positions are translated to this server's
        // run.
        let run = blocking(state, |state| state.store.transact(|_| Ok(()))).await?.1.run;
        for applied in nodes.values_mut().filter_map(|progress| progress.applied.as_mut()) {
            applied.run = run;
        }
        let interval = Duration::from_millis(10) + Duration::from_micros(50) * nodes.len() as u32;
        state.presence.set_peer_nodes(address, nodes);
        after = Some(version);
        sleep(interval).await;
    }
}
