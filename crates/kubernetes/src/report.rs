//! Keeps this Node's `NetworkUnavailable` condition and our annotation true. It writes only when one is not.

use std::{
    convert::Infallible,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use kube::{
    Client,
    core::{
        Request,
        params::{Patch, PatchParams},
    },
};
use serde_json::{Value, json};
use tokio::{
    sync::watch::Sender,
    time::{sleep, timeout},
};

use crate::{
    Readiness,
    client::explain,
    mirror::Mirror,
    objects::{ANNOTATION, CONDITION, Condition, Kind, Node},
};

/// Long enough for the watch to bring a write back. Writes that do not stick are ever further apart.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(30);

pub async fn keep_up(client: &Client, mirror: &Sender<Mirror>) -> Infallible {
    let (mut changes, mut pause, mut rested) = (mirror.subscribe(), FIRST_PAUSE, None::<Instant>);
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
        warn(
            written
                .err()
                .map(|error| format!("cannot tell its Node that the network is up: {}", explain(&error))),
        );
        pause = if rested.is_some_and(|rested| rested.elapsed() < LONGEST_PAUSE) {
            LONGEST_PAUSE.min(2 * pause)
        } else {
            FIRST_PAUSE
        };
        sleep(pause).await;
        rested = Some(Instant::now());
    }
}

/// The status subresource takes changes to annotations too, which spares the right to change a Node's spec.
async fn write(client: &Client, node: &str, patch: Value) -> Result<String> {
    let request = Request::new(Node::PATH).patch_subresource(
        "status",
        node,
        &PatchParams::default(),
        &Patch::Strategic(patch),
    )?;
    Ok(timeout(TIMEOUT, client.request_text(request))
        .await
        .ok()
        .context("the API server does not answer")??)
}

/// Takes the annotation off a Node, and the condition if it is ours.
pub async fn clear_node_status(client: &Client, node: &str) -> Result<()> {
    let explained = |error| anyhow!(explain(&error));
    let left = write(client, node, json!({ "metadata": { "annotations": { ANNOTATION: null } } })).await;
    let (_, left) = serde_json::from_str::<Node>(&left.map_err(explained)?)?.digest();
    if left.condition.is_some_and(|condition| condition.is_ours()) {
        let removal = json!({ "status": { "conditions": [{ "type": CONDITION, "$patch": "delete" }] } });
        write(client, node, removal).await.map_err(explained)?;
    }
    Ok(())
}

/// None if the Node is as it should be.
fn patch(mirror: &Mirror) -> Option<Value> {
    let (own, readiness) =
        (mirror.own_node().filter(|_| mirror.stale().is_none())?, mirror.node_state.readiness.as_ref()?);
    let condition = |status: &str, reason: &str, message: &str| {
        Some(Condition {
            kind: CONDITION.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
        })
    };
    let (announcement, condition) = match readiness {
        Readiness::Up => {
            (mirror.own_announcement(), condition("False", "SelvedgeIsUp", "Selvedge carries its pods"))
        }
        Readiness::TakingOver => {
            let message = "It still needs the former pod network; `selvedge status` says for which nodes";
            (mirror.own_announcement(), condition("False", "SelvedgeIsTakingOver", message))
        }
        Readiness::Refusing(why) => (None, condition("True", "SelvedgeRefusesPods", why)),
        // The condition is the pod network's, once no word of ours stands in it.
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
    if own.announcement != announcement.map(Ok) {
        let text = announcement.map(|announcement| json!(announcement).to_string());
        patch["metadata"]["annotations"][ANNOTATION] = text.into();
    }
    if let Some(Condition { kind, status, reason, message }) =
        condition.filter(|it| Some(it) != own.condition.as_ref())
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
