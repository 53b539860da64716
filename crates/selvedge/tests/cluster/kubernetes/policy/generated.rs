//! Generated policies of both kinds, against an evaluator that reads their JSON.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use ipnet::IpNet;
use selvedge_beds::kubernetes::policy::{cluster_policy, cluster_policy_definition, network_policy, pod};
use selvedge_lab::{Namespace, Responder, Workload, eventually};
use selvedge_model::{Family, Protocol};
use serde_json::{Value, json};

use super::{Call, allowed, check};
use crate::{
    Test, TestEnv,
    bed::{Caller, PORTS, status},
    kubernetes::{
        bed::{Cluster, DUAL},
        list,
    },
};

const NAMESPACES: [&str; 2] = ["x", "y"];
const APPS: [&str; 3] = ["a", "b", "c"];
const NAME: &str = "kubernetes.io/metadata.name";

pub fn tests() -> Vec<Test> {
    list![generated_policies_are_enforced_as_written["nft"]]
}

struct End {
    namespace: Namespace,
    addresses: Vec<IpAddr>,
    /// A Pod or a Node, or null for a host outside the cluster.
    object: Value,
}

/// `SEED` and `ROUNDS` in the environment vary the policies.
fn generated_policies_are_enforced_as_written(env: TestEnv) -> Result<()> {
    let setting = |name, default| std::env::var(name).map_or(Ok(default), |text| text.parse::<u64>());
    let mut generator = Generator(Rng::with_seed(setting("SEED", 1)?));
    let cluster = Cluster::new(env, DUAL, &["--check-period", "1s"])?;
    let api = &cluster.api;
    api.put(&cluster_policy_definition())?;
    api.patch("nodes/node1", json!({ "metadata": { "labels": { "app": "a" } } }))?;

    let mut ends = vec![End {
        namespace: api.host.namespace.clone(),
        addresses: api.host.addresses.clone(),
        object: Value::Null,
    }];
    let mut servers = Vec::new();
    for node in &cluster.nodes {
        servers.push(Responder::start(&node.namespace, &node.name, &PORTS)?);
        ends.push(End {
            namespace: node.namespace.clone(),
            addresses: node.addresses.clone(),
            object: api.get(&format!("nodes/{}", node.name))?,
        });
    }
    let mut pods = Vec::new();
    for namespace in NAMESPACES {
        api.add_namespace(namespace, json!({}))?;
        for app in APPS {
            let (name, node) = (format!("{namespace}{app}"), pods.len() % 2);
            let object = pod(
                namespace,
                &name,
                &cluster.nodes[node].name,
                json!({ "app": app }),
                generator.0.u16(80..=81),
            );
            let pod = Workload::start(api.schedule(&object, cluster.plugin(node, &name)?)?, &PORTS)?;
            ends.push(End { namespace: pod.namespace().clone(), addresses: pod.addresses.clone(), object });
            pods.push(pod);
        }
    }

    let (mut denials, mut total) = (0, 0);
    for round in 0..setting("ROUNDS", 4)? {
        let relabelled = &mut ends[3 + generator.0.usize(..pods.len())].object["metadata"];
        relabelled["labels"]["app"] = generator.pick(&APPS).into();
        let [namespace, name] = ["namespace", "name"].map(|key| relabelled[key].as_str().unwrap());
        api.label_pod(namespace, name, relabelled["labels"].clone())?;
        let mut policies =
            Vec::from_iter(NAMESPACES.iter().chain(&NAMESPACES).enumerate().map(|(number, namespace)| {
                network_policy(namespace, &format!("p{number}"), generator.network_policy())
            }));
        policies.extend((0..3).map(|priority| {
            cluster_policy(&format!("c{}", 9 - priority), generator.cluster_policy(priority))
        }));
        for policy in &mut policies {
            let name = policy["metadata"]["name"].as_str().unwrap().to_owned();
            // A custom resource is replaced only with its current version.
            if let Ok(old) = api.get(&format!("clusternetworkpolicies/{name}")) {
                policy["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
            }
            eventually(|| api.put(policy))?;
        }

        let mut calls = Vec::new();
        for (from, to) in ends[3..].iter().flat_map(|from| ends.iter().map(move |to| (from, to))) {
            for ((protocol, port), &address) in
                PORTS.into_iter().flat_map(|port| to.addresses.iter().map(move |address| (port, address)))
            {
                // A node's responder may answer a datagram from another of its addresses.
                if protocol == Protocol::Udp && to.object["kind"] == "Node" {
                    continue;
                }
                let attempt = Attempt { from, to, family: Family::of(address), protocol, port };
                let is_allowed = from.addresses == to.addresses || attempt.is_allowed(&policies);
                calls.push(Call { is_allowed, ..allowed(&from.namespace, (address, port)).over(protocol) });
            }
        }
        (denials, total) =
            (denials + calls.iter().filter(|call| !call.is_allowed).count(), total + calls.len());
        // Denials are awaited first, because an allowed call that is not yet allowed takes long to fail.
        let (allowed, denied): (Vec<_>, Vec<_>) = calls.into_iter().partition(|call| call.is_allowed);
        eventually(|| check(denied.clone()).and_then(|()| check(allowed.clone())))
            .with_context(|| format!("round {round}: {}", json!(policies)))?;
    }
    ensure!((total / 5..total * 4 / 5).contains(&denials), "{denials} of {total} calls were denied");

    for node in &cluster.nodes {
        let checks = status(node)?["full_checks"].as_u64();
        eventually(|| {
            (status(node)?["full_checks"].as_u64() > checks).then_some(()).context("there was no full check")
        })?;
        assert_eq!(status(node)?["repairs"], json!({}), "the agent's record of its table is wrong");
        node.shell("nft list ruleset | unshare --net nft --check --file -")?;
    }
    Ok(())
}

struct Generator(Rng);

impl Generator {
    fn pick<T: Clone>(&mut self, values: &[T]) -> T {
        values[self.0.usize(..values.len())].clone()
    }

    fn list(&mut self, counts: &[usize], mut item: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.pick(counts)).map(|_| item(self)).collect()
    }

    fn selector(&mut self, key: &str, values: &[&str]) -> Value {
        let (value, operator) = (self.pick(values), self.pick(&["In", "NotIn"]));
        self.pick(&[
            json!({}),
            json!({ "matchLabels": { key: value } }),
            json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": [value, "z"] }] }),
        ])
    }

    fn block(&mut self) -> (&'static str, Vec<&'static str>) {
        self.pick(&[
            ("0.0.0.0/0", vec!["10.244.0.0/16"]),
            ("10.244.0.0/16", vec!["10.244.1.0/24", "10.244.0.2/32"]),
            ("::/0", vec!["fd00:244:1::/64"]),
            ("fd00:244:1::/64", vec![]),
        ])
    }

    fn network_policy(&mut self) -> Value {
        let peer = |this: &mut Self| {
            let (pods, namespaces, (cidr, except)) =
                (this.selector("app", &APPS), this.selector(NAME, &NAMESPACES), this.block());
            this.pick(&[
                json!({ "podSelector": pods }),
                json!({ "namespaceSelector": namespaces, "podSelector": pods }),
                json!({ "ipBlock": { "cidr": cidr, "except": except } }),
            ])
        };
        // A wide range has enough blocks to be looked up in maps.
        let ports = [
            json!({ "port": 80 }),
            json!({ "port": "web" }),
            json!({ "protocol": "UDP" }),
            json!({ "port": 81, "endPort": 9000 }),
        ];
        let rules = |this: &mut Self, key: &str| {
            this.list(&[1, 2, 3], |this| json!({ key: this.list(&[0, 1, 2], peer), "ports": this.list(&[0, 1, 2], |this| this.pick(&ports)) }))
        };
        json!({
            "podSelector": self.selector("app", &APPS),
            "policyTypes": self.pick(&[json!(["Ingress"]), json!(["Egress"]), json!(["Ingress", "Egress"])]),
            "ingress": rules(self, "from"),
            "egress": rules(self, "to"),
        })
    }

    fn cluster_policy(&mut self, priority: u8) -> Value {
        let pods = |this: &mut Self| {
            let (pods, namespaces) = (this.selector("app", &APPS), this.selector(NAME, &NAMESPACES));
            this.pick(&[
                json!({ "namespaces": namespaces }),
                json!({ "pods": { "namespaceSelector": namespaces, "podSelector": pods } }),
            ])
        };
        let any = |this: &mut Self| {
            let choices = [
                pods(this),
                json!({ "nodes": this.selector("app", &APPS) }),
                json!({ "networks": [this.block().0] }),
            ];
            this.pick(&choices)
        };
        let protocols = [
            json!({ "udp": { "destinationPort": { "number": 53 } } }),
            json!({ "tcp": { "destinationPort": { "range": { "start": 81, "end": 9000 } } } }),
            json!({ "destinationNamedPort": "web" }),
        ];
        let rule = |this: &mut Self, key: &str, peers: Value| {
            let protocols = this.list(&[0, 1, 2], |this| this.pick(&protocols));
            json!({ "action": this.pick(&["Accept", "Deny", "Pass"]), key: peers, "protocols": protocols })
        };
        json!({
            "tier": self.pick(&["Admin", "Baseline"]),
            "priority": priority,
            "subject": pods(self),
            "ingress": self.list(&[0, 1, 3], |this| { let peers = this.list(&[1, 2], pods); rule(this, "from", peers) }),
            "egress": self.list(&[0, 1, 3], |this| { let peers = this.list(&[1, 2], any); rule(this, "to", peers) }),
        })
    }
}

