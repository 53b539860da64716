//! Lists pods for operators. The agent follows all Pods only for network policy, and otherwise asks when it is asked.

use std::collections::BTreeMap;

use anyhow::Result;
use kube::Client;
use selvedge_api::{WorkloadList, WorkloadName, WorkloadQuery, WorkloadSummary};
use selvedge_model::{
    NodeName, Workload,
    policy::{Endpoint, Identity},
};

use crate::{client::error_message, feed::Feed, objects::Pod, watch::list_once};

/// The labels that usually name a pod's application, the most specific first.
const APPLICATION_LABELS: [&str; 4] = ["app.kubernetes.io/name", "app", "k8s-app", "name"];

/// `name` is `NAMESPACE/POD`.
pub fn name_of(name: &str, identity: &Identity) -> WorkloadName {
    let namespace = identity.namespace().map(ToString::to_string);
    let application = match identity {
        Identity::Workload { labels, .. } => APPLICATION_LABELS.iter().find_map(|key| labels.get(key)),
        _ => None,
    };
    let group = namespace.as_ref().zip(application).map(|(namespace, name)| format!("{namespace}/{name}"));
    WorkloadName { name: name.into(), namespace, group }
}

/// What this node knows of a pod that it has attached, even if the API server does not.
pub fn local(workload: &Workload, node: &NodeName) -> WorkloadSummary {
    let name =
        workload.pod.as_ref().map_or(workload.name.clone(), |pod| format!("{}/{}", pod.namespace, pod.name));
    WorkloadSummary {
        name: WorkloadName {
            name,
            namespace: workload.pod.as_ref().map(|pod| pod.namespace.to_string()),
            group: None,
        },
        node: node.clone(),
        addresses: workload.addresses.clone(),
        since: workload.created,
        labels: None,
    }
}

fn summarize(name: &str, Endpoint { node, addresses, since, identity, .. }: &Endpoint) -> WorkloadSummary {
    let labels = match identity {
        Identity::Workload { labels, .. } => {
            Some(labels.iter().map(|(key, value)| (key.into(), value.into())).collect())
        }
        _ => None,
    };
    WorkloadSummary {
        name: name_of(name, identity),
        node: node.clone(),
        addresses: addresses.clone(),
        since: *since,
        labels,
    }
}

pub async fn list(
    client: Client,
    feed: Feed,
    query: WorkloadQuery,
    local: Vec<WorkloadSummary>,
) -> WorkloadList {
    let listed = match feed.pods() {
        Some(pods) => Ok(pods.iter().map(|(name, endpoint)| summarize(name, endpoint)).collect()),
        None => fetch(&client, &query).await,
    };
    let warning = listed
        .as_ref()
        .err()
        .map(|error| format!("only this node's pods are known: {}", error_message(error)));
    let mut pods = BTreeMap::from_iter(listed.into_iter().flatten().map(|pod| (pod.name.name.clone(), pod)));
    for own in local {
        let pod = pods.entry(own.name.name.clone()).or_insert_with(|| own.clone());
        (pod.addresses, pod.since) = (own.addresses, own.since);
    }
    let workloads = pods.into_values().filter(|pod| pod.name.matches(&query) && !pod.addresses.is_empty());
    WorkloadList { workloads: workloads.collect(), warning }
}

async fn fetch(client: &Client, query: &WorkloadQuery) -> Result<Vec<WorkloadSummary>> {
    let of_name = query.name.as_ref().and_then(|name| name.split_once('/'));
    let namespace = of_name.map(|(namespace, _)| namespace).or(query.namespace.as_deref());
    let fields = [("metadata.namespace", namespace), ("metadata.name", of_name.map(|(_, name)| name))];
    let fields = fields.into_iter().filter_map(|(field, value)| Some(format!(",{field}={}", value?)));
    let pods = list_once::<Pod>(client, &String::from_iter(fields)).await?;
    Ok(pods.into_iter().filter_map(|(name, info)| Some(summarize(&name, &info.ok()??.endpoint))).collect())
}
