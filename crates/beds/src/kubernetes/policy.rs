//! Network policies, and the Namespaces and Pods that they select. The methods do what a kubelet would.

use std::net::IpAddr;

use anyhow::{Context, Result};
use selvedge_lab::Plugin;
use serde_json::{Value, json};

use super::control_plane::ControlPlane;

impl ControlPlane {
    pub fn add_namespace(&self, name: &str, labels: Value) -> Result<()> {
        self.put(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } }))?;
        // No Pod is admitted without it.
        self.put(&json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": "default", "namespace": name } }))
    }

    /// Creates the Pod, and returns the plugin with the arguments that a runtime passes for it.
    pub fn schedule(&self, pod: &Value, plugin: Plugin) -> Result<Plugin> {
        let created = self.create(pod)?;
        let field = |key: &str| created["metadata"][key].as_str().context("the Pod lacks a field");
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_UID={}",
            field("namespace")?,
            field("name")?,
            field("uid")?
        );
        Ok(Plugin { arguments, ..plugin })
    }

    pub fn report_pod(&self, namespace: &str, name: &str, phase: &str, addresses: &[IpAddr]) -> Result<()> {
        let listed = Vec::from_iter(addresses.iter().map(|address| json!({ "ip": address })));
        let status = json!({ "phase": phase, "podIP": addresses[0], "podIPs": listed });
        self.patch(&format!("namespaces/{namespace}/pods/{name}/status"), json!({ "status": status }))
    }

    pub fn label_pod(&self, namespace: &str, name: &str, labels: Value) -> Result<()> {
        self.patch(
            &format!("namespaces/{namespace}/pods/{name}"),
            json!({ "metadata": { "labels": labels } }),
        )
    }
}

/// A Pod that is deleted at once, and whose TCP port `web` has this number.
pub fn pod(namespace: &str, name: &str, node: &str, labels: Value, web: u16) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "namespace": namespace, "name": name, "labels": labels },
        "spec": {
            "nodeName": node,
            "terminationGracePeriodSeconds": 0,
            "containers": [{ "name": "main", "image": "none", "ports": [{ "name": "web", "containerPort": web }] }],
        },
    })
}

pub fn network_policy(namespace: &str, name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "namespace": namespace, "name": name }, "spec": spec })
}

pub fn cluster_policy(name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": { "name": name }, "spec": spec })
}

/// The definition of ClusterNetworkPolicy, without a schema, so that the server also stores invalid objects.
pub fn cluster_policy_definition() -> Value {
    let schema =
        json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": "clusternetworkpolicies.policy.networking.k8s.io",
            "annotations": { "api-approved.kubernetes.io": "unapproved, for tests" },
        },
        "spec": {
            "group": "policy.networking.k8s.io",
            "scope": "Cluster",
            "names": { "plural": "clusternetworkpolicies", "kind": "ClusterNetworkPolicy" },
            "versions": [{ "name": "v1alpha2", "served": true, "storage": true, "schema": schema }],
        },
    })
}

/// The selector for one value of the label `app`.
pub fn app(name: &str) -> Value {
    json!({ "matchLabels": { "app": name } })
}
