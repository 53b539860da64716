//! A backend that a services file lists by address: `ADDRESS[:PORT]`, or a mapping with further settings.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{BackendState, Invalid, NodeName, Weight, user_input, words::quoted};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FixedBackend {
    pub address: IpAddr,
    /// Overrides the target port of every port mapping.
    pub port: Option<u16>,
    /// The node on which the backend counts as local.
    pub node: Option<NodeName>,
    pub weight: Weight,
    pub state: BackendState,
}

impl FromStr for FixedBackend {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (address, port) = match (text.trim().parse::<IpAddr>(), text.trim().parse::<SocketAddr>()) {
            (Ok(address), _) => (address, None),
            (_, Ok(socket)) if socket.port() != 0 => (socket.ip(), Some(socket.port())),
            _ => {
                return Err(Invalid(format!(
                    "backend {} is not an IP address, or one with a port",
                    quoted(text)
                )));
            }
        };

        Ok(Self {
            address: address.to_canonical(),
            port,
            node: None,
            weight: Weight::default(),
            state: BackendState::default(),
        })
    }
}

/// The short form, which leaves out node, weight and state.
impl fmt::Display for FixedBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.address, port).fmt(f),
            None => self.address.fmt(f),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LongForm {
    address: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    node: Option<NodeName>,
    #[serde(default)]
    weight: Weight,
    #[serde(default)]
    state: BackendState,
}

impl TryFrom<LongForm> for FixedBackend {
    type Error = Invalid;

    fn try_from(LongForm { address, node, weight, state }: LongForm) -> Result<Self, Invalid> {
        Ok(Self { node, weight, state, ..address.parse()? })
    }
}

impl Serialize for FixedBackend {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { node, weight, state, .. } = self.clone();
        if node.is_none() && (weight, state) == Default::default() {
            serializer.collect_str(self)
        } else {
            LongForm { address: self.to_string(), node, weight, state }.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for FixedBackend {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        user_input::short_or_long::<_, Self, LongForm>(deserializer, "a backend such as \"192.0.2.7:8080\"")
    }
}
