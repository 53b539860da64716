//! The host's listening sockets that keep their ports. A service does not take these ports unless it sets `take_over`.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use selvedge_model::Frontend;

/// A socket bound to a wildcard address is listed as a frontend at any address, and also as one at each of the node's
/// addresses. It therefore does not conflict with a port that is published at another node's address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listeners {
    /// The bound addresses of each port, keyed by the port's frontend at any address.
    by_port: HashMap<Frontend, BTreeSet<IpAddr>>,
}

impl Listeners {
    /// Whether a host process receives everything that is sent to `frontend`.
    pub(crate) fn cover(&self, frontend: Frontend) -> bool {
        self.at_port(frontend).any(|address| {
            address == frontend.address || (address.is_unspecified() && frontend.address.is_loopback())
        })
    }

    pub(crate) fn at_port(&self, frontend: Frontend) -> impl Iterator<Item = IpAddr> {
        self.by_port.get(&frontend.at_any_address()).into_iter().flatten().copied()
    }

    /// The ports whose listeners differ in `other`, as frontends at any address.
    pub(crate) fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Frontend> + 'a {
        let ports = self.by_port.keys().chain(other.by_port.keys());
        ports.filter(|port| self.by_port.get(port) != other.by_port.get(port)).copied()
    }
}

impl FromIterator<Frontend> for Listeners {
    fn from_iter<I: IntoIterator<Item = Frontend>>(sockets: I) -> Self {
        let mut listeners = Self::default();
        for socket in sockets {
            listeners.by_port.entry(socket.at_any_address()).or_default().insert(socket.address);
        }
        listeners
    }
}
