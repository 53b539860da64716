//! Property tests for CNI configurations that have the right keys, with values of arbitrary shape.

use proptest::{collection::vec, prelude::*, sample::select};
use selvedge_model::check_name;
use serde_json::{Value, json};

use super::input::Configuration;
use crate::Interface;

const KEYS: &[&str] =
    &["hostPort", "containerPort", "protocol", "hostIP", "key", "value", "containerID", "ifname", "net"];
const WORDS: &[&str] = &[
    "",
    "tcp",
    "UDP",
    "::1",
    "10.0.0.1",
    "web",
    "a,,b",
    "A b",
    "0",
    "1001",
    "é\n",
    "SELVEDGE_SERVICE",
    "SELVEDGE_NAME",
    "SELVEDGE_WEIGHT",
];

fn value() -> impl Strategy<Value = Value> {
    let numbers = select(&[-1, 0, 80, 65_535, 65_536][..]).prop_map(Value::from);
    prop_oneof![1 => Just(Value::Null), 3 => numbers, 5 => select(WORDS).prop_map(Value::from)]
        .prop_recursive(2, 16, 4, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..3).prop_map(Value::from),
                vec((select(KEYS), inner), 0..5).prop_map(Value::from_iter)
            ]
        })
}

/// Usually generates a list of objects with these keys, and sometimes an arbitrary value.
fn list(keys: &'static [&'static str]) -> impl Strategy<Value = Value> {
    let object =
        vec(value(), keys.len()).prop_map(|values| Value::from_iter(keys.iter().copied().zip(values)));
    prop_oneof![1 => value(), 4 => vec(object, 0..3).prop_map(Value::from)]
}

proptest! {
    #[test]
    fn what_is_accepted_is_valid(ports in list(&["hostPort", "containerPort"]), labels in list(&["key", "value"]), aliases in value(), valid in list(&["containerID", "ifname"]), cut in 0..600_usize) {
        let document = json!({
            "cniVersion": "1.1.0",
            "name": "net",
            "args": { "cni": { "labels": labels } },
            "runtimeConfig": { "portMappings": ports, "aliases": { "net": aliases } },
        });
        let text = document.to_string().into_bytes();
        prop_assert_eq!(Configuration::parse(&text[..cut.min(text.len())]).is_ok(), cut >= text.len());

        // Parsing must succeed whatever the optional fields contain, or DEL would fail.
        let configuration = Configuration::parse(&text).ok().unwrap();
        if let Ok(attach) = configuration.attach(Interface { container: "c".into(), name: "eth0".into() }) {
            prop_assert!(attach.services.iter().all(|name| check_name("service", name.as_str()).is_ok()));
            prop_assert!(attach.host_ports.iter().all(|port| port.port > 0 && port.target > 0));
            prop_assert!(!attach.name.is_empty() && !attach.name.contains(char::is_whitespace));
        }
        let collecting = json!({ "cniVersion": "1.1.0", "cni.dev/valid-attachments": valid }).to_string();
        prop_assert!(Configuration::parse(collecting.as_bytes()).ok().is_none_or(|configuration| configuration.collect().is_some()));
    }
}
