//! Stores nodes' subnets in Swarm's own store. Each claim is a config named after the subnet, and Swarm allows only
//! one config with a given name. The config's labels have the owning node, its underlay address and its WireGuard key.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_model::{Encryption, Family, Network, NodeName, Subnet, Underlay, words::quoted};
use serde_json::json;

use crate::{
    Engine,
    engine::{Refused, filtered, has_status},
    labels::selvedge_labels,
    objects::{Identified, Labels},
    records::Id,
};

/// The cluster's settings are the labels of the newest config named `selvedge` or `selvedge.ANYTHING`.
const SETTINGS: &str = "selvedge";
const CLAIM: &str = "selvedge-subnet-";
const RANGE: &str = "selvedge.range";
const OWNER: &str = "selvedge.node";
const ADDRESS: &str = "selvedge.address";
const MTU: &str = "selvedge.mtu";
const ENCRYPTION: &str = "selvedge.encryption";

pub struct Claims {
    pub range: Subnet,
    pub defaults: Labels,
    pub held: HashMap<NodeName, Claim>,
    /// Claims to delete: a node's second claim, or a claim outside the range.
    invalid: Vec<Id>,
    names: Vec<String>,
}

#[derive(Clone)]
pub struct Claim {
    pub subnet: Subnet,
    pub announced: Option<Announced>,
    config: Id,
    version: u64,
}

/// What a node's agent says that its peers need to know.
#[derive(Clone, Copy, PartialEq)]
pub struct Announced {
    pub underlay: Underlay,
    pub encryption: Option<Encryption>,
}

#[cfg(test)]
impl Claim {
    pub fn of(subnet: Subnet) -> Self {
        Self { subnet, announced: None, config: "config".into(), version: 1 }
    }
}

impl Claims {
    pub async fn read(engine: &Engine) -> Result<Self> {
        Self::parse(engine.get(&filtered("/configs", json!({ "name": [SETTINGS] }))).await?)
    }

    fn parse(mut configs: Vec<Identified>) -> Result<Self> {
        // Sorted by creation time, because an update changes a config's version.
        configs.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
        let settings = configs.iter().rfind(|config| config.spec.name.split('.').next() == Some(SETTINGS));
        let mut defaults =
            selvedge_labels(settings.map(|config| config.spec.labels.clone()).unwrap_or_default());
        configs.retain(|config| config.spec.name.starts_with(CLAIM));
        // While the settings config is being replaced, the range comes from the claims, so that nodes keep their
        // subnets.
        let kept = configs.iter().rev().find_map(|config| range(config.spec.labels.get(RANGE)?));
        let range = match defaults.remove(RANGE) {
            Some(text) => range(&text).with_context(|| {
                format!(
                    "{RANGE} of config {SETTINGS:?} is {}, not an IPv4 range of /24 or more",
                    quoted(&text)
                )
            })?,
            None => kept.unwrap_or(IpNet::new_assert([10, 32, 0, 0].into(), 12).into()),
        };
        let mut claims =
            Self { range, defaults, held: HashMap::new(), invalid: Vec::new(), names: Vec::new() };
        for config in configs {
            claims.add(config);
        }
        Ok(claims)
    }

    fn add(&mut self, Identified { id, version, spec, .. }: Identified) {
        if let Some(owner) = spec.labels.get(OWNER).map(|owner| NodeName::new(owner.as_str())) {
            let subnet = format!("{}/{}", &spec.name[CLAIM.len()..], prefix()).parse::<Subnet>().ok();
            let announced = || {
                let address = spec.labels.get(ADDRESS)?;
                let mtu = spec.labels.get(MTU)?;
                Some(Announced {
                    underlay: Underlay {
                        address: address.parse().ok()?,
                        mtu: mtu.parse().ok()?,
                        direct: None,
                    },
                    encryption: spec.labels.get(ENCRYPTION).and_then(|text| serde_json::from_str(text).ok()),
                })
            };
            match subnet
                .filter(|subnet| self.range.net().contains(&subnet.net()) && !self.held.contains_key(&owner))
            {
                Some(subnet) => {
                    self.held.insert(
                        owner,
                        Claim { subnet, announced: announced(), config: id, version: version.index },
                    );
                }
                None => self.invalid.push(id),
            }
        }
        self.names.push(spec.name);
    }

