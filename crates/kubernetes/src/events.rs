//! Reports the problems of Services and policies as Events, which is where their authors look.
//!
//! Every node finds the same problems. So only a few nodes report them, and all write to one Event for each object.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use kube::{
    Client,
    core::{
        Request,
        params::{ListParams, Patch, PatchParams},
    },
};
use selvedge_model::{Cluster, NodeName, Problem, ServiceKind, Subject};
use serde_json::{Value, json};
use tokio::{
    sync::watch::Receiver,
    time::{sleep, timeout},
};

use crate::{
    client::{call, error_message},
    objects::{ClusterNetworkPolicy, Kind, NetworkPolicy, Service},
};

/// More than one, in case an agent is down.
const REPORTERS: usize = 3;
/// Keeps problems that a following write resolves from becoming Events.
const DELAY: Duration = Duration::from_secs(1);
const WRITE_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// An API server deletes an Event after an hour.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1800);
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_CHARS: usize = 1000;

/// The message for each object.
pub type Messages = BTreeMap<Subject, String>;

/// What this node should report.
pub fn messages(problems: &BTreeSet<Problem>, cluster: &Cluster, own: &NodeName) -> Messages {
    let mut of_objects = problems.iter().filter(|problem| object(&problem.subject).is_some()).peekable();
    let mut messages = Messages::new();
    if of_objects.peek().is_some() && is_reporter(cluster, own) {
        for problem in of_objects.take(Problem::MAX_LISTED) {
            let message = messages.entry(problem.subject.clone()).or_default();
            message.extend([if message.is_empty() { "" } else { "; " }, &problem.message]);
        }
    }
    messages
}

fn is_reporter(cluster: &Cluster, own: &NodeName) -> bool {
    let has_overlay = cluster.network().is_some_and(|network| network.capabilities.overlay);
    let earlier = cluster.nodes().filter(|(name, node)| {
        *name < own && !cluster.unreachable().contains(*name) && !(has_overlay && node.overlay_pending)
    });
    earlier.take(REPORTERS).count() < REPORTERS
}

/// The kind of the object, the path of that kind, and the object's name with its namespace.
fn object(subject: &Subject) -> Option<(&str, &str, &str)> {
    match subject {
        Subject::Service(name) if name.kind() == ServiceKind::Declared => {
            Some(("Service", Service::PATH, name.as_str()))
        }
        Subject::Policy(name) => match name.as_str().split_once(' ')? {
            (kind @ "NetworkPolicy", name) => Some((kind, NetworkPolicy::PATH, name)),
            (kind, name) => Some((kind, ClusterNetworkPolicy::PATH, name)),
        },
        _ => None,
    }
}

pub async fn report(client: &Client, mut wanted: Receiver<Messages>) -> Infallible {
    let (mut written, mut has_warned) = (BTreeMap::<Subject, (String, Instant)>::new(), false);
    loop {
        let messages = wanted.borrow_and_update().clone();
        written.retain(|subject, (message, until)| {
            messages.get(subject) == Some(message) && *until > Instant::now()
        });
        for (subject, message) in messages {
            if written.contains_key(&subject) || wanted.borrow().get(&subject) != Some(&message) {
                continue;
            }
            let result = write(client, &subject, &message).await;
            if let Some(error) = result.as_ref().err().filter(|_| !std::mem::replace(&mut has_warned, true)) {
                tracing::warn!("cannot write an Event: {}", error_message(error));
            }
            let until = Instant::now() + if result.is_ok() { RENEWAL_INTERVAL } else { RETRY_INTERVAL };
            written.insert(subject, (message, until));
            sleep(WRITE_INTERVAL).await;
        }
        _ = timeout(RETRY_INTERVAL, wanted.changed()).await;
        sleep(DELAY).await;
    }
}

async fn write(client: &Client, subject: &Subject, message: &str) -> Result<()> {
    let (kind, path, name) = object(subject).context("it is no object")?;
    let (namespace, name) =
        name.split_once('/').map_or((None, name), |(namespace, name)| (Some(namespace), name));
    // `kubectl describe` finds an object's Events by its UID, which the mirror does not keep.
    let in_namespace =
        namespace.map(|namespace| format!(",metadata.namespace={namespace}")).unwrap_or_default();
    let parameters = ListParams::default().fields(&format!("metadata.name={name}{in_namespace}"));
    let list: Value =
        serde_json::from_slice(&call(client, Request::new(path).list(&parameters)?, TIMEOUT).await?)?;
    let Some(uid) = list["items"][0]["metadata"]["uid"].as_str() else { return Ok(()) };

    let (event_name, now) =
        (format!("selvedge.{uid}"), humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": { "name": event_name },
        "involvedObject": { "apiVersion": list["apiVersion"], "kind": kind, "namespace": namespace, "name": name, "uid": uid },
        "type": "Warning",
        "reason": "NotServedAsDeclared",
        "message": format!("{message:.MAX_MESSAGE_CHARS$}"),
        "source": { "component": "selvedge" },
        "reportingComponent": "selvedge",
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let events = Request::new(format!("/api/v1/namespaces/{}/events", namespace.unwrap_or("default")));
    let request = events.patch(&event_name, &PatchParams::apply("selvedge").force(), &Patch::Apply(event))?;
    call(client, request, TIMEOUT).await.map(drop)
}
