//! The services that containers declare by their labels.
//!
//! Each different declaration of a service is a rival. Rivals queue in the order in which the server first heard of
//! them, so no node's clock matters, and one keeps its place for as long as any container stands for it.
//!
//! The first rival that can be served says what the service is. Every rival's restrictions hold as well, because the
//! containers of all are its backends. A services file overrides them all.

use std::collections::{BTreeMap, BTreeSet};

use selvedge_model::{NodeName, ServiceName, ServiceSpec};
use selvedge_protocol::{
    call::{Declaration, Refusal},
    record::{Candidate, Key, ServiceRecord},
};

use crate::{
    candidates::{self, described, is_candidate},
    services,
    state::State,
    transaction::{Result, Transaction},
};

/// By runtime.
type Declarations = BTreeMap<String, Vec<Declaration>>;

/// Of the services whose rivals were all refused. They are tried again when any service changes.
const WAITING: &str = "waiting-labels";

fn key_of(node: &NodeName) -> String {
    format!("declarations/{node}")
}

/// Takes a node's word for the runtimes that it names.
pub fn report(
    transaction: &mut Transaction,
    state: &State,
    node: &NodeName,
    news: &Declarations,
) -> Result<()> {
    let old: Declarations = transaction.get(key_of(node))?.unwrap_or_default();
    let mut new = old.clone();
    new.extend(news.clone());
    new.retain(|_, declarations| !declarations.is_empty());
    replace(transaction, state, node, &old, &new)
}

pub fn forget(transaction: &mut Transaction, state: &State, node: &NodeName) -> Result<()> {
    let old = transaction.get(key_of(node))?.unwrap_or_default();
    replace(transaction, state, node, &old, &Declarations::new())
}

fn replace(
    transaction: &mut Transaction,
    state: &State,
    node: &NodeName,
    old: &Declarations,
    new: &Declarations,
) -> Result<()> {
    if !(old.is_empty() && new.is_empty()) {
        migrate(transaction, state)?;
    }
    if old == new {
        return Ok(());
    }
    transaction.set(key_of(node), Some(new).filter(|new| !new.is_empty()))?;
    // In the order of the declarations, so that of two new services the older gets a port that both want.
    let mut names: Vec<_> =
        [old, new].into_iter().flat_map(BTreeMap::values).flatten().map(|it| &it.service).collect();
    let mut seen = BTreeSet::new();
    names.retain(|name| seen.insert(*name));

    for name in names {
        let mut rivals = candidates::load(transaction, name)?;
        rivals.iter_mut().for_each(|rival| _ = rival.containers.remove(node));
        for Declaration { container, spec, .. } in new.values().flatten().filter(|it| it.service == *name) {
            if !rivals.iter().any(|rival| rival.spec == *spec) {
                rivals.push(Candidate {
                    spec: spec.clone(),
                    containers: BTreeMap::new(),
                    objection: None,
                    deleted: false,
                });
            }
            for rival in rivals.iter_mut().filter(|rival| rival.spec == *spec) {
                rival.containers.entry(node.clone()).or_insert_with(|| container.clone());
            }
        }
        rivals.retain(|rival| !rival.containers.is_empty());
        judge(transaction, state, name, rivals)?;
    }
    reconsider(transaction, state, [])
}

/// Call this when services have changed or gone, with their names. What they had may be free now.
pub fn reconsider<'a>(
    transaction: &mut Transaction,
    state: &State,
    changed: impl IntoIterator<Item = &'a ServiceName>,
) -> Result<()> {
    let waiting: Vec<ServiceName> = transaction.get(WAITING)?.unwrap_or_default();
    for name in changed.into_iter().cloned().chain(waiting) {
        let rivals = candidates::load(transaction, &name)?;
        if !rivals.is_empty() {
            judge(transaction, state, &name, rivals)?;
        }
    }
    Ok(())
}

/// Brings a store that an older release wrote last under today's limits and rules for labels. Otherwise it does nothing.
/// Call it before a transaction changes any service.
pub fn migrate(transaction: &mut Transaction, state: &State) -> Result<()> {
    let labelled = services::recount(transaction, &state.network)?;
    if labelled.is_empty() { Ok(()) } else { reconsider(transaction, state, &labelled) }
}

