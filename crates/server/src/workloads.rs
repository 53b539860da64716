//! The workloads that nodes report. They are stored, so a restarted server knows them before any node reconnects.

use std::collections::{BTreeMap, HashSet};

use selvedge_model::{NodeName, WorkloadId};
use selvedge_protocol::{
    call::Report,
    record::{Key, WORKLOADS, WorkloadRecord},
};

use crate::{
    caller::Caller,
    labels,
    state::State,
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

pub fn report(state: &State, caller: &Caller, Report { workloads, declarations }: Report) -> Result<()> {
    let stored = state.store.transact(|transaction| {
        let node = caller.record(transaction)?;
        let subnets = &node.node.subnets;
        labels::report(transaction, state, &caller.name, &declarations)?;
        let mut old = of_node(transaction, &caller.name)?;
        let mut seen = HashSet::new();
        for (id, workload) in &workloads {
            // A node may report only addresses in its own subnets. The agent itself warns about a workload outside
            // them.
            let own = |address| subnets.iter().any(|subnet| subnet.contains(address));
            if !workload.addresses.iter().all(|&address| own(address) && seen.insert(address)) {
                continue;
            }
            // A new container with the same id does not inherit the old one's drain.
            let draining = old
                .remove(id)
                .is_some_and(|old| old.is_drained_itself() && old.workload.created == workload.created);
            let record = WorkloadRecord::new(workload.clone(), draining, node.draining);
            transaction.put(Key::Workload(caller.name.clone(), id.clone()), &record)?;
        }
        for id in old.into_keys() {
            transaction.delete(Key::Workload(caller.name.clone(), id))?;
        }
        Ok(())
    });
    stored.map(drop)
}
