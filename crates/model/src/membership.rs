//! The isolated networks that a workload is on. They share the cluster's addresses, and are told apart only by name.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Invalid, spec::is_default, words::quoted};

const DEFAULT: &str = "selvedge";

/// The same name is one network on all nodes. The default is the network of every workload that names none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NetworkName(Arc<str>);

impl NetworkName {
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }

    /// For a name that a user has written. Docker accepts more characters than Podman does.
    pub fn parse(name: &str) -> Result<Self, Invalid> {
        if name.is_empty() || name.len() > 253 || name.contains(char::is_control) {
            return Err(Invalid(format!(
                "network name {} must have 1 to 253 printable characters",
                quoted(name)
            )));
        }
        Ok(Self::new(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_default(&self) -> bool {
        self.as_str() == DEFAULT
    }
}

impl Default for NetworkName {
    fn default() -> Self {
        Self::new(DEFAULT)
    }
}

impl fmt::Display for NetworkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A container's place on one network.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Membership {
    pub name: NetworkName,
    /// Whether the network gives no way out of itself.
    #[serde(rename = "internal", default, skip_serializing_if = "is_default")]
    pub is_internal: bool,
}

impl Membership {
    pub fn new(name: NetworkName, is_internal: bool) -> Result<Self, Invalid> {
        if is_internal && name.is_default() {
            return Err(Invalid(format!(
                "{DEFAULT:?} is the default network, and cannot be internal; choose another name"
            )));
        }
        Ok(Self { name, is_internal })
    }
}

/// All the networks of one container. The default is the default network alone, and takes no memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Networks(Option<Arc<Named>>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Named {
    /// Sorted, and not empty.
    names: Vec<NetworkName>,
    is_internal: bool,
}

impl Networks {
    pub fn is_default(&self) -> bool {
        self.0.is_none()
    }

    /// Empty for the default network alone.
    pub fn names(&self) -> &[NetworkName] {
        self.0.as_ref().map_or(&[], |named| &named.names)
    }

    /// Whether all of them are internal.
    pub fn is_internal(&self) -> bool {
        self.0.as_ref().is_some_and(|named| named.is_internal)
    }

    pub fn contains(&self, name: &NetworkName) -> bool {
        if self.is_default() { name.is_default() } else { self.names().binary_search(name).is_ok() }
    }

    /// The first network that both are on.
    pub fn shared_with(&self, other: &Self) -> Option<NetworkName> {
        if self.is_default() {
            return Some(NetworkName::default()).filter(|name| other.contains(name));
        }
        self.names().iter().find(|name| other.contains(name)).cloned()
    }
}

impl<'a> FromIterator<&'a Membership> for Networks {
    fn from_iter<I: IntoIterator<Item = &'a Membership>>(memberships: I) -> Self {
        let memberships = Vec::from_iter(memberships);
        if memberships.iter().all(|membership| membership.name.is_default() && !membership.is_internal) {
            return Self::default();
        }
        let mut names = Vec::from_iter(memberships.iter().map(|membership| membership.name.clone()));
        names.sort();
        names.dedup();
        let is_internal = memberships.iter().all(|membership| membership.is_internal);
        Self(Some(Arc::new(Named { names, is_internal })))
    }
}

impl fmt::Display for Networks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_default() { f.pad(DEFAULT) } else { f.pad(&crate::words::some(self.names())) }
    }
}
