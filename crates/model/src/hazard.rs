//! A reason to leave ports alone.

use serde::{Deserialize, Serialize};

use crate::Protocol;

/// A rule of the operator's that would treat packets otherwise if Selvedge translated them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hazard {
    /// None for all.
    pub protocol: Option<Protocol>,
    /// The first and last of each range. None for all.
    pub ports: Option<Vec<(u16, u16)>>,
    pub rule: String,
}

impl Hazard {
    pub fn covers(&self, protocol: Protocol, port: u16) -> bool {
        self.protocol.is_none_or(|its| its == protocol)
            && self
                .ports
                .as_ref()
                .is_none_or(|ranges| ranges.iter().any(|&(first, last)| (first..=last).contains(&port)))
    }
}
