//! Cluster membership: nodes join, renew their certificates, announce their addresses and are removed.

use std::time::SystemTime;

use selvedge_model::{Network, Node, NodeName, Subnet, Underlay, check_name, limits, words::quoted};
use selvedge_protocol::{
    Position,
    call::{Announce, AnnounceKey, DeleteNodes, Join, Preview, Refusal},
    record::{Key, NodeRecord},
};

use crate::{
    authority::ProvenKey,
    caller::Caller,
    claims::{self, Claim, Totals},
    labels,
    revocations::removed_key,
    state::State,
    tokens,
    transaction::{Result, Transaction, failed},
    workloads,
};

pub fn record(transaction: &mut Transaction, name: &NodeName) -> Result<NodeRecord> {
    let record = transaction.get(Key::Node(name.clone()))?;
    record.ok_or_else(|| Refusal::Denied(format!("there is no node {}", quoted(name.as_str()))))
}

pub fn preview(state: &State, Preview { secret }: Preview) -> Result<Network> {
    state
        .store
        .transact(|transaction| tokens::check(transaction, state, &secret))
        .map(|_| state.network.clone())
}

pub fn join(state: &State, join: Join) -> Result<String> {
    let key = ProvenKey::from_request(&join.signing_request)
        .map_err(|error| Refusal::Denied(format!("{error:#}")))?;
    check_name("node", join.name.as_str()).map_err(|reason| Refusal::Denied(reason.0))?;
    let caller = Caller { name: join.name.clone(), key: key.fingerprint() };
    caller.check_not_removed(state)?;
    let (admitted, _) =
        state.store.transact(|transaction| match (caller.record(transaction), &join.secret) {
            (Err(Refusal::NotAMember), Some(secret)) => {
                tokens::check(transaction, state, secret)?;
                admit(transaction, &state.network, &caller, &join).map(Some)
            }
            (member, _) => member.map(|_| None),
        })?;
    if let Some(node) = admitted {
        tracing::info!(
            "node {:?} at {} joined, with subnet {}",
            caller.name.as_str(),
            node.address,
            node.subnets[0]
        );
    }
    state.authority.certify_node(&caller.name, &key).map_err(failed)
}

fn admit(transaction: &mut Transaction, network: &Network, caller: &Caller, join: &Join) -> Result<Node> {
    let name = caller.name.as_str();
    let Underlay { address, mtu, direct } = join.underlay;
    let deny = |reason| Err(Refusal::Denied(reason));
    if let Some(NodeRecord { node, .. }) = transaction.get(Key::Node(caller.name.clone()))? {
        return deny(format!(
            "another node, at {}, is already named {name:?}; choose another --node-name, \
             or if this machine replaces it, run `selvedge delete node {name}` first",
            node.address
        ));
    }

    check_underlay(network, join.underlay)?;
    if let Err(owner) = Claim::Underlay(address).take(transaction, name)? {
        return deny(format!(
            "node {owner:?} already has the address {address}; \
             if it is gone, run `selvedge delete node {owner}` first"
        ));
    }
    let mut totals = Totals::read(transaction)?;
    totals.nodes += 1;
    if totals.nodes > limits::NODES {
        return deny(format!("the cluster has reached the limit of {} nodes", limits::NODES));
    }
    totals.write(transaction)?;

    let subnets = network.workloads.iter().map(|&range| take_subnet(transaction, range, &join.subnets, name));
    let node =
        Node { direct, ..Node::new(SystemTime::now().into(), subnets.collect::<Result<_>>()?, address, mtu) };
    // The node announces its release before it takes any workload.
    let record = NodeRecord {
        node: node.clone(),
        key: caller.key,
        draining: false,
        count: None,
        enforces_policy: true,
        isolates_networks: true,
    };
    transaction.put(Key::Node(caller.name.clone()), &record)?;
    Ok(node)
}

