//! The peers that a standalone service or container allows, as its operator writes them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize};
use serde_with::SerializeDisplay;

use crate::{
    Invalid, PortRange, Protocol, ServiceName, Subnet, check_name, policy::Direction, user_input,
    words::quoted,
};

/// None leaves a direction unrestricted, and an empty list allows nobody.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllowLists {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<Vec<AllowedPeer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Vec<AllowedPeer>>,
}

impl AllowLists {
    pub fn get(&self, direction: Direction) -> Option<&[AllowedPeer]> {
        if direction == Direction::Ingress { self.from.as_deref() } else { self.to.as_deref() }
    }

    pub fn restricts(&self) -> bool {
        self.from.is_some() || self.to.is_some()
    }

    /// The services that either list names.
    pub fn services(&self) -> impl Iterator<Item = &ServiceName> {
        self.from.iter().chain(&self.to).flatten().filter_map(|peer| match &peer.name {
            PeerName::Service(name) => Some(name),
            _ => None,
        })
    }
}

/// `NAME[:PORTS[/PROTOCOL]]`.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct AllowedPeer {
    pub name: PeerName,
    /// The ports that the connection arrives at. None allows every protocol.
    pub ports: Option<(Protocol, PortRange)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerName {
    Service(ServiceName),
    /// Every container of a Compose project.
    Project(String),
    Range(Subnet),
}

const PROJECT_PREFIX: &str = "project:";

impl AllowedPeer {
    fn parse(text: &str) -> Result<Self, Invalid> {
        let (name, ports) = split_ports(text);
        let ports = ports.map(|text| {
            let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
            Ok((protocol.parse()?, ports.parse()?))
        });
        Ok(Self { name: name.parse()?, ports: ports.transpose()? })
    }
}

/// An IPv6 address has colons of its own, so ports can follow it only after a prefix length or brackets.
fn split_ports(text: &str) -> (&str, Option<&str>) {
    if let Some((address, ports)) = text.strip_prefix('[').and_then(|rest| rest.split_once("]:")) {
        return (address, Some(ports));
    }
    let head = text.split('/').next().unwrap_or_default();
    let start = match head {
        _ if text.starts_with(PROJECT_PREFIX) => PROJECT_PREFIX.len(),
        _ if head.matches(':').count() > 1 => head.len(),
        _ => 0,
    };
    match text[start..].find(':') {
        Some(colon) => (&text[..start + colon], Some(&text[start + colon + 1..])),
        None => (text, None),
    }
}

impl FromStr for PeerName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_dotted_number = text.contains('.') && text.chars().all(|c| c.is_ascii_digit() || c == '.');
        if let Some(project) = text.strip_prefix(PROJECT_PREFIX) {
            check_name("project", project).map(|()| Self::Project(project.into()))
        } else if is_dotted_number || text.contains([':', '/']) {
            text.parse().map(Self::Range)
        } else {
            check_name("service", text).map(|()| Self::Service(ServiceName::new(text)))
        }
    }
}

impl FromStr for AllowedPeer {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text.trim()).map_err(|reason| Invalid(format!("peer {}: {reason}", quoted(text))))
    }
}

impl<'de> Deserialize<'de> for AllowedPeer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        user_input::parsed(deserializer, "a peer such as web, \"project:shop\" or \"192.0.2.0/24:443\"")
    }
}

impl fmt::Display for AllowedPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            PeerName::Service(name) => write!(f, "{name}")?,
            PeerName::Project(name) => write!(f, "{PROJECT_PREFIX}{name}")?,
            PeerName::Range(range) => write!(f, "{range}")?,
        }
        match self.ports {
            None => Ok(()),
            Some((Protocol::Tcp, ports)) => write!(f, ":{ports}"),
            Some((protocol, ports)) => write!(f, ":{ports}/{protocol}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_printed_in_a_form_that_reads_back() {
        for (text, printed) in [
            ("db.shop", "db.shop"),
            ("db:5432/tcp", "db:5432"),
            ("dns:53/udp", "dns:53/udp"),
            ("project:shop:8000-8009", "project:shop:8000-8009"),
            ("192.0.2.7:53/udp", "192.0.2.7/32:53/udp"),
            ("0.0.0.0/0:443", "0.0.0.0/0:443"),
            ("::/0:53/udp", "::/0:53/udp"),
            ("2001:db8::1:443", "2001:db8::1:443/128"),
            ("[2001:db8::1]:443", "2001:db8::1/128:443"),
        ] {
            let peer: AllowedPeer = text.parse().unwrap();
            assert_eq!(peer.to_string(), printed);
            assert_eq!(printed.parse(), Ok(peer));
        }
    }

    #[test]
    fn a_typo_is_an_error() {
        for text in [
            "",
            "*",
            "Web",
            "web:",
            "web:0",
            "project:",
            "projekt:shop",
            "10.0.0.300",
            "10.0.0.1/8",
            "db:53/icmp",
        ] {
            assert!(text.parse::<AllowedPeer>().is_err(), "{text:?}");
        }
    }
}