struct Attempt<'a> {
    from: &'a End,
    to: &'a End,
    family: Family,
    protocol: Protocol,
    port: u16,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Whether the list is empty, or any item matches.
fn admits(list: &Value, matches: impl FnMut(&Value) -> bool) -> bool {
    items(list).is_empty() || items(list).iter().any(matches)
}

fn matches(selector: &Value, labels: &Value) -> bool {
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(|term| {
            items(&term["values"]).contains(&labels[term["key"].as_str().unwrap()])
                == (term["operator"] == "In")
        })
}

impl End {
    fn is_pod(&self, namespaces: &Value, pods: &Value) -> bool {
        let metadata = &self.object["metadata"];
        self.object["kind"] == "Pod"
            && matches(namespaces, &json!({ NAME: metadata["namespace"] }))
            && matches(pods, &metadata["labels"])
    }
}

impl Attempt<'_> {
    /// The cluster policies must be in the order of their priorities.
    fn is_allowed(&self, policies: &[Value]) -> bool {
        let side = |(direction, kind, key, subject, peer): (&str, &str, &str, &End, &End)| {
            let tier = |tier: &str| {
                let specs = policies.iter().map(|policy| &policy["spec"]);
                let selecting = specs.filter(|spec| {
                    spec["tier"] == tier && self.is_peer(&spec["subject"], subject, &Value::Null)
                });
                let rule = selecting.flat_map(|spec| items(&spec[direction])).find(|rule| {
                    admits(&rule[key], |wanted| self.is_peer(wanted, peer, &Value::Null))
                        && admits(&rule["protocols"], |wanted| self.has_protocol(wanted))
                });
                rule.filter(|rule| rule["action"] != "Pass").map(|rule| rule["action"] == "Accept")
            };
            let home = json!({ "matchLabels": { NAME: subject.object["metadata"]["namespace"] } });
            let isolating = Vec::from_iter(policies.iter().filter(|policy| {
                policy["metadata"]["namespace"] == subject.object["metadata"]["namespace"]
                    && items(&policy["spec"]["policyTypes"]).contains(&kind.into())
                    && subject.is_pod(&home, &policy["spec"]["podSelector"])
            }));
            let is_listed =
                isolating.iter().flat_map(|policy| items(&policy["spec"][direction])).any(|rule| {
                    admits(&rule[key], |wanted| self.is_peer(wanted, peer, &home))
                        && admits(&rule["ports"], |wanted| self.has_port(wanted))
                });
            tier("Admin")
                .or((!isolating.is_empty()).then_some(is_listed))
                .or_else(|| tier("Baseline"))
                .unwrap_or(true)
        };
        side(("egress", "Egress", "to", self.from, self.to))
            && side(("ingress", "Ingress", "from", self.to, self.from))
    }

    /// `home` selects the namespace of a NetworkPolicy.
    fn is_peer(&self, wanted: &Value, end: &End, home: &Value) -> bool {
        let address = self.family.pick(&end.addresses).unwrap();
        let has = |range: &Value| range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&address);
        match wanted.as_object().unwrap().iter().next().unwrap() {
            (key, block) if key == "ipBlock" => {
                has(&block["cidr"]) && !items(&block["except"]).iter().any(has)
            }
            (key, ranges) if key == "networks" => items(ranges).iter().any(has),
            (key, nodes) if key == "nodes" => {
                end.object["kind"] == "Node" && matches(nodes, &end.object["metadata"]["labels"])
            }
            (key, namespaces) if key == "namespaces" => end.is_pod(namespaces, &Value::Null),
            (key, pods) if key == "pods" => end.is_pod(&pods["namespaceSelector"], &pods["podSelector"]),
            _ => end.is_pod(wanted.get("namespaceSelector").unwrap_or(home), &wanted["podSelector"]),
        }
    }

    fn is_named_port(&self) -> bool {
        self.protocol == Protocol::Tcp
            && self.to.object["spec"]["containers"][0]["ports"][0]["containerPort"] == self.port
    }

    fn is_between(&self, first: &Value, last: Option<&Value>) -> bool {
        first.is_null() || (first.as_u64()..=last.unwrap_or(first).as_u64()).contains(&Some(self.port.into()))
    }

    fn has_port(&self, wanted: &Value) -> bool {
        if wanted["port"].is_string() {
            return self.is_named_port();
        }
        (wanted["protocol"] == "UDP") == (self.protocol == Protocol::Udp)
            && self.is_between(&wanted["port"], wanted.get("endPort"))
    }

    fn has_protocol(&self, wanted: &Value) -> bool {
        let ports = &wanted[self.protocol.to_string()]["destinationPort"];
        match ports.get("range") {
            Some(range) => self.is_between(&range["start"], range.get("end")),
            None => {
                ports["number"] == self.port
                    || wanted["destinationNamedPort"].is_string() && self.is_named_port()
            }
        }
    }
}
