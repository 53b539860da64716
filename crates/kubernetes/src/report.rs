//! Keeps this Node's `NetworkUnavailable` condition and overlay annotation up to date. Writes only when one is wrong.

use std::{
    convert::Infallible,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, anyhow};
use hyper::body::Bytes;
use kube::{
    Client,
    core::{
        Request,
        params::{Patch, PatchParams},
    },
};
use selvedge_agent::Backoff;
use serde_json::{Value, json};
use tokio::{sync::watch::Sender, time::sleep};

use crate::{
    client::{call, error_message, retry_after},
    mirror::Mirror,
    objects::{ANNOTATION, CONDITION, Condition, Kind, Node},
    settings::Readiness,
};

/// Long enough for the watch to deliver the result of a write. The delay grows while writes fail or are undone.
const WRITE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
const TIMEOUT: Duration = Duration::from_secs(30);

pub async fn reconcile_node(client: &Client, mirror: &Sender<Mirror>) -> Infallible {
    let (mut changes, mut backoff, mut idle_since) = (mirror.subscribe(), WRITE_BACKOFF, None::<Instant>);
    let name = mirror.borrow().settings.node.clone();
    let warn = |warning| mirror.send_if_modified(|mirror| mirror.warn("report", warning));
    loop {
        let wanted = patch(&changes.borrow_and_update());
        let Some(patch) = wanted else {
            warn(None);
            _ = changes.changed().await;
            continue;
        };
        let written = write(client, name.as_str(), patch).await;
        let pause = written.as_ref().err().map(retry_after).unwrap_or_default();
        warn(
            written.err().map(|error| {
                format!("cannot tell its Node that the network is up: {}", error_message(&error))
            }),
        );
        if idle_since.is_some_and(|idle_since| idle_since.elapsed() >= backoff.max) {
            backoff.reset();
        }
        sleep(backoff.next_delay().max(pause)).await;
        idle_since = Some(Instant::now());
    }
}

/// The status subresource also accepts changes to annotations, so the agent needs no permission to change a Node's
/// spec.
async fn write(client: &Client, node: &str, patch: Value) -> Result<Bytes> {
    let request = Request::new(Node::PATH).patch_subresource(
        "status",
        node,
        &PatchParams::default(),
        &Patch::Strategic(patch),
    )?;
    call(client, request, TIMEOUT).await
}

/// Removes the annotation from a Node, and the condition too if Selvedge set it.
pub async fn clear_node_status(client: &Client, node: &str) -> Result<()> {
    let explained = |error| anyhow!(error_message(&error));
    let patched = write(client, node, json!({ "metadata": { "annotations": { ANNOTATION: null } } })).await;
    let (_, patched) = serde_json::from_slice::<Node>(&patched.map_err(explained)?)?.into_info();
    if patched.condition.is_some_and(|condition| condition.is_ours()) {
        let removal = json!({ "status": { "conditions": [{ "type": CONDITION, "$patch": "delete" }] } });
        write(client, node, removal).await.map_err(explained)?;
    }
    Ok(())
}

/// Returns the patch that brings the Node up to date, or None if no change is needed or the mirror is stale.
fn patch(mirror: &Mirror) -> Option<Value> {
    let own = mirror.own_node().filter(|_| mirror.stale().is_none())?;
    let readiness = mirror.node_state.readiness.as_ref()?;
    let condition = |status: &str, reason: &str, message: &str| {
        Some(Condition {
            kind: CONDITION.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
        })
    };
    let (overlay, condition) = match readiness {
        Readiness::Up => {
            (mirror.own_overlay(), condition("False", "SelvedgeIsUp", "Selvedge carries its pods"))
        }
        Readiness::TakingOver => {
            let message = "It still needs the former pod network; `selvedge status` says for which nodes";
            (mirror.own_overlay(), condition("False", "SelvedgeIsTakingOver", message))
        }
        Readiness::Refusing(reason) => (None, condition("True", "SelvedgeRefusesPods", reason)),
        // In this mode the pod network owns the condition. It is written only to replace a value that Selvedge set
        // earlier.
        Readiness::ServicesOnly => {
            let is_ours = own.condition.as_ref().is_some_and(Condition::is_ours);
            (
                None,
                condition("False", "SelvedgeServesServices", "Another network carries its pods")
                    .filter(|_| is_ours),
            )
        }
    };
    let mut patch = json!({});
    if own.overlay != overlay.map(Ok) {
        let text = overlay.map(|overlay| json!(overlay).to_string());
        patch["metadata"]["annotations"][ANNOTATION] = text.into();
    }
    if let Some(Condition { kind, status, reason, message }) =
        condition.filter(|condition| Some(condition) != own.condition.as_ref())
    {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let mut written = json!({ "type": kind, "status": status, "reason": reason, "message": message });
        written["lastHeartbeatTime"] = now.as_str().into();
        if own.condition.as_ref().is_none_or(|old| old.status != status) {
            written["lastTransitionTime"] = now.into();
        }
        patch["status"]["conditions"] = json!([written]);
    }
    Some(patch).filter(|patch| *patch != json!({}))
}
