//! The names of things. Each kind has its own type, and all are cheap to clone.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Invalid, words::quoted};

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
name!(ServiceName);
name!(
    /// Names a [`BackendGroup`](crate::BackendGroup).
    GroupId
);
name!(
    /// One attachment of one container, unique on its node.
    WorkloadId
);

impl WorkloadId {
    /// What its runtime calls the container, or Docker the endpoint.
    pub fn holder(&self) -> &str {
        self.0.split(':').next().unwrap_or_default()
    }
}

impl ServiceName {
    const OF_HOST_PORTS: &str = "host-ports/";

    /// Of the service that leads to the cluster's name servers. No user can choose such a name.
    pub fn of_name_servers() -> Self {
        Self::new("selvedge/dns")
    }

    /// Of the service that stands for a workload's host ports. No user can choose such a name.
    pub fn of_host_ports(workload: &WorkloadId) -> Self {
        Self::new(format!("{}{workload}", Self::OF_HOST_PORTS))
    }

    /// `service "web"`, or the workload whose host ports it stands for.
    pub fn described(&self) -> String {
        self.workload()
            .map_or_else(|| format!("service {:?}", self.as_str()), |id| format!("workload {id:?}"))
    }

    pub fn is_of_host_ports(&self) -> bool {
        self.workload().is_some()
    }

    /// Only a workload's id has a colon.
    fn workload(&self) -> Option<&str> {
        self.0.strip_prefix(Self::OF_HOST_PORTS).filter(|id| id.contains(':'))
    }
}

/// A container's or an endpoint's id, as runtimes show it.
pub fn short_id(id: &str) -> &str {
    if id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) { &id[..12] } else { id }
}

/// Checks a name that a user gave to a `kind` of object. Names become store keys and DNS names, so they
/// have no slash and only one case.
pub fn check_name(kind: &str, name: &str) -> Result<(), Invalid> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c);
    let fault = if let Some(c) = name.chars().find(|&c| !allowed(c)) {
        format!("contains {c:?}; use lower-case letters, digits, '-', '_' and '.'")
    } else if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        "must start with a letter or a digit".into()
    } else if name.len() > 253 {
        "is longer than 253 characters".into()
    } else {
        return Ok(());
    };
    Err(Invalid(format!("{kind} name {} {fault}", quoted(name))))
}