    /// Frees the subnets of nodes that are not `members`, and writes the `wanted` claims. Returns whether it tried
    /// to write. `members` must have been read after the claims, or a new node's subnet would be freed.
    pub async fn reconcile(
        &self,
        engine: &Engine,
        members: &HashMap<NodeName, Vec<IpAddr>>,
        wanted: &BTreeMap<NodeName, Announced>,
    ) -> Result<bool> {
        let mut has_written = false;
        let orphans = self.held.iter().filter(|(owner, _)| !members.contains_key(owner));
        for id in orphans.map(|(_, claim)| &claim.config).chain(&self.invalid) {
            has_written = true;
            let deleted = engine.delete(&format!("/configs/{id}")).await;
            deleted.or_else(|error| if has_status(&error, 404) { Ok(()) } else { Err(error) })?;
        }
        let addresses = members
            .values()
            .flatten()
            .copied()
            .chain(wanted.values().map(|announced| announced.underlay.address));
        let mut free = self.free(addresses.collect());
        for (node, announced) in wanted.iter().filter(|(node, _)| members.contains_key(node)) {
            let (path, subnet) = match self.held.get(node) {
                Some(claim) if claim.announced == Some(*announced) => continue,
                Some(Claim { config, version, subnet, .. }) => {
                    (format!("/configs/{config}/update?version={version}"), Some(*subnet))
                }
                None => ("/configs/create".into(), free.next()),
            };
            let Some(subnet) = subnet else { continue };
            let Underlay { address, mtu, .. } = announced.underlay;
            let mut labels =
                json!({ OWNER: node, RANGE: self.range, ADDRESS: address, MTU: mtu.to_string() });
            if let Some(encryption) = announced.encryption {
                labels[ENCRYPTION] = json!(encryption).to_string().into();
            }
            has_written = true;
            // A config must have data. This is "claim" in base64.
            match engine
                .post(&path, json!({ "Name": name(subnet), "Labels": labels, "Data": "Y2xhaW0=" }))
                .await
            {
                // Another manager claimed the subnet first, most likely for the same node.
                Err(error) if error.is::<Refused>() => tracing::debug!("cannot claim {subnet}: {error}"),
                written => written?,
            }
        }
        Ok(has_written)
    }

    /// The unclaimed subnets. A subnet that contains a node's address is skipped, because using it would cut that
    /// node off.
    fn free(&self, addresses: Vec<IpAddr>) -> impl Iterator<Item = Subnet> {
        let all = (0..self.range.part_count(prefix())).map(|index| self.range.part(prefix(), index));
        all.filter(move |&subnet| {
            !self.names.contains(&name(subnet)) && !addresses.iter().any(|&address| subnet.contains(address))
        })
    }
}

fn prefix() -> u8 {
    Network::node_prefix(Family::V4)
}

fn name(subnet: Subnet) -> String {
    format!("{CLAIM}{}", subnet.net().addr())
}

fn range(text: &str) -> Option<Subnet> {
    let range: Subnet = text.trim().parse().ok()?;
    (range.family() == Family::V4 && range.part_count(prefix()) > 0).then_some(range)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_with_a_nodes_address_in_it_is_never_claimed() {
        let claims = Claims::parse(Vec::new()).unwrap();
        let free = claims.free(vec![[10, 32, 0, 7].into(), [10, 32, 2, 1].into()]);
        assert_eq!(
            Vec::from_iter(free.take(2).map(|subnet| subnet.to_string())),
            ["10.32.1.0/24", "10.32.3.0/24"]
        );
    }

    #[test]
    fn an_invalid_range_is_quoted_in_part() {
        let spec = json!({ "Name": SETTINGS, "Labels": { RANGE: "x".repeat(10_000) } });
        let config = json!({ "ID": "c", "Version": { "Index": 1 }, "CreatedAt": "2026-01-01T00:00:00Z", "Spec": spec });
        let error = Claims::parse(vec![serde_json::from_value(config).unwrap()]).err().unwrap().to_string();
        assert!(error.len() < 200 && error.contains("(10000 bytes)"), "{error}");
    }
}
