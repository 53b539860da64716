//! Writes the [`Announcement`]s that this node's pods lack to their status.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream::FuturesUnordered};
use kube::{
    Client,
    core::{
        Request,
        params::{Patch, PatchParams},
    },
};
use selvedge_agent::Backoff;
use tokio::{sync::watch::Sender, time::sleep_until};

use crate::{
    client::{call, error_message, retry_after, status_code},
    mirror::{Mirror, set},
    objects::{Announcement, Name},
};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
const TIMEOUT: Duration = Duration::from_secs(10);

/// The writes of one announcement. It is forgotten once the watch has delivered it.
struct Attempts {
    wanted: (String, Announcement),
    /// None while a write is under way, and after one has succeeded.
    next: Option<Instant>,
    backoff: Backoff,
    error: Option<String>,
}

/// Each pod is retried by itself, so that one which an admission webhook refuses does not hold up the others.
pub async fn announce_pods(client: &Client, mirror: &Sender<Mirror>) -> Infallible {
    let mut changes = mirror.subscribe();
    let mut pods = BTreeMap::<Name, Attempts>::new();
    let mut writes = FuturesUnordered::new();
    loop {
        let wanted = changes.borrow_and_update().policies.announcements.clone();
        pods.retain(|pod, attempts| wanted.get(pod) == Some(&attempts.wanted));
        for (pod, wanted) in wanted {
            let new = Attempts { wanted, next: Some(Instant::now()), backoff: BACKOFF, error: None };
            let attempts = pods.entry(pod.clone()).or_insert(new);
            if attempts.next.take_if(|next| *next <= Instant::now()).is_some() {
                let wanted = attempts.wanted.clone();
                writes.push(async move { (write(client, &pod, &wanted.0, &wanted.1).await, pod, wanted) });
            }
        }
        mirror.send_if_modified(|mirror| report(&pods, mirror));

        let next = pods.values().filter_map(|attempts| attempts.next).min();
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(next.unwrap_or_else(Instant::now).into()), if next.is_some() => {}
            Some((result, pod, wanted)) = writes.next() => {
                if let Some(attempts) = pods.get_mut(&pod).filter(|attempts| attempts.wanted == wanted) {
                    attempts.next = result.as_ref().err().map(|error| Instant::now() + attempts.backoff.next_delay_with_jitter().max(retry_after(error)));
                    attempts.error = result.err().map(|error| error_message(&error));
                }
            }
        }
    }
}

/// Returns whether the mirror has changed.
fn report(pods: &BTreeMap<Name, Attempts>, mirror: &mut Mirror) -> bool {
    let failed = || pods.iter().filter_map(|(pod, attempts)| Some((pod, attempts.error.as_ref()?)));
    let warning = failed().next().map(|(pod, error)| {
        format!(
            "cannot publish the addresses of pod {pod:?}, so policies may deny its first connections: {error}"
        )
    });
    mirror.warn("announcements", warning)
        | set(&mut mirror.policies.unannounced, failed().map(|(pod, _)| pod.clone()).collect())
}

async fn write(client: &Client, pod: &str, uid: &str, announcement: &Announcement) -> Result<()> {
    let (namespace, name) = pod.split_once('/').context("a pod has no namespace")?;
    let patch = Patch::Strategic(announcement.patch(uid));
    let request = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    let request = request.patch_subresource("status", name, &PatchParams::default(), &patch)?;
    match call(client, request, TIMEOUT).await {
        // The pod is gone, and the watch is about to say so.
        Err(error) if status_code(&error) == Some(404) => Ok(()),
        result => result.map(drop),
    }
}
