//! Backends: the addresses that a service's connections are sent to.

use std::{collections::BTreeMap, fmt, net::IpAddr, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{Invalid, NodeName, ServiceName, user_input, words::quoted};

/// Ordered from most to least usable.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr,
)]
pub enum BackendState {
    #[default]
    Ready,
    /// Keeps its existing connections, and gets new ones only while no backend is ready.
    Draining,
    Down,
}

impl BackendState {
    /// The state of a workload that is known to be up.
    pub fn of_workload(is_drained: bool) -> Self {
        if is_drained { Self::Draining } else { Self::Ready }
    }
}

impl fmt::Display for BackendState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ready => "ready",
            Self::Draining => "draining",
            Self::Down => "down",
        })
    }
}

impl FromStr for BackendState {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        [Self::Ready, Self::Draining, Self::Down]
            .into_iter()
            .find(|state| text.eq_ignore_ascii_case(&state.to_string()))
            .ok_or_else(|| Invalid(format!("{} is not a state; use ready, draining or down", quoted(text))))
    }
}

/// A backend's share of new connections, relative to the others of its service. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Weight(u16);

impl Weight {
    pub const MAX: u16 = 1000;

    pub fn get(self) -> u16 {
        self.0
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self(1)
    }
}

impl TryFrom<i64> for Weight {
    type Error = Invalid;

    fn try_from(weight: i64) -> Result<Self, Invalid> {
        match u16::try_from(weight) {
            Ok(weight @ 1..=Self::MAX) => Ok(Self(weight)),
            Ok(0) => Err(Invalid("a weight cannot be 0; to stop new connections, drain the backend".into())),
            _ => Err(Invalid(format!("weight {weight} is not between 1 and {}", Self::MAX))),
        }
    }
}

impl FromStr for Weight {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = text.trim().parse::<i64>();
        number.map_err(|_| Invalid(format!("weight {} is not a whole number", quoted(text))))?.try_into()
    }
}

impl<'de> Deserialize<'de> for Weight {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        user_input::parsed(deserializer, "a weight from 1 to 1000")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// The name shown to operators, if the backend has one besides its address.
    pub name: Option<Arc<str>>,
    pub address: IpAddr,
    /// Overrides the target port of every frontend.
    pub port: Option<u16>,
    /// None for a backend outside the cluster.
    pub node: Option<NodeName>,
    pub weight: Weight,
    pub state: BackendState,
    pub hints: Option<Arc<Hints>>,
}

impl Backend {
    pub fn new(address: IpAddr, node: Option<NodeName>, state: BackendState) -> Self {
        Self { name: None, address, port: None, node, weight: Weight::default(), state, hints: None }
    }
}

/// Topology hints: the nodes and zones whose connections a backend should get. A node follows one kind of hint, node
/// hints first, if every ready backend has hints of that kind and at least one of them matches the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    pub nodes: Vec<NodeName>,
    pub zones: Vec<Arc<str>>,
}

/// Backends that arrive, change and leave together: a workload, or the fixed addresses of a service.
///
/// A group and its services may become known in either order. An address that appears in several groups is one backend,
/// in the most usable of its states.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendGroup {
    pub services: Vec<ServiceName>,
    /// The port numbers that a [`Target::Named`](crate::Target::Named) resolves to for these backends.
    pub named_ports: BTreeMap<Arc<str>, u16>,
    pub backends: Vec<Backend>,
}
