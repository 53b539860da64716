//! `docker network inspect`, with or without `-v`. People paste arbitrary fragments, so this is not a strict JSON
//! parser. It follows the brackets that are present, and where they are missing, a repeated key starts the next object.

use std::net::IpAddr;

use ipnet::IpNet;
use selvedge_netlink::route::Mac;

use crate::facts::{Endpoint, EndpointKind, Facts, Location, Network, Service};

const KEYS: [&str; 12] = [
    "Name",
    "Scope",
    "Driver",
    "EndpointID",
    "MacAddress",
    "IPv4Address",
    "IPv6Address",
    "EndpointIP",
    "Host IP",
    "VIP",
    "LocalLBIndex",
    "Id",
];
const MAX_DEPTH: usize = 32;

/// Whether the line is part of JSON output. A line of only closing brackets counts only inside JSON.
pub fn is_json(line: &str, is_inside_json: bool) -> bool {
    let rest = line.trim_start_matches(['{', '}', '[', ']', ',', ' ']);
    let Some((_, remainder)) = rest.strip_prefix('"').and_then(|quoted| quoted.split_once('"')) else {
        return rest.is_empty() && (is_inside_json || line.contains(['{', '[']));
    };
    remainder.trim_start().starts_with(':')
        || is_inside_json && remainder.trim_matches([',', ' ', ']']).is_empty()
}

#[derive(Default)]
pub struct InspectParser<'a> {
    /// The most recently named network.
    pub network: Network<'a>,
    /// The objects and arrays whose opening bracket was seen, innermost last.
    open: Vec<Object<'a>>,
    /// Collects the fields outside any bracket.
    unbracketed: Object<'a>,
    key: Option<&'a str>,
}

#[derive(Default)]
struct Object<'a> {
    key: Option<&'a str>,
    fields: Vec<(&'a str, &'a str, Location<'a>)>,
    /// Values collected from nested objects and arrays.
    ports: Vec<u16>,
    tasks: Vec<IpAddr>,
    has_tasks: bool,
}

impl<'a> Object<'a> {
    fn field(&self, key: &str) -> Option<(&'a str, Location<'a>)> {
        self.fields
            .iter()
            .find(|(name, value, _)| *name == key && !value.is_empty())
            .map(|&(_, value, at)| (value, at))
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        self.field(key).map(|(value, _)| value)
    }
}

impl<'a> InspectParser<'a> {
    pub fn read(&mut self, line: Location<'a>, facts: &mut Facts<'a>) {
        let (mut rest, mut pair_start) = (line.text, line.text);
        while let Some(first) = rest.chars().next() {
            let start = rest;
            rest = &rest[first.len_utf8()..];
            let value = match first {
                '{' | '[' if self.open.len() < MAX_DEPTH => {
                    self.open.push(Object { key: self.key.take(), ..Object::default() });
                    continue;
                }
                '}' | ']' => {
                    self.close(facts, true);
                    continue;
                }
                '"' => {
                    let mut is_escaped = false;
                    let is_end = |character| {
                        let was_escaped = is_escaped;
                        is_escaped = !was_escaped && character == '\\';
                        !was_escaped && character == '"'
                    };
                    let value;
                    (value, rest) = rest.split_once(is_end).unwrap_or((rest, ""));
                    value
                }
                '0'..='9' => {
                    rest = start.trim_start_matches(|character: char| character.is_ascii_digit());
                    &start[..start.len() - rest.len()]
                }
                ',' => {
                    self.key = None;
                    continue;
                }
                _ => continue,
            };
            if let Some(remainder) = rest.trim_start().strip_prefix(':').filter(|_| first == '"') {
                (self.key, pair_start, rest) = (Some(value), start, remainder);
            } else {
                // If the key was on the previous line, the evidence starts at the beginning of this line.
                let text = &pair_start[..pair_start.len() - rest.len()];
                self.take(value, Location { text, ..line }, facts);
            }
        }
    }

