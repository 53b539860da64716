//! Writes the policy plan to a table.
//!
//! New sets and classes are written first, where no packet reaches them. Then members and subjects change together, and
//! last the unused classes and sets are deleted.

use std::{collections::HashMap, net::IpAddr};

use anyhow::{Context, Result};
use selvedge_model::{Family, policy::Direction};
use selvedge_netlink::nftables::{
    self, Batch, Data, Element, Nftables, Value,
    Verdict::{Accept, Goto},
};
use selvedge_plan::policy::{Class, Member, PolicyDelta, PolicyPlan, SetId, Subject};

use super::Table;
use crate::{
    ruleset::{
        Chain,
        policy::{denied_chain, entry_chain},
        policy_class::{self, ClassRules, class_chain, crossing_chain},
    },
    schema::Set,
};

/// The elements in one message, and an upper bound on the size of any message that is written here.
const CHUNK: usize = 256;
const MAX_MESSAGE_BYTES: usize = 48 << 10;

impl Table {
    /// For a table that has no policy yet.
    pub(super) fn fill_policy(&mut self, nftables: &mut Nftables, plan: &PolicyPlan) -> Result<()> {
        let everything = PolicyDelta {
            subjects: plan.subjects.keys().map(|&address| (address, None)).collect(),
            added_classes: plan.classes.values().cloned().collect(),
            added_sets: plan.sets.keys().copied().collect(),
            ..PolicyDelta::default()
        };
        self.update_policy(nftables, plan, &everything)
    }

    pub(super) fn update_policy(
        &mut self,
        nftables: &mut Nftables,
        plan: &PolicyPlan,
        delta: &PolicyDelta,
    ) -> Result<()> {
        if *delta == PolicyDelta::default() {
            return Ok(());
        }
        let name = self.name.clone();
        let mut writer = PolicyWriter { nftables, name: &name, batch: Batch::new(&name), table: self };
        writer.write(plan, delta).context("cannot write the network policies")
    }

    /// The packets that this table's policies have denied.
    pub fn denied(&self, nftables: &mut Nftables, direction: Direction) -> Result<u64> {
        if !self.contents.local.has_policy {
            return Ok(0);
        }
        Ok(nftables.packets(&self.name, &denied_chain(direction))?)
    }
}

/// Turns policy off in a table that a newer one has replaced. Deleting the table would remove its maps under the packets
/// in flight, which would then be denied.
pub(super) fn retire(nftables: &mut Nftables, table: &str) -> selvedge_netlink::Result<()> {
    let mut batch = Batch::new(table);
    for direction in Direction::BOTH {
        batch.flush_chain(&entry_chain(direction));
    }
    nftables.commit(batch).or_else(|error| if error.is(libc::ENOENT) { Ok(()) } else { Err(error) })
}

/// Also keeps the table's record of its chains and sets, for [`Table::is_intact`].
struct PolicyWriter<'a> {
    nftables: &'a mut Nftables,
    name: &'a str,
    batch: Batch<'a>,
    table: &'a mut Table,
}

impl<'a> PolicyWriter<'a> {
    fn write(&mut self, plan: &PolicyPlan, delta: &PolicyDelta) -> Result<()> {
        for family in self.table.families() {
            for &id in &delta.added_sets {
                let set = policy_class::declare_set(id, family);
                self.add_set(&set)?;
                self.edit(&set.name, true, policy_class::set_elements(&plan.sets[&id], family))?;
            }
            for class in &delta.added_classes {
                self.add_class(class, family)?;
            }
        }
        // With room for the rest in one transaction, a packet sees either the old policy or the new one.
        if self.batch.size() > MAX_MESSAGE_BYTES {
            self.commit()?;
        }
        self.edit_members(&delta.removed_members, false)?;
        self.edit_members(&delta.added_members, true)?;
        for (address, old) in &delta.subjects {
            self.replace_subject(*address, old.as_ref(), plan.subjects.get(address))?;
        }
        self.commit()?;

        for family in self.table.families() {
            for class in &delta.removed_classes {
                self.delete_class(class, family)?;
            }
            for &id in &delta.removed_sets {
                self.delete_set(&policy_class::set_name(id, family))?;
            }
        }
        self.commit()
    }

    fn add_class(&mut self, class: &Class, family: Family) -> Result<()> {
        let services = self.table.contents.local.network.services.clone();
        let ClassRules { maps, by_port, chains, .. } = ClassRules::new(class, family, &services);
        for (map, _) in &maps {
            self.add_set(map)?;
        }
        for Chain { name, rules, .. } in by_port.into_iter().chain(chains) {
            self.batch()?.add_chain(&name, None);
            for rule in &rules {
                self.batch()?.add_rule(&name, rule);
            }
            self.table.chains.insert(name, rules.len());
        }
        for (map, elements) in maps {
            self.edit(&map.name, true, elements)?;
        }
        Ok(())
    }

