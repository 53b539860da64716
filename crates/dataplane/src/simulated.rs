//! A data plane for the simulation: the real table bookkeeping, over a kernel in memory that can be made to fail. Like the
//! real kernel, it objects to adding an element that exists, to deleting one that does not, and to an oversized transaction.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::SocketAddr,
};

use anyhow::Result;
use selvedge_model::{Family, Frontend};
use selvedge_netlink::{
    Error,
    nftables::{Data, Element, Value},
};
use selvedge_plan::{Delta, Plan};

use crate::{
    event::{Event, Ticket},
    interface::{Dataplane, Desired, Dirty, Status},
    schema::{At, Set, View, backend_of, frontend_key, take_frontend},
    table::contents::Contents,
    transaction::{Edit, Owned, Target},
};

/// How a transaction fails.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Refused,
    /// It is not applied, and no acknowledgement comes.
    Lost,
    /// It is applied, but no acknowledgement comes.
    Unacknowledged,
}

#[derive(Default)]
pub struct Kernel {
    /// The maximum size of a transaction, in bytes.
    pub limit: usize,
    /// The fault, if any, for each of the next transactions. The last entry is used first.
    pub faults: Vec<Option<Fault>>,
    /// Backends with this port are refused.
    pub refused_port: Option<u16>,
    /// The writes that a correct data plane would never make.
    pub violations: Vec<String>,
    /// Why the last apply rebuilt the table, if it did.
    pub rebuild_reason: Option<String>,
    pub edits: usize,
    pub slot_edits: usize,
    serving: Elements,
    contents: Option<Contents>,
}

type Elements = HashMap<(Set, Family), HashMap<Data, Value>>;

impl Dataplane for Kernel {
    fn apply(&mut self, Desired { plan, delta, dirty, .. }: Desired<'_>) -> Result<Ticket> {
        if dirty.table || (dirty.refused && !self.refused().is_empty()) {
            self.forget_table();
        }
        self.rebuild_reason = self.write(plan, delta)?;
        Ok(Ticket::default())
    }

    fn handle(&mut self, event: Event, _: &Plan) -> Dirty {
        Dirty { table: matches!(event, Event::TableChanged), ..Dirty::default() }
    }

    fn status(&mut self, _: &Plan) -> Status {
        Status { has_refusals: !self.refused().is_empty(), ..Status::default() }
    }
}

impl Kernel {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// If it rebuilds the table, returns the reason.
    fn write(&mut self, plan: &Plan, delta: &Delta) -> Result<Option<String>> {
        let known = self.contents.take().filter(|_| !delta.local);
        let Some(local) = &plan.local else { return Ok(None) };
        let mut reason = "the table is unknown".to_owned();
        if let Some(mut contents) = known {
            let mut elements = std::mem::take(&mut self.serving);
            let updated = contents.update(InMemory { kernel: self, elements: &mut elements }, plan, delta);
            self.serving = elements;
            match updated {
                Ok(()) => {
                    self.contents = Some(contents);
                    return Ok(None);
                }
                Err(error) => reason = format!("{error:#}"),
            }
        }
        let (mut contents, mut elements) = (Contents::new(plan, local), Elements::new());
        contents.fill(InMemory { kernel: self, elements: &mut elements }, plan)?;
        (self.contents, self.serving) = (Some(contents), elements);
        Ok(Some(reason))
    }

    /// Loses the bookkeeping, as a restart of the agent does. The kernel keeps its elements.
    pub fn forget_table(&mut self) {
        self.contents = None;
    }

    pub fn knows_table(&self) -> bool {
        self.contents.is_some()
    }

    pub fn flush(&mut self) {
        self.serving.clear();
    }

    pub fn refused(&self) -> HashSet<Frontend> {
        self.contents.iter().flat_map(|contents| contents.refused().keys()).copied().collect()
    }

    /// The backends that a client within the cluster can draw at each open frontend, by slot.
    pub fn frontends(&self) -> HashMap<Frontend, Vec<SocketAddr>> {
        let open = self.serving.iter().filter(|((set, _), _)| *set == Set::Frontends);
        let open = open.flat_map(|(&(_, family), keys)| {
            keys.keys().filter_map(move |&(mut key)| take_frontend(&mut key, family))
        });
        open.map(|frontend| (frontend, slots(&self.serving, frontend).collect())).collect()
    }

