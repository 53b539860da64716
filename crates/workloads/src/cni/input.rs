//! Parses what a runtime passes to a CNI plugin in the environment and on standard input.

use std::{collections::HashMap, fs::File, net::IpAddr, num::NonZeroU16, path::PathBuf};

use selvedge_model::{
    HostPort, Invalid, Membership, NamespaceName, NetworkName, Protocol, ServiceName, Weight, check_name,
    policy::Pod,
    short_id,
    words::{abridged, quoted},
};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::{
    bandwidth::Bandwidth,
    output::{Code, Error},
};
use crate::{Attach, Interface, Placement, Request, host_port_limits, socket};

/// Only the fields that every command needs are parsed up front, so that an error in another field cannot make DEL
/// fail.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Configuration {
    #[serde(default)]
    name: String,
    #[serde(default, rename = "type")]
    pub plugin: String,
    #[serde(default = "default_socket")]
    pub socket: PathBuf,
    pub prev_result: Option<Value>,
    #[serde(default)]
    runtime_config: Value,
    #[serde(default)]
    args: Value,
    /// The Selvedge network. `name` does not choose it, because any name has always meant the default network.
    #[serde(default)]
    network: Value,
    #[serde(default)]
    internal: Value,
    #[serde(rename = "cni.dev/valid-attachments", default, deserialize_with = "null_as_empty")]
    valid_attachments: Option<Vec<Attachment>>,
}

fn default_socket() -> PathBuf {
    socket::path(selvedge_files::RUN_DIR.as_ref())
}

/// Go encodes an empty list as `null`. That means no attachment is valid, whereas a missing key means the runtime did
/// not say.
fn null_as_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Attachment>>, D::Error> {
    Option::deserialize(deserializer).map(|list| Some(list.unwrap_or_default()))
}

#[derive(Debug, Deserialize)]
struct Attachment {
    #[serde(rename = "containerID")]
    container: String,
    ifname: String,
}

/// The keys are in lower case, because [`PortMapping::read`] converts them first.
#[derive(Deserialize)]
struct PortMapping {
    #[serde(rename = "hostport")]
    host_port: u16,
    #[serde(rename = "containerport")]
    container_port: NonZeroU16,
    #[serde(default)]
    protocol: String,
    /// Runtimes send an empty string to mean every address.
    #[serde(default, rename = "hostip")]
    host_ip: String,
}

impl PortMapping {
    const KEYS: [&str; 4] = ["hostport", "containerport", "protocol", "hostip"];

    /// Go's JSON decoder ignores the case of keys, so runtimes spell them differently. containerd capitalises them.
    fn read(fields: Map<String, Value>) -> Result<Self, Invalid> {
        let is_unknown = |key: &&String| !Self::KEYS.contains(&key.to_lowercase().as_str());
        // An unknown key may be a misspelt hostIP. Ignoring it would open the port on every address.
        if let Some(key) = fields.keys().find(is_unknown)
            && !fields.keys().any(|key| key.eq_ignore_ascii_case("hostIP"))
        {
            return Err(Invalid(format!(
                "portMappings: unknown key {}; there are hostPort, containerPort, protocol and hostIP",
                quoted(key)
            )));
        }
        let lower_case = fields.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
        Self::deserialize(Value::Object(lower_case)).map_err(|error| unreadable_mappings(&error))
    }

    fn host_port(&self) -> Result<HostPort, Invalid> {
        let not_an_address = |_| Invalid(format!("hostIP {} is not an IP address", quoted(&self.host_ip)));
        let address = Some(&self.host_ip).filter(|text| !text.is_empty()).map(|text| text.parse::<IpAddr>());
        Ok(HostPort {
            address: address.transpose().map_err(not_an_address)?.map(|address| address.to_canonical()),
            protocol: if self.protocol.is_empty() { Protocol::Tcp } else { self.protocol.parse()? },
            port: self.host_port,
            target: self.container_port.get(),
        })
    }
}

impl Configuration {
    pub fn parse(input: &[u8]) -> Result<Self, Error> {
        let input = strip_bom(input);
        let parsed: Self = serde_json::from_slice(input).map_err(|error| {
            Code::Decoding
                .error(format!("the configuration cannot be read: {}", abridged(&error.to_string())))
        })?;
        match version(input) {
            Some(_) => Ok(parsed),
            None => Err(Code::Version.error("the configuration has no cniVersion")),
        }
    }

