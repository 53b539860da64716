//! Chooses the backends that one view of a frontend uses, and their shares.

use std::{cmp::Reverse, collections::BTreeSet, net::SocketAddr, sync::Arc};

use selvedge_model::{Backend, BackendGroup, BackendState, Family, Hints, Locality, NodeName, Target};

/// The maximum sum of the shares in a pool.
pub const MAX_SHARES: usize = 65_535;

/// A pool examines this many backends for each share of its budget. A service has a pool for each target port, so
/// without this limit its ports times its backends would cost unbounded time on every node.
const EXAMINED_PER_SHARE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub address: SocketAddr,
    /// At least 1.
    pub shares: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendPool {
    /// The backends that get new connections, sorted by address. If there are none, clients are refused at once.
    pub members: Vec<Member>,
    /// The backends that only keep their existing connections. Sorted.
    pub draining: Vec<SocketAddr>,
}

impl BackendPool {
    /// Whether `backend` may be given a new connection.
    pub fn accepts_new_flows(&self, backend: SocketAddr) -> bool {
        self.members.binary_search_by_key(&backend, |member| member.address).is_ok()
    }

    /// Whether an existing flow to `backend` may continue.
    pub fn keeps_existing_flows(&self, backend: SocketAddr) -> bool {
        self.accepts_new_flows(backend) || self.draining.binary_search(&backend).is_ok()
    }

    pub fn total_shares(&self) -> usize {
        self.members.iter().map(|member| usize::from(member.shares)).sum()
    }

    /// Chooses among the backends of `groups`, with shares that add up to at most `budget`. Also returns the number of
    /// backends that did not fit. Up to `budget` backends outside the pool keep their existing connections.
    pub(crate) fn choose<'a>(
        groups: impl Iterator<Item = &'a BackendGroup>,
        family: Family,
        target: &Target,
        selector: Selector<'_>,
        budget: usize,
    ) -> (Self, usize) {
        let mut usable = Vec::new();
        let mut examined = 0;
        let mut surplus = 0;
        for group in groups {
            let backends =
                &group.backends[..group.backends.len().min(EXAMINED_PER_SHARE * budget - examined)];
            surplus += group.backends.len() - backends.len();
            if backends.is_empty() && surplus > 0 {
                break;
            }
            examined += backends.len();
            let target = match target {
                Target::Number(port) => Some(*port),
                Target::Named(name) => group.named_ports.get(name).copied(),
            };
            usable.extend(backends.iter().filter_map(|backend| {
                let address = SocketAddr::new(backend.address, backend.port.or(target)?);
                let fits = Family::of(backend.address) == family
                    && backend.state != BackendState::Down
                    && (selector.locality == Locality::Cluster
                        || backend.node.as_ref() == Some(selector.node));
                fits.then_some((address, backend))
            }));
        }
        // Unreachable backends are used if there are no others: refusing would be no better, and the probes may be
        // wrong.
        let is_reachable =
            |backend: &Backend| backend.node.as_ref().is_none_or(|node| !selector.unreachable.contains(node));
        if usable.iter().any(|(_, backend)| is_reachable(backend)) {
            usable.retain(|(_, backend)| is_reachable(backend));
        }
        // The sort is stable, so the same one of two entries for a backend is kept every time.
        usable.sort_by_key(|&(address, backend)| (address, backend.state, Reverse(backend.weight)));
        usable.dedup_by_key(|(address, _)| *address);

        let best = usable.iter().map(|(_, backend)| backend.state).min();
        let ready =
            usable.iter().map(|&(_, backend)| backend).filter(|backend| backend.state == BackendState::Ready);
        let followed_hint = selector.followed_hint(ready);
        let mut pool = Self { members: Vec::with_capacity(usable.len().min(budget)), draining: Vec::new() };
        for (address, backend) in usable {
            let is_wanted = Some(backend.state) == best
                && followed_hint.is_none_or(|kind| selector.matches_hint(backend, kind) == Some(true));
            if is_wanted && pool.members.len() < budget {
                pool.members.push(Member { address, shares: backend.weight.get() });
            } else {
                surplus += usize::from(is_wanted);
                if pool.draining.len() < budget {
                    pool.draining.push(address);
                }
            }
        }
        pool.reduce(budget);
        (pool, surplus)
    }

    /// Divides the shares by their greatest common divisor, and scales them down further only if they exceed `budget`.
    fn reduce(&mut self, budget: usize) {
        let divisor = self.members.iter().fold(0, |divisor, member| gcd(divisor, member.shares));
        for member in &mut self.members {
            member.shares /= divisor;
        }

        let count = self.members.len();
        let total = self.total_shares();
        if total > budget {
            // Every member keeps its first share, so none drops out. The rest shrink in proportion.
            for member in &mut self.members {
                let rest = u64::from(member.shares - 1) * (budget - count) as u64 / (total - count) as u64;
                member.shares = 1 + rest as u16;
            }
        }
    }
}

