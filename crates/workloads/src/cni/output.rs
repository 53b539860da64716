//! Formats a plugin's result or error in the runtime's version of the CNI specification.

use std::net::IpAddr;

use ipnet::IpNet;
use selvedge_model::DOMAIN;
use serde_json::{Value, json};

use crate::{Attached, Failure, plugin::CallError};

/// In ascending order, which is also their order as strings.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// CNI error codes. Codes below 100 are defined by the specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Version = 1,
    Unknown = 3,
    Environment = 4,
    Io = 5,
    Decoding = 6,
    Configuration = 7,
    TryAgain = 11,
    Unavailable = 50,
    Refused = 100,
}

impl Code {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }
}

#[derive(Debug)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn to_json(&self, version: &str) -> Value {
        json!({ "cniVersion": version, "code": self.code as u32, "msg": self.message })
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        let code = match error {
            _ if error.is_transient() => Code::TryAgain,
            CallError::Agent(Failure::Unknown(_)) => Code::Unknown,
            CallError::Agent(_) => Code::Refused,
            CallError::Unreachable(..) | CallError::Io(_) => Code::Io,
        };
        code.error(error.to_string())
    }
}

/// Builds the result of ADD by appending to the result of the previous plugins in the chain.
pub fn result(
    version: &str,
    previous: Option<&Value>,
    name: &str,
    sandbox: &str,
    attached: &Attached,
) -> Value {
    let mut result =
        previous.filter(|previous| previous.is_object()).cloned().unwrap_or_else(|| json!({ "dns": {} }));
    let list = |key: &str| result[key].as_array().cloned().unwrap_or_default();
    let (mut interfaces, mut ips, mut routes) = (list("interfaces"), list("ips"), list("routes"));

    let host = json!({ "name": attached.host_link, "mac": attached.host_mac });
    for mut interface in [host, json!({ "name": name, "mac": attached.mac, "sandbox": sandbox })] {
        if version >= "1.1.0" {
            interface["mtu"] = attached.mtu.into();
        }
        interfaces.push(interface);
    }
    for &(address, gateway) in &attached.addresses {
        let mut ip =
            json!({ "address": IpNet::from(address), "gateway": gateway, "interface": interfaces.len() - 1 });
        if version < "1.0.0" {
            ip["version"] = if address.is_ipv4() { "4" } else { "6" }.into();
        }
        ips.push(ip);
    }
    routes.extend(
        attached.routes.iter().map(|(destination, gateway)| json!({ "dst": destination, "gw": gateway })),
    );

    if !attached.name_servers.is_empty() && result["dns"]["nameservers"].is_null() {
        result["dns"] = json!({ "nameservers": attached.name_servers, "search": [DOMAIN] });
    }
    result["cniVersion"] = version.into();
    (result["interfaces"], result["ips"], result["routes"]) = (interfaces.into(), ips.into(), routes.into());
    result
}

pub fn addresses(result: &Value) -> Vec<IpAddr> {
    let ips = result["ips"].as_array().into_iter().flatten();
    ips.filter_map(|ip| Some(ip["address"].as_str()?.parse::<IpNet>().ok()?.addr())).collect()
}