/// Makes the service what the rivals say, and tells each why it is not what that one says.
fn judge(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    mut rivals: Vec<Candidate>,
) -> Result<()> {
    let stored: Option<ServiceRecord> = transaction.get(Key::Service(name.clone()))?;
    rivals.iter_mut().for_each(|rival| rival.objection = None);

    let mut is_waiting = false;
    if let Some(ServiceRecord { spec, by_labels: false, .. }) = &stored {
        for rival in &mut rivals {
            if !rival.spec.is_only_restricting() && !spec.includes(&rival.spec) {
                let why =
                    "a services file declares it otherwise, which overrides labels and their restrictions";
                rival.objection = Some(why.into());
            }
        }
    } else if !serve_first(transaction, state, name, stored.as_ref(), &mut rivals)? {
        if let Some(stored) = &stored {
            services::remove(transaction, &state.network, name, stored)?;
        }
        for rival in rivals.iter_mut().filter(|rival| rival.deleted) {
            let why = "the administrator deleted it; to declare it again, first remove every container with these labels";
            rival.objection = Some(why.into());
        }
        is_waiting = rivals.iter().any(is_candidate);
    }

    let mut waiting: Vec<ServiceName> = transaction.get(WAITING)?.unwrap_or_default();
    match (is_waiting, waiting.contains(name)) {
        (true, false) => waiting.push(name.clone()),
        (false, true) => waiting.retain(|other| other != name),
        _ => {}
    }
    transaction.set(WAITING, Some(&waiting).filter(|names| !names.is_empty()))?;
    transaction.set(Key::Labels(name.clone()), Some(&rivals).filter(|rivals| !rivals.is_empty()))
}

/// Serves the first rival that can be served, and moves it to the front. Returns whether there is one.
fn serve_first(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    stored: Option<&ServiceRecord>,
    rivals: &mut [Candidate],
) -> Result<bool> {
    for index in 0..rivals.len() {
        if !is_candidate(&rivals[index]) {
            continue;
        }
        match transaction.attempt(|transaction| declare(transaction, state, name, stored, rivals, index)) {
            Ok(stricter) => {
                if let Some(ServiceRecord { spec, .. }) = transaction.get(Key::Service(name.clone()))? {
                    explain_differences(rivals, &spec, index, stricter);
                }
                rivals[..=index].rotate_right(1);
                return Ok(true);
            }
            Err(Refusal::Service { message, .. }) => rivals[index].objection = Some(message),
            Err(failure) => return Err(failure),
        }
    }
    Ok(false)
}

/// Declares the service as the `owner` has it, within the restrictions of all the others. Returns the first that is stricter.
fn declare(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    stored: Option<&ServiceRecord>,
    rivals: &[Candidate],
    owner: usize,
) -> Result<Option<usize>> {
    let (mut spec, mut stricter) = (rivals[owner].spec.clone(), None);
    services::check_declaration(state, name, &spec, stored)?;
    for (index, other) in rivals.iter().enumerate().filter(|&(index, _)| index != owner) {
        let restricted = spec.restricted_by(&other.spec, &state.network);
        if restricted != spec {
            spec = restricted;
            stricter.get_or_insert(index);
        }
    }
    services::declare(transaction, state, name, spec).map(|()| stricter)
}

/// Gives each rival that differs from what is `served` the name of a container that is the reason.
fn explain_differences(
    rivals: &mut [Candidate],
    served: &ServiceSpec,
    owner: usize,
    stricter: Option<usize>,
) {
    let by_owner = format!("it is declared otherwise by {}", described(rivals.get(owner)));
    let by_stricter = stricter.map(|index| {
        let (rival, who) = (&rivals[index], described(rivals.get(index)));
        if rival.spec.is_only_restricting() {
            format!("{who} have a fault, and restrict its published ports until that container is removed")
        } else {
            format!("{who} are stricter, and hold until that container is removed")
        }
    });
    for (index, rival) in rivals.iter_mut().enumerate() {
        let has_other_ranges = rival.spec.publishes() && rival.spec.source_ranges != served.source_ranges;
        if index == owner {
            // An older release accepted source ranges that guard nothing, and such a service is still served.
            rival.objection = by_stricter.clone().or_else(|| rival.spec.check_source_ranges().err());
        } else if !rival.spec.is_only_restricting() && (has_other_ranges || !served.includes(&rival.spec)) {
            rival.objection.get_or_insert_with(|| by_owner.clone());
        }
    }
}
