//! Names of objects. Each kind has its own type, and all are cheap to clone.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Invalid, words::quoted};

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn new(name: impl Into<Arc<str>>) -> Self {
                Self(name.into())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(NodeName);
name!(
    /// The key or path of a record in a store or an API server.
    RecordKey
);
name!(
    /// Names a [`BackendGroup`](crate::BackendGroup).
    GroupId
);
name!(
    /// Names a policy [`Endpoint`](crate::policy::Endpoint) in messages, such as `pod shop/web-0`.
    EndpointId
);
name!(
    /// A group of workloads that policies select as a whole, as in Kubernetes.
    NamespaceName
);
name!(
    /// Names a policy in messages, with its kind: `NetworkPolicy shop/db`.
    PolicyName
);
name!(
    /// One attachment of one container, unique on its node.
    WorkloadId
);

impl WorkloadId {
    /// The container's id in its runtime. For Docker this is the endpoint's id.
    pub fn container_id(&self) -> &str {
        self.0.split(':').next().unwrap_or_default()
    }
}

/// The name of a service, with what the service stands for. It is stored and sent as its text alone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceName {
    text: Arc<str>,
    kind: ServiceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ServiceKind {
    /// A service of the cluster's source.
    Declared,
    /// The host ports of one workload, which only the workload's own node knows of.
    HostPorts,
    /// The cluster's name servers.
    NameServers,
}

// Users cannot give a service either of these names, because `check_name` refuses a slash.
const HOST_PORTS_PREFIX: &str = "host-ports/";
const NAME_SERVERS: &str = "selvedge/dns";

impl ServiceName {
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self { text: name.into(), kind: ServiceKind::Declared }
    }

    pub fn of_name_servers() -> Self {
        Self { text: NAME_SERVERS.into(), kind: ServiceKind::NameServers }
    }

    pub fn of_host_ports(workload: &WorkloadId) -> Self {
        Self { text: format!("{HOST_PORTS_PREFIX}{workload}").into(), kind: ServiceKind::HostPorts }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn kind(&self) -> ServiceKind {
        self.kind
    }

    pub fn is_of_host_ports(&self) -> bool {
        self.kind == ServiceKind::HostPorts
    }

    /// For messages: `service "web"`, or `workload "ID"` for a workload's host ports.
    pub fn described(&self) -> String {
        match self.kind {
            ServiceKind::HostPorts => format!("workload {:?}", &self.text[HOST_PORTS_PREFIX.len()..]),
            ServiceKind::Declared | ServiceKind::NameServers => format!("service {:?}", self.as_str()),
        }
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl Serialize for ServiceName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

/// The only place that recovers the kind from the text.
impl<'de> Deserialize<'de> for ServiceName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Arc::<str>::deserialize(deserializer)?;
        let kind = match text.strip_prefix(HOST_PORTS_PREFIX) {
            // A workload's id has a colon, and a Kubernetes Service in the namespace `host-ports` has none.
            Some(id) if id.contains(':') => ServiceKind::HostPorts,
            _ if &*text == NAME_SERVERS => ServiceKind::NameServers,
            _ => ServiceKind::Declared,
        };
        Ok(Self { text, kind })
    }
}

/// Shortens a container's or an endpoint's id to the 12 characters that runtimes show.
pub fn short_id(id: &str) -> &str {
    if id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) { &id[..12] } else { id }
}

/// Checks a name that a user gave to a `kind` of object. Names become store keys and DNS names, so they must be lower
/// case and contain no slash.
pub fn check_name(kind: &str, name: &str) -> Result<(), Invalid> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c);
    let reason = if let Some(c) = name.chars().find(|&c| !allowed(c)) {
        format!("contains {c:?}; use lower-case letters, digits, '-', '_' and '.'")
    } else if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        "must start with a letter or a digit".into()
    } else if name.len() > 253 {
        "is longer than 253 characters".into()
    } else {
        return Ok(());
    };
    Err(Invalid(format!("{kind} name {} {reason}", quoted(name))))
}

#[cfg(test)]
mod tests {
    use serde::de::value::{Error, StrDeserializer};

    use super::*;

    #[test]
    fn a_service_name_keeps_its_kind_when_read_back() {
        for name in [
            ServiceName::new("web"),
            ServiceName::new("host-ports/web"),
            ServiceName::of_host_ports(&WorkloadId::new("c0ffee:eth0")),
            ServiceName::of_name_servers(),
        ] {
            assert_eq!(
                ServiceName::deserialize(StrDeserializer::<Error>::new(name.as_str())),
                Ok(name.clone())
            );
        }
    }
}
