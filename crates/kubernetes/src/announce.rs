//! Writes the [`Announcement`]s that this node's pods lack to their status.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use kube::{
    Client,
    core::{
        Request,
        params::{Patch, PatchParams},
    },
};
use selvedge_agent::Backoff;
use tokio::{
    sync::watch::Sender,
    time::{sleep, timeout},
};

use crate::{
    client::error_message,
    mirror::{Announcements, Mirror},
    objects::Announcement,
};

/// The topic of the warning that the writes fail.
pub const TOPIC: &str = "announcements";

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_WRITES: usize = 16;

pub async fn announce_pods(client: &Client, mirror: &Sender<Mirror>) -> Infallible {
    let (mut changes, mut backoff) = (mirror.subscribe(), BACKOFF);
    // These wait for the watch to deliver them.
    let mut written = Announcements::new();
    loop {
        let mut wanted = changes.borrow_and_update().policies.announcements.clone();
        written.retain(|pod, announcement| wanted.get(pod) == Some(announcement));
        wanted.retain(|pod, _| !written.contains_key(pod));
        let is_idle = wanted.is_empty();

        let writes =
            wanted.into_iter().take(MAX_CONCURRENT_WRITES).map(|(pod, (uid, announcement))| async move {
                write(client, &pod, &uid, &announcement).await.map(|()| (pod, (uid, announcement)))
            });
        let mut failure = None;
        for result in join_all(writes).await {
            written.extend(result.map_err(|error| failure = Some(error_message(&error))));
        }
        let warning = failure.as_ref().map(|error| {
            format!(
                "cannot publish new pods' addresses, so policies may deny their first connections: {error}"
            )
        });
        mirror.send_if_modified(|mirror| mirror.warn(TOPIC, warning));
        if failure.is_some() {
            sleep(backoff.next_delay_with_jitter()).await;
        } else if is_idle {
            backoff.reset();
            _ = changes.changed().await;
        }
    }
}

async fn write(client: &Client, pod: &str, uid: &str, announcement: &Announcement) -> Result<()> {
    let (namespace, name) = pod.split_once('/').context("a pod has no namespace")?;
    let patch = Patch::Strategic(announcement.patch(uid));
    let request = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    let request = request.patch_subresource("status", name, &PatchParams::default(), &patch)?;
    match timeout(TIMEOUT, client.request_text(request))
        .await
        .ok()
        .context("the API server does not answer")?
    {
        // The pod is gone, and the watch is about to say so.
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => Ok(result.map(drop)?),
    }
}
