//! Port mappings in Compose's syntax: `[[ADDRESS:]PUBLISHED:]TARGET[/PROTOCOL]`.

use std::{fmt, net::IpAddr, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Deserializer};
use serde_with::SerializeDisplay;

use crate::{Invalid, Protocol, words::quoted};

/// One port or a range of consecutive ports, never including 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    pub(crate) fn new(first: u16, last: u16) -> Self {
        debug_assert!(0 < first && first <= last);
        Self { first, last }
    }

    pub fn ports(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }
}

impl FromStr for PortRange {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let port = |text: &str| match text.trim().parse() {
            Ok(port) if port != 0 => Ok(port),
            _ => Err(Invalid(format!("{} is not a port from 1 to 65535", quoted(text.trim())))),
        };
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let first = port(first)?;
        let last = port(last)?;
        if first > last {
            return Err(Invalid(format!("the range {first}-{last} runs backwards")));
        }
        Ok(Self { first, last })
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.last != self.first { write!(f, "-{}", self.last) } else { Ok(()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Published {
    /// None for every address of every node.
    pub address: Option<IpAddr>,
    pub ports: PortRange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct PortMapping {
    /// None if the service answers only at its virtual address.
    pub published: Option<Published>,
    /// The ports of the backends and of the virtual address: either one port, or as many as are published.
    pub target: PortRange,
    pub protocol: Protocol,
}

impl PortMapping {
    fn new(published: Option<Published>, target: PortRange, protocol: Protocol) -> Result<Self, Invalid> {
        if let Some(Published { ports, .. }) = published {
            let outer = ports.ports().len();
            let inner = target.ports().len();
            if inner != 1 && inner != outer {
                return Err(Invalid(format!("{outer} published ports cannot map to {inner} target ports")));
            }
        }
        Ok(Self { published, target, protocol })
    }

    /// Each published port, with the target port that it leads to.
    pub fn pairs(self) -> impl Iterator<Item = (u16, u16)> {
        self.published
            .into_iter()
            .flat_map(|published| published.ports.ports())
            .zip(self.target.ports().cycle())
    }

    /// The number of virtual and published frontends, in a cluster with this many address families.
    pub(crate) fn frontend_count(self, families: usize) -> usize {
        let published = self.published.map_or(0, |Published { address, ports }| {
            ports.ports().len() * if address.is_some() { 1 } else { families }
        });
        published + self.target.ports().len() * families
    }

    fn parse(text: &str) -> Result<Self, Invalid> {
        let (rest, protocol) = text.rsplit_once('/').unwrap_or((text, "tcp"));
        let mut parts = rest.rsplitn(3, ':');
        let target = parts.next().unwrap_or_default();
        let ports = parts.next();
        let address = parts.next();
        if ports.is_some_and(|ports| ports.trim().is_empty()) {
            return Err(Invalid("name the published port: Selvedge does not pick one at random".into()));
        }
        let address = address.map(parse_address).transpose()?;
        let published = ports.map(str::parse).transpose()?.map(|ports| Published { address, ports });
        Self::new(published, target.parse()?, protocol.trim().parse()?)
    }
}

fn parse_address(text: &str) -> Result<IpAddr, Invalid> {
    if text.trim().is_empty() {
        let reason = "host_ip is empty; give an address, or leave it out to publish at every address";
        return Err(Invalid(reason.into()));
    }
    let bare = text.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text.trim());
    let address: IpAddr =
        bare.parse().map_err(|_| Invalid(format!("{} is not an IP address", quoted(text))))?;
    Ok(address.to_canonical())
}

impl FromStr for PortMapping {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text).map_err(|reason| Invalid(format!("port {}: {reason}", quoted(text))))
    }
}

impl fmt::Display for PortMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.published {
            Some(Published { address: Some(IpAddr::V6(address)), ports }) => {
                write!(f, "[{address}]:{ports}:")?
            }
            Some(Published { address: Some(address), ports }) => write!(f, "{address}:{ports}:")?,
            Some(Published { address: None, ports }) => write!(f, "{ports}:")?,
            None => {}
        }
        write!(f, "{}/{}", self.target, self.protocol)
    }
}

/// Compose's long syntax.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LongSyntax {
    target: PortRange,
    published: Option<PortRange>,
    #[serde(default, deserialize_with = "null_as_empty")]
    host_ip: Option<String>,
    protocol: Option<Protocol>,
}

/// A key whose value a template left blank must not count as absent, which would publish the port at every address.
fn null_as_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Option::deserialize(deserializer).map(|text| Some(text.unwrap_or_default()))
}

impl TryFrom<LongSyntax> for PortMapping {
    type Error = Invalid;

    fn try_from(long: LongSyntax) -> Result<Self, Invalid> {
        if long.host_ip.is_some() && long.published.is_none() {
            return Err(Invalid("host_ip needs a published port".into()));
        }
        let address = long.host_ip.as_deref().map(parse_address).transpose()?;
        let published = long.published.map(|ports| Published { address, ports });
        Self::new(published, long.target, long.protocol.unwrap_or(Protocol::Tcp))
    }
}

impl<'de> Deserialize<'de> for PortMapping {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::user_input::short_or_long::<_, Self, LongSyntax>(deserializer, "a port such as \"8000:80\"")
    }
}

impl<'de> Deserialize<'de> for PortRange {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::user_input::parsed(deserializer, "a port or a range of ports")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compose_syntax_is_read_and_printed_back() {
        for (written, canonical) in [
            ("80", "80/tcp"),
            ("8000:80", "8000:80/tcp"),
            ("53:53/UDP", "53:53/udp"),
            (" 8000 : 80 / sctp", "8000:80/sctp"),
            ("127.0.0.1:8000:80", "127.0.0.1:8000:80/tcp"),
            ("[2001:db8::1]:8000:80", "[2001:db8::1]:8000:80/tcp"),
            ("2001:db8::1:8000:80", "[2001:db8::1]:8000:80/tcp"),
            ("9000-9002:80-82", "9000-9002:80-82/tcp"),
        ] {
            let mapping: PortMapping = written.parse().unwrap();
            assert_eq!(mapping.to_string(), canonical);
            assert_eq!(canonical.parse(), Ok(mapping));
        }
    }

    #[test]
    fn ranges_pair_up_or_share_one_target() {
        let pairs = |text: &str| text.parse::<PortMapping>().unwrap().pairs().collect::<Vec<_>>();
        assert_eq!(pairs("65534-65535:80-81"), [(65534, 80), (65535, 81)]);
        assert_eq!(pairs("9000-9001:80"), [(9000, 80), (9001, 80)]);
        assert_eq!(pairs("80"), []);
    }

    #[test]
    fn a_bad_port_says_why() {
        for (written, cause) in [
            ("", "\"\" is not a port"),
            ("0:80", "\"0\" is not a port from 1 to 65535"),
            ("70000:80", "\"70000\" is not a port"),
            ("9002-9000:80", "runs backwards"),
            ("9000-9002:80-81", "3 published ports cannot map to 2"),
            ("80/icmp", "\"icmp\" is not a protocol"),
            ("localhost:80:80", "\"localhost\" is not an IP address"),
            (":5432:80", "host_ip is empty"),
            ("127.0.0.1::80", "name the published port"),
        ] {
            let error = written.parse::<PortMapping>().unwrap_err();
            assert!(error.0.contains(cause), "{written:?}: {error}");
        }
    }
}
