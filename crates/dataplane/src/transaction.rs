//! Packs edits into transactions by their encoded size, and finds out which frontend's edit the kernel refused.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use selvedge_model::{Family, Frontend};
use selvedge_netlink::{
    Error, Result,
    nftables::{Batch, Element, Nftables},
};
use selvedge_plan::SourceRanges;

use crate::{
    ruleset::{self, Chain, PortMatch, source_ranges},
    schema::{Set, timeout_chain},
};

#[derive(Debug)]
pub enum Edit {
    Add(Set, Family, Element),
    Delete(Set, Family, Element),
    /// Gives a key another value, within one transaction.
    Replace(Set, Family, Element),
    AddTimeout(Family, Duration, PortMatch),
    DeleteTimeout(Family, Duration),
    /// Adds the ranges' chain, and their set without its elements.
    AddSourceRanges(SourceRanges),
    DeleteSourceRanges(SourceRanges),
}

impl Edit {
    /// An upper bound on the bytes that the edit adds to a batch.
    pub fn size(&self) -> usize {
        match self {
            Self::Add(.., element) | Self::Delete(.., element) => element.size(),
            Self::Replace(.., element) => 2 * element.size(),
            Self::AddTimeout(..) | Self::DeleteTimeout(..) => 4096,
            Self::AddSourceRanges(sources) if source_ranges::set_of(sources).is_some() => 1024,
            Self::AddSourceRanges(sources) => 384 * (1 + sources.ranges().len()),
            Self::DeleteSourceRanges(_) => 2 * Batch::MESSAGE_OVERHEAD,
        }
    }
}

/// Space reserved for message headers: an add and a delete message for every set, and the extra messages that the 64
/// KiB attribute limit forces.
const HEADERS: usize = 128 * Batch::MESSAGE_OVERHEAD;

/// An edit, with the frontend that it is for.
pub type Owned = (Option<Frontend>, Edit);

/// A table that edits can be written to.
pub trait Target {
    /// The most bytes of edits in one transaction.
    fn limit(&self) -> usize;
    /// Applies all of the edits or none. After an I/O error it is unknown which of the two happened.
    fn commit(&mut self, edits: &[Owned]) -> Result<()>;
    fn exists(&mut self) -> Result<bool>;
}

/// Writes edits in the order given, in as few transactions as hold them.
pub struct Writer<T> {
    target: T,
    /// The edits that have not been sent yet.
    queue: Vec<Owned>,
    queued_bytes: usize,
    refused: HashMap<Frontend, String>,
}

impl<T: Target> Writer<T> {
    pub fn new(target: T) -> Self {
        Self { target, queue: Vec::new(), queued_bytes: 0, refused: HashMap::new() }
    }

    /// A frontend's edits share one transaction if they fit into one.
    pub fn write(&mut self, owner: Option<Frontend>, edits: Vec<Edit>) -> Result<()> {
        let limit = self.target.limit();
        if self.queued_bytes + edits.iter().map(Edit::size).sum::<usize>() > limit {
            self.flush()?;
        }
        for edit in edits {
            if self.queued_bytes + edit.size() > limit {
                self.flush()?;
                if owner.is_some_and(|owner| self.refused.contains_key(&owner)) {
                    break;
                }
            }
            self.queued_bytes += edit.size();
            self.queue.push((owner, edit));
        }
        Ok(())
    }

    /// Returns the frontends that the kernel refused, with its reasons. Everything else is written.
    pub fn finish(mut self) -> Result<HashMap<Frontend, String>> {
        self.flush()?;
        Ok(self.refused)
    }

    fn flush(&mut self) -> Result<()> {
        let queue = std::mem::take(&mut self.queue);
        self.queued_bytes = 0;
        match self.target.commit(&queue) {
            Err(Error::Refused { .. }) if self.target.exists()? => {}
            result => return result,
        }
        for edits in queue.chunk_by(|(one, _), (other, _)| one == other) {
            match (self.target.commit(edits), edits[0].0) {
                (Err(reason @ Error::Refused { .. }), Some(owner)) => {
                    _ = self.refused.insert(owner, reason.to_string())
                }
                (result, _) => result?,
            }
        }
        Ok(())
    }
}

/// A table in the real kernel.
pub struct InKernel<'a> {
    pub nftables: &'a mut Nftables,
    pub table: &'a str,
}

impl Target for InKernel<'_> {
    fn limit(&self) -> usize {
        self.nftables.batch_limit().saturating_sub(HEADERS)
    }

    fn exists(&mut self) -> Result<bool> {
        Ok(self.nftables.tables()?.iter().any(|table| table == self.table))
    }

    /// The order within a transaction does not matter to packets, so edits are grouped by set. Deletions come first, to
    /// free space.
    fn commit(&mut self, edits: &[Owned]) -> Result<()> {
        let mut batch = Batch::new(self.table);
        let (mut deleted, mut added) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (_, edit) in edits {
            if let Edit::Delete(set, family, element) | Edit::Replace(set, family, element) = edit {
                deleted.entry((set, *family)).or_default().push(element);
            }
            if let Edit::Add(set, family, element) | Edit::Replace(set, family, element) = edit {
                added.entry((set, *family)).or_default().push(element);
            }
            match *edit {
                Edit::AddTimeout(family, timeout, ports) => {
                    add_chain(&mut batch, &ruleset::remember_for(family, timeout, ports));
                }
                Edit::AddSourceRanges(ref sources) => {
                    if let Some(set) = source_ranges::set_of(sources) {
                        batch.add_set(&set.declare(sources.family(), 0));
                    }
                    add_chain(&mut batch, &source_ranges::chain_of(sources));
                }
                _ => {}
            }
        }
        for ((set, family), elements) in deleted {
            batch.delete_elements(&set.name(family), elements);
        }
        for ((set, family), elements) in added {
            batch.add_elements(&set.name(family), elements);
        }
        for (_, edit) in edits {
            match *edit {
                Edit::DeleteTimeout(family, timeout) => batch.delete_chain(&timeout_chain(family, timeout)),
                Edit::DeleteSourceRanges(ref sources) => {
                    batch.delete_chain(&source_ranges::chain_name(sources));
                    if let Some(set) = source_ranges::set_of(sources) {
                        batch.delete_set(&set.name(sources.family()));
                    }
                }
                _ => {}
            }
        }
        self.nftables.commit(batch)
    }
}

pub fn add_chain(batch: &mut Batch<'_>, chain: &Chain) {
    batch.add_chain(&chain.name, chain.base);
    for meter in &chain.meters {
        batch.add_set(meter);
    }
    for rule in &chain.rules {
        batch.add_rule(&chain.name, rule);
    }
}
