//! The workloads that nodes report. They are stored, so a restarted server knows them before any node calls.

use std::collections::{BTreeMap, HashSet};

use selvedge_model::{NodeName, WorkloadId};
use selvedge_protocol::{
    Position,
    call::{Drain, Refusal, Report},
    record::{Key, WORKLOADS, WorkloadRecord},
};

use crate::{
    State,
    nodes::Caller,
    transaction::{Result, Transaction},
};

pub fn of_node(
    transaction: &mut Transaction,
    node: &NodeName,
) -> Result<BTreeMap<WorkloadId, WorkloadRecord>> {
    let records = transaction.list(&format!("{WORKLOADS}{node}/"))?;
    Ok(records.into_iter().map(|(id, record)| (WorkloadId::new(id), record)).collect())
}

pub fn all(transaction: &mut Transaction) -> Result<Vec<(NodeName, WorkloadId, WorkloadRecord)>> {
    let split = |(key, record): (String, _)| {
        key.split_once('/').map(|(node, id)| (NodeName::new(node), WorkloadId::new(id), record))
    };
    Ok(transaction.list(WORKLOADS)?.into_iter().filter_map(split).collect())
}

pub fn report(state: &State, caller: &Caller, Report { workloads }: Report) -> Result<()> {
    let stored = state.store.transact(|transaction| {
        let subnets = caller.record(transaction)?.node.subnets;
        let mut old = of_node(transaction, &caller.name)?;
        let mut seen = HashSet::new();
        for (id, workload) in &workloads {
            // A node speaks only for its own subnets. It warns of a workload that is outside them itself.
            let own = |address| subnets.iter().any(|subnet| subnet.contains(address));
            if !workload.addresses.iter().all(|&address| own(address) && seen.insert(address)) {
                continue;
            }
            // A container that comes back under the same id starts afresh.
            let draining =
                old.remove(id).is_some_and(|old| old.draining && old.workload.created == workload.created);
            let record = WorkloadRecord { workload: workload.clone(), draining };
            transaction.put(Key::Workload(caller.name.clone(), id.clone()), &record)?;
        }
        old.into_keys().try_for_each(|id| transaction.delete(Key::Workload(caller.name.clone(), id)))
    });
    stored.map(drop)
}

pub fn drain(state: &State, Drain { workload: wanted, draining }: Drain) -> Result<Position> {
    // Looked up apart from the write, which would otherwise lose to every change of any workload.
    let (mut found, _) = state.store.transact(all)?;
    found.retain(|(_, id, WorkloadRecord { workload, .. })| {
        workload.name == wanted
            || id.as_str() == wanted
            || wanted.parse().is_ok_and(|ip| workload.addresses.contains(&ip))
    });
    let missing = || Refusal::Denied(format!("there is no workload {wanted:?}"));
    let key = match &found[..] {
        [] => return Err(missing()),
        [(node, id, _)] => Key::Workload(node.clone(), id.clone()),
        several => {
            let addresses = several.iter().filter_map(|(.., record)| record.workload.addresses.first());
            let addresses = addresses.map(ToString::to_string).collect::<Vec<_>>().join(", ");
            return Err(Refusal::Denied(format!(
                "several workloads are named {wanted:?}; give an address: {addresses}"
            )));
        }
    };
    let drained = state.store.transact(|transaction| {
        let record: WorkloadRecord = transaction.get(&key)?.ok_or_else(missing)?;
        transaction.put(&key, &WorkloadRecord { draining, ..record })
    });
    drained.map(|((), position)| position)
}