/// The node for which backends are chosen, and the settings that limit its choice.
#[derive(Clone, Copy)]
pub(crate) struct Selector<'a> {
    pub node: &'a NodeName,
    pub zone: Option<&'a Arc<str>>,
    pub locality: Locality,
    pub unreachable: &'a BTreeSet<NodeName>,
}

#[derive(Clone, Copy)]
enum HintKind {
    Node,
    Zone,
}

impl Selector<'_> {
    /// The kind of hint that this node follows, if any. See [`Hints`].
    fn followed_hint<'a>(self, ready: impl Iterator<Item = &'a Backend> + Clone) -> Option<HintKind> {
        let any_match = |kind| {
            ready.clone().try_fold(false, |any, backend| Some(self.matches_hint(backend, kind)? || any))
        };
        let is_followed =
            |kind: &HintKind| self.locality == Locality::Cluster && any_match(*kind) == Some(true);
        [HintKind::Node, HintKind::Zone].into_iter().find(is_followed)
    }

    /// Whether the backend's hints of this kind match this node. None if it has no such hints.
    fn matches_hint(self, backend: &Backend, kind: HintKind) -> Option<bool> {
        let Hints { nodes, zones } = backend.hints.as_deref()?;
        match kind {
            HintKind::Node => (!nodes.is_empty()).then(|| nodes.contains(self.node)),
            HintKind::Zone => (!zones.is_empty()).then(|| self.zone.is_some_and(|zone| zones.contains(zone))),
        }
    }
}

fn gcd(a: u16, b: u16) -> u16 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the shares, the number of draining backends, and the number that did not fit.
    fn choose(backends: &[(i64, BackendState)], budget: usize) -> (Vec<u16>, usize, usize) {
        let backend = |(number, &(weight, state)): (u8, &(i64, BackendState))| Backend {
            name: None,
            address: [10, 0, 0, number].into(),
            port: None,
            node: None,
            weight: weight.try_into().unwrap(),
            state,
            hints: None,
        };
        let group =
            BackendGroup { backends: (1..).zip(backends).map(backend).collect(), ..Default::default() };
        let selector = Selector {
            node: &NodeName::new("me"),
            zone: None,
            locality: Locality::Cluster,
            unreachable: &BTreeSet::new(),
        };
        let (pool, surplus) =
            BackendPool::choose([&group].into_iter(), Family::V4, &Target::Number(80), selector, budget);
        (pool.members.iter().map(|member| member.shares).collect(), pool.draining.len(), surplus)
    }

    #[test]
    fn a_service_at_its_limit_goes_on_serving() {
        let ready = (1, BackendState::Ready);
        let draining = (1, BackendState::Draining);
        assert_eq!(choose(&[draining, draining, ready, ready], 2), (vec![1, 1], 2, 0));
        assert_eq!(choose(&[ready, ready, ready], 2), (vec![1, 1], 1, 1));
        assert_eq!(choose(&[ready; 200], 2), (vec![1, 1], 2, 198));
    }

    #[test]
    fn weights_keep_their_ratio_and_no_backend_drops_out() {
        let weighted = |weights: [i64; 2], budget| {
            choose(&weights.map(|weight| (weight, BackendState::Ready)), budget).0
        };
        assert_eq!(weighted([200, 600], 100), [1, 3]);
        assert_eq!(weighted([1, 1000], 10), [1, 9]);
    }
}
