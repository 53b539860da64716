//! Who is calling, and how much of the server each caller may use at once.

use std::time::Duration;

use selvedge_model::limits;
use selvedge_protocol::{Fingerprint, Quota, Role, listener::ANONYMOUS_REQUEST_BYTES};

use crate::revocations::Revocations;

/// The identity in a client's certificate, which may have been revoked.
#[derive(Default)]
pub struct Peer {
    pub role: Option<Role>,
    /// Set for every administrator that calls over the network.
    pub admin_id: Option<String>,
}

impl Peer {
    pub fn of(certificate: &[u8]) -> Self {
        let role = Role::of(certificate);
        let admin_id = (role == Some(Role::Admin)).then(|| Role::admin_id(certificate).unwrap_or_default());
        Self { role, admin_id }
    }

    /// The client's role, unless its certificate is known to be revoked.
    pub fn valid_role(&self, revocations: &Revocations) -> Option<&Role> {
        self.role.as_ref().filter(|role| !revocations.has_role(role, self.admin_id.as_deref()))
    }
}

/// How big a request may be, and how long it may take to arrive.
pub fn request_limits(role: Option<&Role>) -> (usize, Duration) {
    match role {
        None => (ANONYMOUS_REQUEST_BYTES, Duration::from_secs(10)),
        Some(Role::Node(..)) => (16 << 20, Duration::from_secs(60)),
        // A request's JSON can be larger than the services file that it came from.
        Some(Role::Admin) => (4 * limits::INPUT_BYTES, Duration::from_secs(600)),
    }
}

pub struct Quotas {
    /// Limited by the node's key. A call counts from the request's first byte to the reply's last.
    pub node_calls: Quota<Fingerprint>,
    /// An agent needs one watch, but may reconnect before its old connections time out.
    pub node_watches: Quota<Fingerprint>,
    /// One quota for all clients without valid credentials, which the listener has already limited by address. Only
    /// processing time counts, so a client that sends slowly holds no permit.
    pub anonymous_calls: Quota<()>,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            node_calls: Quota::new("calls of this node", 16),
            node_watches: Quota::new("watches of this node", 8),
            anonymous_calls: Quota::new("calls without credentials", 4),
        }
    }
}