fn take_subnet(
    transaction: &mut Transaction,
    range: Subnet,
    wanted: &[Subnet],
    name: &str,
) -> Result<Subnet> {
    let prefix = Network::node_prefix(range.family());
    let fits = |subnet: &&Subnet| subnet.net().prefix_len() == prefix && range.net().contains(&subnet.net());
    if let Some(&subnet) = wanted.iter().find(fits)
        && Claim::Subnet(subnet).take(transaction, name)?.is_ok()
    {
        return Ok(subnet);
    }
    let count = range.part_count(prefix);
    match claims::take_next(
        transaction,
        range,
        count,
        |index| Claim::Subnet(range.part(prefix, index)),
        name,
    )? {
        Some(index) => Ok(range.part(prefix, index)),
        None => Err(Refusal::Denied(format!(
            "all {count} subnets of the workload range {range} are taken; delete a node that is gone"
        ))),
    }
}

fn check_underlay(network: &Network, Underlay { address, .. }: Underlay) -> Result<()> {
    let in_cluster = network.ranges().any(|(_, range)| range.contains(address));
    if in_cluster || address.is_unspecified() || address.is_loopback() || address.is_multicast() {
        return Err(Refusal::Denied(format!(
            "other nodes could not reach this one at {address}; give --address"
        )));
    }
    Ok(())
}

/// Updates a member's underlay. The member takes over the address from any previous owner, because the underlay
/// network assigns these addresses and Selvedge does not.
pub fn announce(state: &State, caller: &Caller, announced: Announce) -> Result<()> {
    let Announce { underlay, mut aliases, former_address, enforces_policy, isolates_networks } = announced;
    aliases.truncate(limits::ALIASES);
    check_underlay(&state.network, underlay)?;
    let name = caller.name.as_str();
    let Underlay { address, mtu, direct } = underlay;
    let moved = state.store.transact(|transaction| {
        let record = caller.record(transaction)?;
        let node = record.node;
        // A node that has moved while its agent was down is accepted as soon as its old connection times out.
        if ![Some(address), former_address].contains(&Some(node.address))
            && state.presence.progress(&caller.name).is_some()
        {
            tracing::warn!(
                "a machine at {address} claims to be node {name:?}, which is connected from {}",
                node.address
            );
            return Err(Refusal::Denied(format!(
                "node {name:?} is already connected from {}; if this machine is a copy of that one, \
         run `selvedge uninstall` here and join under another name",
                node.address
            )));
        }
        Claim::Underlay(node.address).release(transaction, name)?;
        transaction.put(Claim::Underlay(address), &name)?;
        transaction.put(
            Key::Node(caller.name.clone()),
            &NodeRecord {
                node: Node { address, mtu, direct, aliases: aliases.clone(), ..node },
                enforces_policy,
                isolates_networks,
                ..record
            },
        )
    });
    moved.map(drop)
}

pub fn announce_key(state: &State, caller: &Caller, AnnounceKey { encryption }: AnnounceKey) -> Result<()> {
    let stored = state.store.transact(|transaction| {
        let mut record = caller.record(transaction)?;
        record.node.encryption = encryption;
        transaction.put(Key::Node(caller.name.clone()), &record)
    });
    stored.map(drop)
}

pub fn delete(state: &State, DeleteNodes { mut names }: DeleteNodes) -> Result<Position> {
    names.sort();
    names.dedup();
    let ((), position) = state.store.transact(|transaction| {
        for name in &names {
            remove(transaction, state, name)?;
        }
        Ok(())
    })?;
    for name in &names {
        tracing::info!("node {:?} was removed", name.as_str());
    }
    Ok(position)
}

/// Frees everything that the node owns, and revokes its key.
pub fn remove(transaction: &mut Transaction, state: &State, name: &NodeName) -> Result<()> {
    let NodeRecord { node, key, .. } = record(transaction, name)?;
    labels::forget(transaction, state, name)?;
    for claim in node.subnets.into_iter().map(Claim::Subnet).chain([Claim::Underlay(node.address)]) {
        claim.release(transaction, name.as_str())?;
    }
    for id in workloads::of_node(transaction, name)?.into_keys() {
        transaction.delete(Key::Workload(name.clone(), id))?;
    }
    transaction.delete(Key::Node(name.clone()))?;
    transaction.put(removed_key(key), name)?;
    let totals = Totals::read(transaction)?;
    Totals { nodes: totals.nodes.saturating_sub(1), ..totals }.write(transaction)
}
