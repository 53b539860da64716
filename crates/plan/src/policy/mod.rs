//! Compiles the policies that select this node's workloads.
//!
//! Workloads to which the same rules apply share a [`Class`], and rules that name the same peers share an
//! [`AddressSet`]. A workload that comes, goes or is relabelled elsewhere therefore changes only members of sets.

mod budget;
mod class;
mod compile;
mod decision;
mod planner;
mod sets;

use std::{
    collections::HashMap,
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use selvedge_model::{Protocol, policy::Direction};
use serde::{Deserialize, Serialize};

pub(crate) use self::planner::PolicyPlanner;
pub use self::{
    class::{Class, PortBlock, Stage, Who},
    decision::Decision,
    sets::{AddressSet, Member, SetId, SetKind},
};

/// A connection as policy sees it: after destination NAT, and before source NAT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Connection {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// None for a protocol that has no ports, such as ICMP.
    pub port: Option<(Protocol, u16)>,
    /// Whether the client asked for a published port, and this node chose the destination.
    pub is_published: bool,
}

/// `10.32.0.2 to 10.32.1.2:80/tcp`
impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, destination, port, .. } = *self;
        match port {
            Some((protocol, port)) => {
                write!(f, "{source} to {}/{protocol}", SocketAddr::new(destination, port))
            }
            None => write!(f, "{source} to {destination}"),
        }
    }
}

impl Connection {
    /// The end whose policies apply in this direction, and the other end.
    pub fn subject_and_peer(&self, direction: Direction) -> (IpAddr, IpAddr) {
        match direction {
            Direction::Ingress => (self.destination, self.source),
            Direction::Egress => (self.source, self.destination),
        }
    }
}

/// Empty while the cluster has no policy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicyPlan {
    /// Any other address of the node's own subnets is closed.
    pub subjects: HashMap<IpAddr, Subject>,
    /// The classes of the subjects, by id.
    pub classes: HashMap<u64, Arc<Class>>,
    /// The sets that those classes use.
    pub sets: HashMap<SetId, AddressSet>,
}

/// An address whose policies this node applies. That is every workload of its own, and each restricted backend on another
/// node to which it sends outside clients. That node may see only this one's address in place of the client's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub is_local: bool,
    /// See [`Endpoint::is_attached`](selvedge_model::policy::Endpoint::is_attached).
    pub is_attached: bool,
    /// None allows everything.
    pub ingress: Option<Arc<Class>>,
    pub egress: Option<Arc<Class>>,
    /// The other addresses of a local workload's container. A connection from those is a hairpin too.
    pub siblings: Vec<IpAddr>,
}

impl Subject {
    pub fn class(&self, direction: Direction) -> Option<&Arc<Class>> {
        if direction == Direction::Ingress { self.ingress.as_ref() } else { self.egress.as_ref() }
    }

    /// Whether this is a backend on another node that accepts only the workloads of its networks. That node cannot tell
    /// that a workload asked for a published port, so a client on another network must be masqueraded.
    pub fn is_behind_networks(&self) -> bool {
        !self.is_local && self.ingress.as_ref().is_some_and(|class| !class.networks.is_empty())
    }

    /// Whether the subject's node must see the real addresses of outside clients.
    pub fn judges_clients(&self) -> bool {
        self.ingress.as_ref().is_some_and(|class| class.judges_clients)
    }

    /// Whether this is a workload of the node that is restricted in either direction.
    pub fn is_isolated(&self) -> bool {
        self.is_local && (self.ingress.is_some() || self.egress.is_some())
    }
}

/// The exact difference between two versions of a [`PolicyPlan`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct PolicyDelta {
    /// Each subject that has changed, with its previous value.
    pub subjects: Vec<(IpAddr, Option<Subject>)>,
    pub added_classes: Vec<Arc<Class>>,
    pub removed_classes: Vec<Arc<Class>>,
    pub added_sets: Vec<SetId>,
    pub removed_sets: Vec<SetId>,
    /// For the sets that are in both versions.
    pub added_members: Vec<(SetId, Member)>,
    pub removed_members: Vec<(SetId, Member)>,
}

impl PolicyPlan {
    /// Whether any workload of this node [judges its clients](Subject::judges_clients).
    pub fn judges_clients(&self) -> bool {
        self.subjects.values().any(|subject| subject.is_local && subject.judges_clients())
    }

    /// Whether a workload is on one of the networks to which the subject is kept.
    pub fn shares_network(&self, subject: &Subject, workload: IpAddr) -> bool {
        let mut peers = subject.ingress.iter().flat_map(|class| class.network_peers());
        peers.any(|id| self.sets[&id].contains(workload, None))
    }

    /// Whether the subject's class allows a connection. None if the address is no subject.
    ///
    /// [`Class::identified`] is ignored. It only delays new connections until their peer is known.
    pub fn allows(&self, direction: Direction, connection: &Connection) -> Option<bool> {
        let (subject, peer) = connection.subject_and_peer(direction);
        let matches = |who: &Who| match who {
            Who::Everyone => true,
            Who::Published => connection.is_published,
            Who::Set(id) => {
                self.sets[id].contains(peer, connection.port.filter(|_| id.kind == SetKind::NamedPorts))
            }
        };
        Some(
            self.subjects
                .get(&subject)?
                .class(direction)
                .is_none_or(|class| class.allows(connection.port, matches)),
        )
    }

    /// Brings a copy of the previous version up to `new`.
    pub fn follow(&mut self, new: &Self, delta: &PolicyDelta) {
        for (address, _) in &delta.subjects {
            self.subjects.remove(address);
            self.subjects.extend(new.subjects.get(address).map(|subject| (*address, subject.clone())));
        }
        for class in &delta.removed_classes {
            self.classes.remove(&class.id());
        }
        self.classes.extend(delta.added_classes.iter().map(|class| (class.id(), class.clone())));
        for id in &delta.removed_sets {
            self.sets.remove(id);
        }
        self.sets.extend(delta.added_sets.iter().map(|id| (*id, new.sets[id].clone())));
        for (id, Member { address, .. }) in delta.added_members.iter().chain(&delta.removed_members) {
            if let Some(set) = self.sets.get_mut(id) {
                set.replace(*address, new.sets[id].members_at(*address));
            }
        }
    }
}
