//! What a view does with services that it cannot serve as declared.

use std::ops::Range;

use selvedge_model::{Scope, Service, Timestamp};

use super::*;
use crate::records::PublishedPort;

fn view() -> View {
    let swarm = SwarmRecord {
        range: "10.32.0.0/12".parse().unwrap(),
        port: 4789,
        ingress: None,
        ingress_is_encrypted: false,
        ingress_vni: None,
        defaults: Default::default(),
    };
    View { swarm: Some(swarm), ..View::new(NodeName::new("node")) }
}

fn service(name: &str, ports: Range<u16>, labels: &[(&str, &str)]) -> ServiceRecord {
    ServiceRecord {
        name: name.into(),
        created: Timestamp(0),
        labels: labels.iter().map(|(key, value)| (format!("selvedge.{key}"), (*value).into())).collect(),
        container_labels: Default::default(),
        ports: ports
            .map(|published| PublishedPort { protocol: Protocol::Tcp, published, target: 80 })
            .collect(),
        host_ports: Vec::new(),
        addresses: Vec::new(),
    }
}

/// Adds or replaces services, and returns the resulting changes to the host's services, by name.
fn set(view: &mut View, services: Vec<ServiceRecord>) -> BTreeMap<String, Option<Service>> {
    for service in services {
        let id = Id::from(service.name.as_str());
        view.dirty_services.insert(id.clone());
        view.services.insert(id, service);
    }
    let changes = view.take_changes(Instant::now()).host.into_iter();
    changes
        .filter_map(|change| match change {
            Change::Service(name, service) => Some((name.as_str().to_owned(), service)),
            _ => None,
        })
        .collect()
}

fn problems(view: &View) -> String {
    Vec::from_iter(view.problems().map(|problem| problem.to_string())).join("\n")
}

#[test]
fn a_restricted_service_over_the_limit_is_closed_until_it_fits() {
    let addresses = Vec::from_iter((0..200).map(|host| format!("192.0.2.{host}"))).join(",");
    let wide = |name, ports| service(name, ports, &[("publish-address", &addresses)]);
    let mut on_host = wide("on-host", 10_000..11_000);
    on_host.host_ports = std::mem::take(&mut on_host.ports);
    let mut view = view();

    let changes = set(&mut view, vec![wide("wide", 10_000..11_000), on_host, service("web", 80..81, &[])]);
    let present = changes.iter().filter(|(_, service)| service.is_some()).map(|(name, _)| name.as_str());
    assert_eq!(Vec::from_iter(present), ["(over a limit)", "web", "web (relay)"]);
    let closed = &changes["(over a limit)"].as_ref().unwrap().ports;
    assert!(closed.len() == 2000 && closed.iter().all(|port| port.scope == Scope::Closed));
    assert!(problems(&view).contains("its ports are closed: it needs 203000 frontends"));

    let changes = set(&mut view, vec![wide("wide", 10_000..10_001), service("on-host", 0..0, &[])]);
    assert!(changes["(over a limit)"].is_none() && changes["wide"].is_some());
    assert_eq!(problems(&view), "");
}

#[test]
fn an_unrestricted_service_over_the_limit_stays_with_swarm() {
    let mut view = view();
    assert!(set(&mut view, vec![service("wide", 80..81, &[])])["wide"].is_some());
    let changes = set(&mut view, vec![service("wide", 10_000..60_001, &[])]);
    assert!(changes["wide"].is_none() && changes.values().all(Option::is_none));
    assert!(view.problems().count() == 1 && problems(&view).contains("its ports stay with Swarm"));
    assert_eq!(view.summary().ports_with_swarm, 50_001);
}

#[test]
fn source_ranges_without_ipv4_are_reported() {
    let mut view = view();
    set(&mut view, vec![service("web", 80..81, &[("source-ranges", "2001:db8::/32")])]);
    assert!(problems(&view).contains("none of its source ranges is IPv4"));
}
