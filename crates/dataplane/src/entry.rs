//! Represents one frontend as elements of the table's sets, and computes the fewest edits between two of its states.

use std::{collections::HashSet, net::SocketAddr, sync::Arc};

use selvedge_model::{Frontend, Masquerade};
use selvedge_netlink::nftables::{Data, Element, Value, Verdict};
use selvedge_plan::{BackendPool, FrontendPlan};

use crate::{
    ladder::{Tier, tier_of},
    ruleset::source_ranges,
    schema::{At, Set, View, frontend_key, timeout_chain},
    transaction::Edit,
};

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub frontend_plan: Arc<FrontendPlan>,
    /// For the inside and the outside view, the index of the pool member in each slot. A member has as many slots as it
    /// has shares. The order of the slots is the only thing in the kernel that depends on history.
    slots: [Vec<u16>; 2],
}

impl Entry {
    /// Every backend keeps the slots that it had in `before`, as far as those slots still exist.
    pub fn new(frontend_plan: Arc<FrontendPlan>, before: Option<&Self>) -> Self {
        let mut slots = [Vec::new(), Vec::new()];
        for (view, pool) in View::BOTH.into_iter().zip(frontend_plan.pools()) {
            slots[view as usize] = arrange(pool, before.into_iter().flat_map(|before| before.backends(view)));
        }
        Self { frontend_plan, slots }
    }

    fn backends(&self, view: View) -> impl Iterator<Item = SocketAddr> {
        let members = &self.frontend_plan.pool(view).members;
        self.slots[view as usize].iter().map(|&member| members[usize::from(member)].address)
    }

    /// The frontend's elements other than its slots. An element that enables a lookup comes after the elements that the
    /// lookup needs.
    fn attributes(&self, frontend: Frontend) -> Vec<(Set, Element)> {
        let frontend_plan = &self.frontend_plan;
        let key = frontend_key(frontend);
        if frontend_plan.foreign && !frontend_plan.published {
            return vec![(Set::Left, Element::new(key, Value::None))];
        }
        let mut elements = Vec::new();
        let mut add = |set, key, value| elements.push((set, Element::new(key, value)));

        if let Some(sources) = &frontend_plan.sources {
            add(Set::SourceChains, key, Value::Verdict(Verdict::Goto(source_ranges::chain_name(sources))));
        }
        for &address in &frontend_plan.except {
            add(Set::Left, frontend_key(Frontend { address, ..frontend }), Value::None);
        }
        if let Some(timeout) = frontend_plan.affinity {
            let members = frontend_plan.pools().flat_map(|pool| &pool.members);
            for backend in members.map(|member| member.address).collect::<HashSet<_>>() {
                add(Set::StickyBackends, key.socket(backend), Value::None);
            }
            add(Set::Timeouts, key, Value::Verdict(Verdict::Goto(timeout_chain(frontend.family(), timeout))));
        }
        let tier = tier_of(frontend_plan);
        let flags = [
            (Set::Tier(Tier::Several), tier >= Tier::Several),
            (Set::Tier(Tier::Many), tier >= Tier::Many),
            (Set::Tier(Tier::Most), tier >= Tier::Most),
            (Set::Sticky, frontend_plan.affinity.is_some()),
            (Set::Restricted, frontend_plan.sources.is_some()),
            (Set::ForPeers, frontend_plan.serves_for_peers),
            (Set::Closed, frontend_plan.closed),
            (Set::Delegated, frontend_plan.foreign),
            (Set::Split, frontend_plan.outside.is_some()),
            (Set::Preserving, frontend_plan.preserves_client_ip),
            (Set::Masquerading(frontend_plan.masquerade), frontend_plan.masquerade != Masquerade::Nobody),
            (Set::Published, frontend_plan.published && !frontend.is_any_address()),
            (Set::Frontends, true),
        ];
        for (set, is_member) in flags {
            if is_member {
                add(set, key, Value::None);
            }
        }
        elements
    }
}

/// The edits from `old` to `new`, in an order that may be cut into transactions anywhere: a frontend is
/// never open without its slots, and its slots never have a gap.
pub fn edits(frontend: Frontend, old: Option<&Entry>, new: Option<&Entry>) -> Vec<Edit> {
    let family = frontend.family();
    let [had, has] =
        [old, new].map(|entry| entry.map(|entry| entry.attributes(frontend)).unwrap_or_default());
    let (gone, mut added): (Vec<_>, Vec<_>) =
        (difference(&had, &has).rev().collect(), difference(&has, &had).collect());
    // A frontend that stays gets its new restriction before it loses the old one. While it has no source chain, it
    // drops every client.
    let stays = old.is_some() && new.is_some();
    let restricts = |(set, _): &mut &(Set, Element)| stays && matches!(set, Set::Restricted | Set::Closed);
    let add = |(set, element): &(Set, Element)| Edit::Add(*set, family, element.clone());
    let mut edits: Vec<_> = added.extract_if(.., restricts).map(add).collect();
    edits.extend(gone.into_iter().map(|(set, element)| Edit::Delete(*set, family, element.clone())));

    for view in View::BOTH {
        let map = Set::Backends(view, At::of(frontend));
        let [old, new] = [old, new]
            .map(|entry| -> Vec<_> { entry.iter().flat_map(|entry| entry.backends(view)).collect() });
        let element = |slot: usize, backend| {
            let key = frontend_key(frontend).number(slot as u32);
            Element::new(key, Value::Data(Data::default().socket(backend)))
        };
        for (slot, &backend) in new.iter().enumerate() {
            match old.get(slot) {
                None => edits.push(Edit::Add(map, family, element(slot, backend))),
                Some(&was) if was != backend => {
                    edits.push(Edit::Replace(map, family, element(slot, backend)))
                }
                Some(_) => {}
            }
        }
        let surplus = (new.len()..old.len()).rev();
        edits.extend(surplus.map(|slot| Edit::Delete(map, family, element(slot, old[slot]))));
    }

    edits.extend(added.into_iter().map(add));
    edits
}