    pub fn attach(&self, interface: Interface) -> Result<Attach, Error> {
        let arguments = self.arguments(&std::env::var("CNI_ARGS").unwrap_or_default());
        let argument =
            |key: &str| arguments.get(key).map(|value| value.trim()).filter(|value| !value.is_empty());
        let invalid = |Invalid(reason)| Code::Configuration.error(reason);

        let name = argument("SELVEDGE_NAME").or(argument("K8S_POD_NAME"));
        let name = name.unwrap_or_else(|| short_id(&interface.container)).to_owned();
        if name.len() > 253 || name.contains(|c: char| c.is_control() || c.is_whitespace()) {
            return Err(invalid(Invalid(format!(
                "workload name {} is too long, or has white space",
                quoted(&name)
            ))));
        }
        let mut services = Vec::new();
        for service in
            argument("SELVEDGE_SERVICE").into_iter().flat_map(|list| list.split(',')).map(str::trim)
        {
            check_name("service", service).map_err(invalid)?;
            services.push(ServiceName::new(service));
        }
        services.sort();
        services.dedup();
        let weight = argument("SELVEDGE_WEIGHT").map_or(Ok(Weight::default()), str::parse);
        let weight = weight.map_err(invalid)?;
        let host_ports = self.host_ports().map_err(invalid)?;
        // Only Podman passes aliases, and it passes at least one for every container.
        let aliases = self.runtime_config["aliases"][&self.name].as_array();
        let ports_are_held = aliases.is_some();
        let aliases = aliases.into_iter().flatten().filter_map(Value::as_str);
        let aliases = interface.aliases(aliases);
        let pod = argument("K8S_POD_NAMESPACE").zip(argument("K8S_POD_NAME")).map(|(namespace, name)| Pod {
            namespace: NamespaceName::new(namespace),
            name: name.into(),
            uid: argument("K8S_POD_UID").map(Into::into),
        });
        Ok(Attach {
            interface,
            network: self.name.clone(),
            name,
            services,
            weight,
            host_ports,
            aliases,
            ports_are_held,
            pod,
        })
    }

    pub fn bandwidth(&self) -> Result<Bandwidth, Error> {
        Bandwidth::read(&self.runtime_config["bandwidth"])
            .map_err(|Invalid(reason)| Code::Configuration.error(reason))
    }

    pub fn placement(&self) -> Result<Placement, Error> {
        let arguments = self.arguments(&std::env::var("CNI_ARGS").unwrap_or_default());
        self.read_placement(&arguments).map_err(|Invalid(reason)| Code::Configuration.error(reason))
    }

    fn read_placement(&self, arguments: &HashMap<String, String>) -> Result<Placement, Invalid> {
        let name = match &self.network {
            Value::Null => NetworkName::default(),
            Value::String(name) => NetworkName::parse(name)?,
            _ => return Err(Invalid("\"network\" must be a string".into())),
        };
        let is_internal = Option::deserialize(&self.internal)
            .map_err(|_| Invalid("\"internal\" must be true or false".into()))?;
        // Podman passes one address as an argument, and several through the capability `ips`.
        let listed = self.runtime_config["ips"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let argument = arguments.get("IP").into_iter().flat_map(|list| list.split(','));
        let mut addresses = Vec::new();
        for text in listed.chain(argument).filter(|text| !text.is_empty()) {
            let address = text.split_once('/').map_or(text, |(address, _)| address).parse();
            addresses.push(address.map_err(|_| Invalid(format!("{} is not an IP address", quoted(text))))?);
        }
        Ok(Placement { network: Membership::new(name, is_internal == Some(true))?, addresses })
    }

    /// Builds the request for CNI GC. Returns None if the runtime did not list the attachments that are still valid.
    pub fn collect(&self) -> Option<Request> {
        let interface =
            |valid: &Attachment| Interface { container: valid.container.clone(), name: valid.ifname.clone() };
        let keep = self.valid_attachments.as_ref()?.iter().map(interface).collect();
        Some(Request::Collect { network: self.name.clone(), keep })
    }

    /// By convention, the configuration's labels win over `CNI_ARGS`.
    fn arguments(&self, cni_args: &str) -> HashMap<String, String> {
        let labels = self.args["cni"]["labels"].as_array().into_iter().flatten();
        let labels = labels.filter_map(|label| label["key"].as_str().zip(label["value"].as_str()));
        let pairs = cni_args.split(';').filter_map(|pair| pair.split_once('='));
        pairs.chain(labels).map(|(key, value)| (key.into(), value.into())).collect()
    }

    fn host_ports(&self) -> Result<Vec<HostPort>, Invalid> {
        let mappings = Option::<Vec<Map<String, Value>>>::deserialize(&self.runtime_config["portMappings"])
            .map_err(|error| unreadable_mappings(&error))?;
        let mut host_ports = Vec::new();
        for fields in mappings.into_iter().flatten() {
            let mapping = PortMapping::read(fields)?;
            // A host port of 0 means that the container port is declared but not published.
            if mapping.host_port != 0 {
                host_ports.push(mapping.host_port()?);
            }
        }
        host_port_limits::check_workload(host_ports.len())?;
        Ok(host_ports)
    }
}

fn unreadable_mappings(error: &serde_json::Error) -> Invalid {
    Invalid(format!("portMappings: {}", abridged(&error.to_string())))
}

fn strip_bom(input: &[u8]) -> &[u8] {
    input.strip_prefix("\u{feff}".as_bytes()).unwrap_or(input)
}

pub fn version(input: &[u8]) -> Option<String> {
    let configuration: Value = serde_json::from_slice(strip_bom(input)).ok()?;
    configuration["cniVersion"].as_str().map(str::to_owned)
}

pub fn variable(name: &str) -> Result<String, Error> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| Code::Environment.error(format!("{name} is not set")))
}