    fn delete_class(&mut self, class: &Class, family: Family) -> Result<()> {
        let services = self.table.contents.local.network.services.clone();
        let ClassRules { maps, by_port, chains, .. } = ClassRules::new(class, family, &services);
        for chain in chains.iter().rev() {
            self.delete_chain(&chain.name)?;
        }
        for (map, _) in &maps {
            // Older kernels count a deleted map's elements as users of their chains until the transaction has ended.
            self.batch()?.flush_set(&map.name);
            self.delete_set(&map.name)?;
        }
        by_port.iter().try_for_each(|chain| self.delete_chain(&chain.name))
    }

    fn edit_members(&mut self, members: &[(SetId, Member)], is_added: bool) -> Result<()> {
        let mut by_set = HashMap::<_, Vec<_>>::new();
        for &(id, member) in members {
            by_set.entry((id, Family::of(member.address))).or_default().push(policy_class::element(member));
        }
        for ((id, family), elements) in by_set {
            if self.serves(family) {
                self.edit(&policy_class::set_name(id, family), is_added, elements)?;
            }
        }
        Ok(())
    }

    /// An element is deleted and added again in one transaction, so that the subject is never without it.
    fn replace_subject(
        &mut self,
        address: IpAddr,
        old: Option<&Subject>,
        new: Option<&Subject>,
    ) -> Result<()> {
        let family = Family::of(address);
        if !self.serves(family) {
            return Ok(());
        }
        self.batch()?;
        for set in Set::FOR_POLICY {
            let [old, new] = [old, new].map(|subject| {
                subject.map(|subject| subject_elements(set, address, subject)).unwrap_or_default()
            });
            if old != new {
                self.push_elements(&set.name(family), false, &old);
                self.push_elements(&set.name(family), true, &new);
            }
        }
        Ok(())
    }

    fn serves(&self, family: Family) -> bool {
        self.table.contents.local.families.contains(&family)
    }

    fn add_set(&mut self, set: &nftables::Set) -> Result<()> {
        self.batch()?.add_set(set);
        self.table.policy_sets.insert(set.name.clone(), 0);
        Ok(())
    }

    fn delete_set(&mut self, name: &str) -> Result<()> {
        self.batch()?.delete_set(name);
        self.table.policy_sets.remove(name);
        Ok(())
    }

    fn delete_chain(&mut self, name: &str) -> Result<()> {
        self.batch()?.delete_chain(name);
        self.table.chains.remove(name);
        Ok(())
    }

    fn edit(&mut self, set: &str, is_added: bool, elements: impl IntoIterator<Item = Element>) -> Result<()> {
        let mut elements = elements.into_iter().peekable();
        while elements.peek().is_some() {
            self.batch()?;
            self.push_elements(set, is_added, &Vec::from_iter(elements.by_ref().take(CHUNK)));
        }
        Ok(())
    }

    fn push_elements(&mut self, set: &str, is_added: bool, elements: &[Element]) {
        let change = self.table.checksum(elements.iter().flat_map(Element::stored));
        let sum = self.table.policy_sets.entry(set.into()).or_default();
        if is_added {
            self.batch.add_elements(set, elements);
            *sum = sum.wrapping_add(change);
        } else {
            self.batch.delete_elements(set, elements);
            *sum = sum.wrapping_sub(change);
        }
    }

    /// The current transaction, with room for one more message.
    fn batch(&mut self) -> Result<&mut Batch<'a>> {
        if self.batch.size() + MAX_MESSAGE_BYTES > self.nftables.batch_limit() {
            self.commit()?;
        }
        Ok(&mut self.batch)
    }

    fn commit(&mut self) -> Result<()> {
        Ok(self.nftables.commit(std::mem::replace(&mut self.batch, Batch::new(self.name)))?)
    }
}

fn subject_elements(set: Set, address: IpAddr, subject: &Subject) -> Vec<Element> {
    let family = Family::of(address);
    let goto = |chain| Value::Verdict(Goto(chain));
    let value = match set {
        Set::Siblings => {
            let siblings = subject.siblings.iter().filter(|&&sibling| Family::of(sibling) == family);
            let pair =
                |&sibling| Element::new(Data::default().address(sibling).address(address), Value::None);
            return siblings.map(pair).collect();
        }
        Set::Subjects(direction) => match subject.class(direction) {
            Some(class) => Some(goto(class_chain(class, family))),
            None => subject.is_local.then_some(Value::Verdict(Accept)),
        },
        Set::BehindNetworks => {
            let class = subject.ingress.as_ref().filter(|_| subject.is_behind_networks());
            class.map(|class| goto(crossing_chain(class, family)))
        }
        Set::JudgingClients => subject.judges_clients().then_some(Value::None),
        _ => subject.is_isolated().then_some(Value::None),
    };
    Vec::from_iter(value.map(|value| Element::new(Data::default().address(address), value)))
}
