//! Builders for Kubernetes objects.

use std::net::IpAddr;

use selvedge_lab::{Host, Workload};
use selvedge_model::Family::{self, V4, V6};
use serde_json::{Value, json};

/// The cluster address of the service with this number.
pub fn cluster_ip(number: u16, family: Family) -> IpAddr {
    let [high, low] = (0x100 + number).to_be_bytes();
    if family == V4 {
        [10, 96, high, low].into()
    } else {
        [0xfd00, 0x96, 0, 0, 0, 0, 0, 0x100 + number].into()
    }
}

/// An address outside the cluster's ranges. The client routes these addresses through the first node.
pub fn public_ip(number: u8, family: Family) -> IpAddr {
    if family == V4 {
        [203, 0, 113, number].into()
    } else {
        [0x2001, 0xdb8, 1, 0, 0, 0, 0, number.into()].into()
    }
}

pub fn subnet(node: usize, family: Family) -> String {
    if family == V4 { format!("10.244.{node}.0/24") } else { format!("fd00:244:{node}::/64") }
}

pub fn gateway(node: usize, family: Family) -> IpAddr {
    subnet(node, family).parse::<selvedge_model::Subnet>().unwrap().gateway()
}

/// A Node as a kubelet registers it in a cloud.
pub fn node(host: &Host, subnets: &[String]) -> Value {
    let addresses: Vec<_> =
        host.addresses.iter().map(|address| json!({ "type": "InternalIP", "address": address })).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": host.name },
        "spec": { "podCIDR": subnets.first(), "podCIDRs": subnets },
        "status": {
            "addresses": addresses,
            "conditions": [{ "type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated" }],
        },
    })
}

/// A Service with the ports `http` (80/tcp) and `dns` (53/udp). Their node ports are 30000 and 31000 plus `number`.
pub fn service(name: &str, number: u16, families: &[Family], more: Value) -> Value {
    let has_node_ports = matches!(more["spec"]["type"].as_str(), Some("NodePort" | "LoadBalancer"));
    let node_port = has_node_ports.then_some(30_000 + number);
    let addresses: Vec<_> = families.iter().map(|&family| cluster_ip(number, family)).collect();
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": name },
        "spec": {
            "clusterIP": addresses[0],
            "clusterIPs": addresses,
            "ipFamilies": Vec::from_iter(families.iter().map(Family::to_string)),
            "ipFamilyPolicy": if families.len() > 1 { "RequireDualStack" } else { "SingleStack" },
            "ports": [
                { "name": "http", "port": 80, "protocol": "TCP", "nodePort": node_port },
                { "name": "dns", "port": 53, "protocol": "UDP", "nodePort": node_port.map(|port| port + 1000) },
            ],
        },
    });
    with(service, more)
}

/// A load balancer's status.
pub fn ingress(addresses: impl IntoIterator<Item = IpAddr>, mode: &str) -> Value {
    let ingress: Vec<_> = addresses.into_iter().map(|ip| json!({ "ip": ip, "ipMode": mode })).collect();
    json!({ "loadBalancer": { "ingress": ingress } })
}

/// An EndpointSlice with the two ports of [`service`]. The part of `name` before the first dash names its Service.
pub fn slice(name: &str, family: Family, endpoints: impl IntoIterator<Item = Value>) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": { "name": name, "labels": { "kubernetes.io/service-name": name.split('-').next() } },
        "addressType": family.to_string(),
        "ports": [{ "name": "http", "port": 80, "protocol": "TCP" }, { "name": "dns", "port": 53, "protocol": "UDP" }],
        "endpoints": Vec::from_iter(endpoints),
    })
}

/// One slice for each family that the pods have.
pub fn slices(service: &str, pods: &[&Workload]) -> Vec<Value> {
    let families = [V4, V6].into_iter().filter(|&family| pods[0].address(family).is_some());
    let of = |family: Family| {
        let name = format!("{service}-{}", family.to_string().to_lowercase());
        slice(&name, family, pods.iter().map(|pod| endpoint(pod, family)))
    };
    families.map(of).collect()
}

pub fn endpoint(pod: &Workload, family: Family) -> Value {
    json!({ "addresses": [pod.address(family)], "nodeName": pod.plugin.node.name })
}

pub fn terminating(endpoint: Value) -> Value {
    with(endpoint, json!({ "conditions": { "ready": false, "serving": true, "terminating": true } }))
}

pub fn unready(endpoint: Value) -> Value {
    with(endpoint, json!({ "conditions": { "ready": false, "serving": false, "terminating": false } }))
}

/// Applies a JSON merge patch, and removes all nulls from the result.
pub fn with(mut base: Value, more: Value) -> Value {
    fn prune(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                for field in fields.values_mut() {
                    prune(field);
                }
            }
            Value::Array(items) => {
                for item in items {
                    prune(item);
                }
            }
            _ => {}
        }
    }

    match more {
        Value::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                base[&key] = with(base[&key].take(), value);
            }
        }
        other => base = other,
    }
    prune(&mut base);
    base
}