fn difference<'a>(
    of: &'a [(Set, Element)],
    without: &'a [(Set, Element)],
) -> impl DoubleEndedIterator<Item = &'a (Set, Element)> {
    let without: HashSet<_> = without.iter().collect();
    of.iter().filter(move |item| !without.contains(item))
}

fn arrange(pool: &BackendPool, before: impl Iterator<Item = SocketAddr>) -> Vec<u16> {
    let mut unplaced: Vec<_> = pool.members.iter().map(|member| member.shares).collect();
    let mut slots = vec![None; pool.total_shares()];
    for (slot, backend) in slots.iter_mut().zip(before) {
        if let Ok(member) = pool.members.binary_search_by_key(&backend, |member| member.address)
            && unplaced[member] > 0
        {
            unplaced[member] -= 1;
            *slot = Some(member as u16);
        }
    }
    let mut rest =
        (0..=u16::MAX).zip(unplaced).flat_map(|(member, count)| std::iter::repeat_n(member, count.into()));
    slots.into_iter().filter_map(|slot| slot.or_else(|| rest.next())).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashMap};

    use proptest::{collection, prelude::*};
    use selvedge_model::{Protocol, ServiceName};
    use selvedge_plan::Member;

    use super::*;

    const FRONTEND: Frontend = Frontend {
        address: std::net::IpAddr::V4(std::net::Ipv4Addr::new(10, 48, 0, 2)),
        protocol: Protocol::Tcp,
        port: 80,
    };

    const SLOTS: Set = Set::Backends(View::Inside, At::Exact);

    fn backend(port: u16) -> SocketAddr {
        ([10, 32, 0, 2], port).into()
    }

    fn entry(shares: impl IntoIterator<Item = (u16, u16)>, before: Option<&Entry>) -> Entry {
        let members =
            shares.into_iter().map(|(port, shares)| Member { address: backend(port), shares }).collect();
        let frontend_plan = FrontendPlan {
            service: ServiceName::new("web"),
            published: false,
            foreign: false,
            closed: false,
            masquerade: Masquerade::Nobody,
            preserves_client_ip: false,
            serves_for_peers: false,
            except: Vec::new(),
            sources: None,
            affinity: None,
            inside: Arc::new(BackendPool { members, draining: Vec::new() }),
            outside: None,
        };
        Entry::new(Arc::new(frontend_plan), before)
    }

    #[test]
    fn one_backend_of_thousands_costs_one_or_two_edits() {
        let all = entry((1..=5000).map(|port| (port, 1)), None);
        let without = entry((1..=5000).filter(|&port| port != 7).map(|port| (port, 1)), Some(&all));
        assert!(matches!(
            edits(FRONTEND, Some(&all), Some(&without))[..],
            [Edit::Replace(..), Edit::Delete(..)]
        ));
        let again = entry((1..=5000).map(|port| (port, 1)), Some(&without));
        assert!(matches!(edits(FRONTEND, Some(&without), Some(&again))[..], [Edit::Add(..)]));
    }

    proptest! {
        #[test]
        fn every_step_of_a_change_is_safe_and_the_last_is_right(
            states in collection::vec(collection::btree_map(1..30u16, 1..4u16, 1..20), 1..8),
        ) {
            let mut kernel = HashMap::new();
            let mut old = None;
            let slot = |number| (SLOTS, frontend_key(FRONTEND).number(number));
            for state in states.into_iter().map(Some).chain([None]) {
                let new = state.clone().map(|state| entry(state, old.as_ref()));
                for edit in edits(FRONTEND, old.as_ref(), new.as_ref()) {
                    match edit {
                        Edit::Add(set, _, e) => prop_assert!(kernel.insert((set, e.key), e.value).is_none()),
                        Edit::Replace(set, _, e) => prop_assert!(kernel.insert((set, e.key), e.value).is_some()),
                        Edit::Delete(set, _, e) => prop_assert!(kernel.remove(&(set, e.key)).is_some()),
                        _ => unreachable!(),
                    }
                    let slots = kernel.keys().filter(|(set, _)| *set == SLOTS).count() as u32;
                    prop_assert!((0..slots).all(|number| kernel.contains_key(&slot(number))));
                    prop_assert!(slots > 0 || !kernel.contains_key(&(Set::Frontends, frontend_key(FRONTEND))));
                }
                let held = |port| {
                    let value = Value::Data(Data::default().socket(backend(port)));
                    (port, kernel.values().filter(|&held| *held == value).count() as u16)
                };
                let shares: BTreeMap<_, _> = (1..30).map(held).filter(|&(_, count)| count > 0).collect();
                prop_assert_eq!(shares, state.unwrap_or_default());
                old = new;
            }
            prop_assert!(kernel.is_empty());
        }
    }
}
