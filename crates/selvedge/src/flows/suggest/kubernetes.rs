//! Writes a NetworkPolicy for each group of pods that have the same labels.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use selvedge_api::{WorkloadSummary, flows::End};
use serde_json::{Value, json};

use super::{Allowed, Needs, Peer};

/// Labels that differ between replicas or between releases. A selector with one of them would stop matching.
const VOLATILE_LABELS: [&str; 14] = [
    "pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
    "controller-uid",
    "job-name",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
    "batch.kubernetes.io/job-completion-index",
    "app.kubernetes.io/version",
    "helm.sh/chart",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group<'a> {
    namespace: &'a str,
    labels: BTreeMap<&'a str, &'a str>,
}

pub struct Pods<'a> {
    by_name: HashMap<&'a str, Group<'a>>,
    /// Each group, with the name of its application, or else of its first pod.
    names: BTreeMap<Group<'a>, &'a str>,
}

impl<'a> Pods<'a> {
    pub fn new(pods: &'a [WorkloadSummary]) -> Self {
        let mut this = Self { by_name: HashMap::new(), names: BTreeMap::new() };
        for WorkloadSummary { name, labels, .. } in pods {
            let (Some(namespace), Some(labels)) = (&name.namespace, labels) else { continue };
            let labels = labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
            let group = Group {
                namespace,
                labels: labels.filter(|(key, _)| !VOLATILE_LABELS.contains(key)).collect(),
            };
            this.names.entry(group.clone()).or_insert(name.group.as_ref().unwrap_or(&name.name));
            this.by_name.insert(&name.name, group);
        }
        this
    }

    pub fn group_of(&self, end: &End) -> Option<Group<'a>> {
        self.by_name.get(end.workload.as_ref()?.name.as_str()).cloned()
    }

    pub fn policies(&self, needs: &Needs<Group<'a>>) -> Result<String> {
        let (mut documents, mut taken) = (Vec::new(), BTreeSet::new());
        for (group, [ingress, egress]) in needs {
            let short = self.names[group].rsplit('/').next().unwrap_or_default().to_lowercase();
            let short = short.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
            let base = format!("allow-seen-{short:.200}").trim_end_matches('-').to_owned();
            let mut names = [base.clone()].into_iter().chain((2..).map(|number| format!("{base}-{number}")));
            let policy = json!({
                "apiVersion": "networking.k8s.io/v1",
                "kind": "NetworkPolicy",
                "metadata": { "namespace": group.namespace, "name": names.find(|name| taken.insert((group.namespace, name.clone()))) },
                "spec": {
                    "podSelector": self.selector(group),
                    "policyTypes": ["Ingress", "Egress"],
                    "ingress": self.rules(ingress, "from", group.namespace),
                    "egress": self.rules(egress, "to", group.namespace),
                },
            });
            documents.push(serde_saphyr::to_string(&policy)?);
        }
        Ok(documents.join("---\n"))
    }

    /// The group's labels alone would also match the pods that have those and more.
    fn selector(&self, group: &Group<'a>) -> Value {
        let first = Group { namespace: group.namespace, labels: BTreeMap::new() };
        let neighbours = self
            .names
            .range(first..)
            .map(|(other, _)| other)
            .take_while(|other| other.namespace == group.namespace);
        let wider = neighbours
            .filter(|other| group.labels.iter().all(|(key, value)| other.labels.get(key) == Some(value)));
        let absent: BTreeSet<_> = wider
            .filter_map(|other| other.labels.keys().find(|key| !group.labels.contains_key(*key)))
            .collect();
        let mut selector = json!({ "matchLabels": group.labels });
        if !absent.is_empty() {
            selector["matchExpressions"] =
                absent.iter().map(|key| json!({ "key": key, "operator": "DoesNotExist" })).collect();
        }
        selector
    }

    /// One rule for all the peers that have the same ports.
    fn rules(&self, allowed: &Allowed<Group<'a>>, key: &str, own_namespace: &str) -> Value {
        let mut by_ports = BTreeMap::<_, Vec<_>>::new();
        for (peer, ports) in allowed {
            by_ports.entry(ports).or_default().push(match peer {
                Peer::Address(address) => json!({ "ipBlock": { "cidr": address } }),
                Peer::Group(group) if group.namespace == own_namespace => json!({ "podSelector": self.selector(group) }),
                Peer::Group(group) => json!({
                    "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": group.namespace } },
                    "podSelector": self.selector(group),
                }),
            });
        }
        let rules = by_ports.into_iter().map(|(ports, peers)| {
            let ports = ports.iter().map(
                |(protocol, port)| json!({ "protocol": protocol.to_string().to_uppercase(), "port": port }),
            );
            json!({ key: peers, "ports": Value::from_iter(ports) })
        });
        rules.collect()
    }
}