    pub fn finish(mut self, facts: &mut Facts<'a>) {
        for _ in 0..=self.open.len() {
            self.close(facts, false);
        }
    }

    fn innermost(&mut self) -> &mut Object<'a> {
        self.open.last_mut().unwrap_or(&mut self.unbracketed)
    }

    fn take(&mut self, value: &'a str, at: Location<'a>, facts: &mut Facts<'a>) {
        let Some(key) = self.key.take() else {
            let port = value.split_once("Publish: ").and_then(|(_, port)| port.parse::<u16>().ok());
            return self.innermost().ports.extend(port);
        };
        // A user's labels may have any key.
        if !KEYS.contains(&key) || matches!(self.innermost().key, Some("Labels" | "Options" | "IPAM")) {
            return facts.others += 1;
        }
        if self.innermost().fields.iter().any(|(name, ..)| *name == key)
            || key == "Name" && self.innermost().get("VIP").is_some()
        {
            let done = std::mem::take(self.innermost());
            self.add(&done, facts, false);
        }
        self.innermost().fields.push((key, value, at));
        let name = self.innermost().get("Name");
        match key {
            "Id" if name.is_some() => self.network = Network { name, is_cluster_wide: None },
            "Scope" => {
                self.network =
                    Network { name: name.or(self.network.name), is_cluster_wide: Some(value != "local") }
            }
            "Driver" if value != "default" => self.network.is_cluster_wide = Some(value == "overlay"),
            "Name" if ["ingress", "docker_gwbridge", "bridge"].contains(&value) => {
                self.network = Network { name, is_cluster_wide: None }
            }
            _ => {}
        }
    }

    fn close(&mut self, facts: &mut Facts<'a>, is_complete: bool) {
        let was_opened = !self.open.is_empty();
        let mut done = self.open.pop().unwrap_or_else(|| std::mem::take(&mut self.unbracketed));
        self.add(&done, facts, is_complete && was_opened);
        let outer = self.innermost();
        match done.key {
            Some("Info") => outer.fields.append(&mut done.fields),
            Some("Ports") => outer.ports.append(&mut done.ports),
            Some("Tasks") => (outer.tasks, outer.has_tasks) = (done.tasks, true),
            _ => {
                outer.tasks.extend(done.get("EndpointIP").and_then(|address| address.parse::<IpAddr>().ok()))
            }
        }
    }

    fn add(&self, object: &Object<'a>, facts: &mut Facts<'a>, is_complete: bool) {
        let name = object.get("Name");
        let id = object.get("EndpointID");
        let network = self.network;
        let name = name.or(object.key.filter(|key| *key == "ingress-sbox").map(|_| "ingress-endpoint"));
        let mut mac = object.get("MacAddress").and_then(Mac::parse);
        let host = object.get("Host IP").and_then(|host| host.parse().ok());
        for key in ["IPv4Address", "IPv6Address", "EndpointIP", "MacAddress"] {
            let Some((text, at)) = object.field(key) else { continue };
            let address = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
            if address.is_some() || mac.is_some() {
                facts.endpoints.push(Endpoint {
                    at,
                    kind: EndpointKind::Docker,
                    name,
                    id,
                    network,
                    address,
                    mac: mac.take(),
                    is_local: key != "EndpointIP",
                    host,
                });
            }
        }
        if let Some(((address, at), name)) = object.field("VIP").zip(object.key.filter(|key| !key.is_empty()))
        {
            let mark =
                object.get("LocalLBIndex").and_then(|index| index.parse().ok()).filter(|&mark| mark > 0);
            let tasks = (is_complete && object.has_tasks && !facts.listing(at).is_partial)
                .then(|| object.tasks.iter().copied().collect());
            let ports = object.ports.iter().map(|&port| (port, port, None)).collect();
            facts.services.push(Service {
                at,
                name,
                ports,
                replicas: None,
                mark,
                address: address.parse().ok(),
                tasks,
            });
        }
    }
}
