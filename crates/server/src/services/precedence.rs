//! Decides who gets a port or an address that both labels and another service want. Labels get only what overlaps
//! nobody else's claim, and a services file takes whatever it asks for from labels.

use std::collections::HashSet;

use selvedge_model::{Network, Part, ServiceName, ServiceSpec};
use selvedge_protocol::{
    call::Refusal,
    record::{Key, ServiceRecord},
};

use crate::{
    claims::{self, Claim},
    transaction::{Result, Transaction},
};

/// Refuses a declaration by labels if another service has one of its ports, at the same address or at an overlapping one.
pub(super) fn check_ports_are_free(
    transaction: &mut Transaction,
    network: &Network,
    name: &ServiceName,
    spec: &ServiceSpec,
) -> Result<()> {
    for (index, frontend, _) in spec.published(&Vec::from_iter(network.families())) {
        for (taken, owner) in claims::overlapping_ports(transaction, frontend)? {
            if owner != name.as_str() {
                let reason = format!("{taken} is already published by service {owner:?}");
                return Err(Refusal::service(name, Part::Port(index), reason));
            }
        }
    }
    Ok(())
}

/// A service from labels that conflicts with a service from a file.
pub(super) struct Displaced {
    pub name: ServiceName,
    pub record: ServiceRecord,
    /// The first port or address that both want.
    pub contested: String,
}

pub(super) fn displaced_by(
    transaction: &mut Transaction,
    network: &Network,
    spec: &ServiceSpec,
) -> Result<Vec<Displaced>> {
    let mut contested = Vec::new();
    let mut owners = HashSet::new();
    for &address in &spec.addresses {
        if let Some(owner) = transaction.get::<String>(Claim::Address(address))?
            && owners.insert(owner.clone())
        {
            contested.push((owner, format!("address {address}")));
        }
    }
    for (_, frontend, _) in spec.published(&Vec::from_iter(network.families())) {
        for (taken, owner) in claims::overlapping_ports(transaction, frontend)? {
            if owners.insert(owner.clone()) {
                contested.push((owner, taken.to_string()));
            }
        }
    }
    let mut displaced = Vec::new();
    for (owner, contested) in contested {
        let name = ServiceName::new(owner);
        if let Some(record @ ServiceRecord { by_labels: true, .. }) =
            transaction.get(Key::Service(name.clone()))?
        {
            displaced.push(Displaced { name, record, contested });
        }
    }
    Ok(displaced)
}