pub fn interface() -> Result<Interface, Error> {
    let container = variable("CNI_CONTAINERID")?;
    let name = variable("CNI_IFNAME")?;
    if container.len() > 253 || !container.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
        return Err(
            Code::Environment.error(format!("CNI_CONTAINERID {} is not a container id", quoted(&container)))
        );
    }
    // The kernel would treat a name that contains '%' as a template, such as `eth%d`.
    let forbidden = |c: char| "/:%".contains(c) || c.is_whitespace() || c.is_control();
    if name.len() >= libc::IFNAMSIZ || name == "." || name == ".." || name.contains(forbidden) {
        return Err(Code::Environment.error(format!("CNI_IFNAME {} cannot name an interface", quoted(&name))));
    }
    Ok(Interface { container, name })
}

pub fn namespace() -> Result<(String, File), Error> {
    use std::os::unix::fs::MetadataExt;

    let path = variable("CNI_NETNS")?;
    let file = File::open(&path)
        .map_err(|error| Code::Unknown.error(format!("CNI_NETNS {}: {error}", abridged(&path))))?;
    let identity =
        |metadata: std::io::Result<std::fs::Metadata>| metadata.ok().map(|file| (file.dev(), file.ino()));
    if identity(file.metadata()) == identity(std::fs::metadata("/proc/self/ns/net")) {
        return Err(Code::Environment.error(format!("CNI_NETNS {path} is the node's own network namespace")));
    }
    Ok((path, file))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configuration(rest: &str) -> Configuration {
        Configuration::parse(format!(r#"{{"cniVersion": "1.1.0", "name": "n"{rest}}}"#).as_bytes()).unwrap()
    }

    #[test]
    fn port_mappings_are_read_as_each_runtime_writes_them() {
        let ports = |list: &str| {
            configuration(&format!(r#", "runtimeConfig": {{"portMappings": {list}}}"#)).host_ports()
        };
        let expected = Ok(vec![HostPort { address: None, protocol: Protocol::Tcp, port: 8080, target: 80 }]);
        assert_eq!(ports(r#"[{"hostPort": 8080, "containerPort": 80}]"#), expected);
        assert_eq!(
            ports(r#"[{"HostPort": 8080, "ContainerPort": 80, "Protocol": "TCP", "HostIP": ""}]"#),
            expected
        );
        assert_eq!(ports("null"), Ok(vec![]));
        assert!(ports(r#"[{"hostPort": 70000, "containerPort": 80}]"#).unwrap_err().0.contains("70000"));
    }

    #[test]
    fn too_many_port_mappings_are_refused() {
        let mut configuration = configuration("");
        let mapping = serde_json::json!({ "hostPort": 8080, "containerPort": 80 });
        configuration.runtime_config["portMappings"] = vec![mapping; 75_001].into();
        assert!(configuration.host_ports().unwrap_err().0.contains("maps 75001 host ports"));
    }

    #[test]
    fn a_host_address_is_never_lost() {
        let address = |member: &str| {
            let mapping = format!(r#"{{"hostPort": 8080, "containerPort": 80, {member}}}"#);
            let ports =
                configuration(&format!(r#", "runtimeConfig": {{"portMappings": [{mapping}]}}"#)).host_ports();
            ports.map(|ports| ports[0].address).map_err(|error| error.0)
        };
        assert_eq!(address(r#""hostip": "127.0.0.1""#), Ok(Some([127, 0, 0, 1].into())));
        assert_eq!(address(r#""hostIP": "", "name": "http""#), Ok(None));
        assert!(address(r#""host_ip": "127.0.0.1""#).unwrap_err().contains("unknown key \"host_ip\""));
        assert!(address(r#""hostIP": " ""#).unwrap_err().contains("is not an IP address"));
    }

    #[test]
    fn only_the_network_key_leaves_the_default_network() {
        let network =
            |rest| configuration(rest).read_placement(&HashMap::new()).map(|placement| placement.network);
        assert_eq!(network(""), Ok(Membership::default()));
        assert_eq!(
            network(r#", "network": "back", "internal": true"#),
            Membership::new(NetworkName::new("back"), true)
        );
        for invalid in [
            r#", "network": """#,
            r#", "network": 1"#,
            r#", "internal": true"#,
            r#", "network": "a", "internal": "yes""#,
        ] {
            assert!(network(invalid).is_err(), "{invalid}");
        }
    }

    #[test]
    fn nothing_is_collected_unless_the_runtime_lists_what_is_valid() {
        assert!(configuration("").collect().is_none());
        let all = configuration(r#", "cni.dev/valid-attachments": null"#).collect();
        assert!(matches!(all, Some(Request::Collect { keep, .. }) if keep.is_empty()));
    }
}