    /// Whether the kernel has exactly the elements of a table built from scratch for `plan`, ignoring the order of backends.
    pub fn matches_fresh_table(&self, plan: &Plan) -> bool {
        let mut new = Self::new(usize::MAX);
        let shape = |kernel: &Self| -> HashSet<_> {
            let all =
                kernel.serving.iter().flat_map(|(&set, all)| all.iter().map(move |element| (set, element)));
            all.map(|(set, (&key, value))| {
                (set, key, (!matches!(set.0, Set::Backends(..))).then(|| value.clone()))
            })
            .collect()
        };
        new.write(plan, &Delta::default()).is_ok() && shape(&new) == shape(self)
    }
}

fn slots(elements: &Elements, frontend: Frontend) -> impl Iterator<Item = SocketAddr> {
    let backends = elements.get(&(Set::Backends(View::Inside, At::of(frontend)), frontend.family()));
    (0..).map_while(move |slot| {
        let key = frontend_key(frontend).number(slot);
        backend_of(&Element::new(key, backends?.get(&key)?.clone()), frontend.family())
    })
}

struct InMemory<'a> {
    kernel: &'a mut Kernel,
    elements: &'a mut Elements,
}

impl Target for InMemory<'_> {
    fn limit(&self) -> usize {
        self.kernel.limit
    }

    fn exists(&mut self) -> selvedge_netlink::Result<bool> {
        Ok(true)
    }

    fn commit(&mut self, edits: &[Owned]) -> selvedge_netlink::Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        let refusal = |errno| Err(Error::Refused { errno, detail: None });
        let timeout = || Err(Error::Io(io::ErrorKind::TimedOut.into()));
        let has_refused_port = |(_, edit): &Owned| match edit {
            Edit::Add(Set::Backends(..), family, element)
            | Edit::Replace(Set::Backends(..), family, element) => {
                backend_of(element, *family).map(|backend| backend.port()) == self.kernel.refused_port
            }
            _ => false,
        };
        if edits.iter().any(has_refused_port) {
            return refusal(libc::EINVAL);
        }
        let bytes: usize = edits.iter().map(|(_, edit)| edit.size()).sum();
        if bytes > self.kernel.limit {
            self.kernel.violations.push(format!("a transaction of {bytes} bytes is over the limit"));
            return refusal(libc::EMSGSIZE);
        }
        match self.kernel.faults.pop().flatten() {
            Some(Fault::Refused) => refusal(libc::ENOMEM),
            Some(Fault::Lost) => timeout(),
            fault => {
                self.write(edits);
                fault.map_or(Ok(()), |_| timeout())
            }
        }
    }
}

impl InMemory<'_> {
    /// Deletions come first, as in a real batch.
    fn write(&mut self, edits: &[Owned]) {
        for (_, edit) in edits {
            if let Edit::Delete(set, family, element) | Edit::Replace(set, family, element) = edit
                && self.elements.entry((*set, *family)).or_default().remove(&element.key).is_none()
            {
                self.kernel.violations.push(format!("it is not there: {edit:?}"));
            }
        }
        for (_, edit) in edits {
            if let Edit::Add(set, family, element) | Edit::Replace(set, family, element) = edit
                && self
                    .elements
                    .entry((*set, *family))
                    .or_default()
                    .insert(element.key, element.value.clone())
                    .is_some()
            {
                self.kernel.violations.push(format!("it is there already: {edit:?}"));
            }
        }
        for (_, edit) in edits {
            if let Edit::DeleteSourceRanges(sources) = edit {
                self.elements.remove(&(Set::SourceRanges(sources.id()), sources.family()));
            }
        }
        let is_of_slot = |(_, edit): &&Owned| {
            matches!(
                edit,
                Edit::Add(Set::Backends(..), ..)
                    | Edit::Delete(Set::Backends(..), ..)
                    | Edit::Replace(Set::Backends(..), ..)
            )
        };
        self.kernel.edits += edits.len();
        self.kernel.slot_edits += edits.iter().filter(is_of_slot).count();
    }
}
