//! The real bookkeeping of a table, over a kernel in memory that can be made to fail. Like the real one, it refuses to add
//! what is there, to delete what is not, and a transaction that is too big.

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
    schema::{At, Set, View, backend_of, frontend_key, take_frontend},
    table::contents::Contents,
    transaction::{Edit, Owned, Target},
};

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Refused,
    /// It was not done, and no answer comes.
    Lost,
    /// It was done, and no answer comes.
    Unacknowledged,
}

#[derive(Default)]
pub struct Kernel {
    /// The most bytes in a transaction.
    pub limit: usize,
    /// What happens to each of the next transactions, the last first.
    pub mishaps: Vec<Option<Mishap>>,
    /// Backends with this port are refused.
    pub barred_port: Option<u16>,
    /// What the writer did that it never should.
    pub blunders: Vec<String>,
    pub edits: usize,
    pub slot_edits: usize,
    serving: Elements,
    contents: Option<Contents>,
}

type Elements = HashMap<(Set, Family), HashMap<Data, Value>>;

impl Kernel {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// As [`Dataplane::apply`](crate::Dataplane::apply). If it took a successor, returns why.
    pub fn apply(&mut self, plan: &Plan, delta: &Delta) -> Result<Option<String>> {
        let known = self.contents.take().filter(|_| !delta.local);
        let Some(local) = &plan.local else { return Ok(None) };
        let mut why = "the table is in doubt".to_owned();
        if let Some(mut contents) = known {
            let mut elements = std::mem::take(&mut self.serving);
            let updated = contents.update(InMemory { kernel: self, elements: &mut elements }, plan, delta);
            self.serving = elements;
            match updated {
                Ok(()) => {
                    self.contents = Some(contents);
                    return Ok(None);
                }
                Err(error) => why = format!("{error:#}"),
            }
        }
        let (mut contents, mut elements) = (Contents::new(plan, local), Elements::new());
        contents.fill(InMemory { kernel: self, elements: &mut elements }, plan)?;
        (self.contents, self.serving) = (Some(contents), elements);
        Ok(Some(why))
    }

    /// As when the agent ends, or hears of drift.
    pub fn distrust(&mut self) {
        self.contents = None;
    }

    pub fn is_trusted(&self) -> bool {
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

    /// Whether it has exactly the elements that a table would have which was built for `plan` at once, slots aside.
    pub fn is_as_if_new(&self, plan: &Plan) -> bool {
        let mut new = Self::new(usize::MAX);
        let shape = |kernel: &Self| -> HashSet<_> {
            let all = kernel.serving.iter().flat_map(|(&place, all)| all.iter().map(move |it| (place, it)));
            all.map(|(place, (&key, value))| {
                (place, key, (!matches!(place.0, Set::Backends(..))).then(|| value.clone()))
            })
            .collect()
        };
        new.apply(plan, &Delta::default()).is_ok() && shape(&new) == shape(self)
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
        let silence = || Err(Error::Io(io::ErrorKind::TimedOut.into()));
        let is_barred = |(_, edit): &Owned| match edit {
            Edit::Add(Set::Backends(..), family, element)
            | Edit::Replace(Set::Backends(..), family, element) => {
                backend_of(element, *family).map(|backend| backend.port()) == self.kernel.barred_port
            }
            _ => false,
        };
        if edits.iter().any(is_barred) {
            return refusal(libc::EINVAL);
        }
        let bytes: usize = edits.iter().map(|(_, edit)| edit.size()).sum();
        if bytes > self.kernel.limit {
            self.kernel.blunders.push(format!("a transaction of {bytes} bytes is over the limit"));
            return refusal(libc::EMSGSIZE);
        }
        match self.kernel.mishaps.pop().flatten() {
            Some(Mishap::Refused) => refusal(libc::ENOMEM),
            Some(Mishap::Lost) => silence(),
            mishap => {
                self.write(edits);
                mishap.map_or(Ok(()), |_| silence())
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
                self.kernel.blunders.push(format!("it is not there: {edit:?}"));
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
                self.kernel.blunders.push(format!("it is there already: {edit:?}"));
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
