//! Takes workloads and nodes out of rotation, and asks nodes to count the remaining connections.

use std::collections::BTreeMap;

use selvedge_model::{NodeName, words::quoted};
use selvedge_protocol::{
    Position,
    call::{CountConnections, Drain, DrainNode, Refusal},
    record::{CountRecord, Key, NodeRecord, WorkloadRecord},
};

use crate::{caller::Caller, nodes, state::State, transaction::Result, workloads};

/// A node may drain only itself and its own workloads. `caller` is None for an administrator.
fn authorize(caller: Option<&Caller>, node: &NodeName) -> Result<()> {
    match caller {
        Some(caller) if caller.name != *node => Err(Refusal::Denied(format!(
            "a node's credentials can drain only that node and its workloads; run this on node {:?} or on the server",
            node.as_str()
        ))),
        _ => Ok(()),
    }
}

pub fn drain(
    state: &State,
    caller: Option<&Caller>,
    Drain { workload: wanted, draining }: Drain,
) -> Result<Position> {
    // The lookup is a separate transaction. Otherwise a change to any workload would make the write retry.
    let (mut found, _) = state.store.transact(workloads::all)?;
    found.retain(|(_, id, record)| record.is_called(id, &wanted));
    let missing = || Refusal::Denied(format!("there is no workload {}", quoted(&wanted)));
    let ((node, id, first), others) = found.split_first().ok_or_else(missing)?;
    if !others.iter().all(|(other_node, _, other)| other_node == node && other.is_same_container(first)) {
        return Err(Refusal::ambiguous(&wanted, found.iter().map(|(.., record)| record)));
    }
    authorize(caller, node)?;
    let key = Key::Workload(node.clone(), id.clone());
    let drained = state.store.transact(|transaction| {
        let record: WorkloadRecord = transaction.get(&key)?.ok_or_else(missing)?;
        if !draining && nodes::record(transaction, node)?.draining {
            return Err(Refusal::Denied(format!(
                "its whole node is drained; run `selvedge drain node/{node} --undo`"
            )));
        }
        let mut records = if record.workload.other_networks.is_empty() {
            BTreeMap::from([(id.clone(), record.clone())])
        } else {
            workloads::of_node(transaction, node)?
        };
        records.retain(|_, other| other.is_same_container(&record));
        for (id, old) in records {
            transaction.put(
                Key::Workload(node.clone(), id),
                &WorkloadRecord { draining, with_node: false, ..old },
            )?;
        }
        Ok(())
    });
    drained.map(|((), position)| position)
}

pub fn drain_node(
    state: &State,
    caller: Option<&Caller>,
    DrainNode { node, draining }: DrainNode,
) -> Result<Position> {
    authorize(caller, &node)?;
    let drained = state.store.transact(|transaction| {
        let record = nodes::record(transaction, &node)?;
        transaction.put(Key::Node(node.clone()), &NodeRecord { draining, ..record })?;
        for (id, old) in workloads::of_node(transaction, &node)? {
            let record = WorkloadRecord::new(old.workload.clone(), old.is_drained_itself(), draining);
            transaction.put(Key::Workload(node.clone(), id), &record)?;
        }
        Ok(())
    });
    drained.map(|((), position)| position)
}

/// The request travels through the watch, so the node has received every earlier drain before it starts counting.
pub fn count(
    state: &State,
    caller: Option<&Caller>,
    CountConnections { node, absent }: CountConnections,
) -> Result<u64> {
    authorize(caller, &node)?;
    let asked = state.store.transact(|transaction| {
        let record = nodes::record(transaction, &node)?;
        let before = record.count.clone().unwrap_or_default();
        // Another caller may still be waiting for a report on the previously absent nodes.
        let mut absent = [before.absent, absent.clone()].concat();
        absent.sort();
        absent.dedup();
        absent.retain(|name| {
            state.presence.progress(name).is_none() && nodes::record(transaction, name).is_ok()
        });
        let number = before.number + 1;
        let count = Some(CountRecord { number, absent });
        transaction.put(Key::Node(node.clone()), &NodeRecord { count, ..record }).map(|()| number)
    });
    asked.map(|(number, _)| number)
}
