//! Keeps nodes' subnets in Swarm's own store. Each is a config whose name is the subnet's, and Swarm lets a name be
//! taken only once.

use std::collections::HashMap;

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_model::{Family, Network, NodeName, Subnet};
use serde_json::json;

use crate::{
    Engine,
    engine::{filtered, has_status},
    objects::{Identified, Labels, ours},
    records::Id,
};

/// Its labels are the cluster's settings.
const SETTINGS: &str = "selvedge";
const RANGE: &str = "selvedge.range";
const CLAIM: &str = "selvedge-subnet-";
const OWNER: &str = "selvedge.node";

pub struct Claims {
    pub range: Subnet,
    pub defaults: Labels,
    pub subnets: HashMap<NodeName, Subnet>,
    /// Every claim's config, with its owner if it is that node's one subnet.
    configs: Vec<(Id, Option<NodeName>)>,
    names: Vec<String>,
}

impl Claims {
    pub async fn read(engine: &Engine) -> Result<Self> {
        let mut configs: Vec<Identified> =
            engine.get(&filtered("/configs", json!({ "name": [SETTINGS] }))).await?;
        configs.sort_by_key(|config| config.version.index);
        let settings = configs.iter().find(|config| config.spec.name == SETTINGS);
        let mut defaults = ours(settings.map(|config| config.spec.labels.clone()).unwrap_or_default());
        let range = defaults.remove(RANGE).map_or(
            Ok(IpNet::new_assert([10, 32, 0, 0].into(), 12).into()),
            |text| {
                let is_usable =
                    |range: &Subnet| range.family() == Family::V4 && range.part_count(prefix()) > 0;
                let range = text.trim().parse().ok().filter(is_usable);
                range.with_context(|| {
                    format!("{RANGE} of config {SETTINGS:?} is {text:?}, not an IPv4 range of /24 or more")
                })
            },
        )?;
        let (subnets, names) = Default::default();
        let mut claims = Self { range, defaults, subnets, configs: Vec::new(), names };
        for Identified { id, spec, .. } in configs {
            let Some((first, owner)) = spec.name.strip_prefix(CLAIM).zip(spec.labels.get(OWNER)) else {
                continue;
            };
            let (owner, subnet) =
                (NodeName::new(owner.as_str()), format!("{first}/{}", prefix()).parse::<Subnet>().ok());
            let subnet =
                subnet.filter(|it| range.net().contains(&it.net()) && !claims.subnets.contains_key(&owner));
            claims.subnets.extend(subnet.map(|subnet| (owner.clone(), subnet)));
            claims.configs.push((id, subnet.map(|_| owner)));
            claims.names.push(spec.name);
        }
        Ok(claims)
    }

    /// Frees the subnets of nodes that are no members, and claims one for each that `wants` it. Tells whether it
    /// tried to write. The members must have been read after the claims, or a new node's would be freed.
    pub async fn settle(
        &self,
        engine: &Engine,
        is_member: impl Fn(&NodeName) -> bool,
        wants: Vec<NodeName>,
    ) -> Result<bool> {
        let mut has_written = false;
        for (id, _) in self.configs.iter().filter(|(_, owner)| !owner.as_ref().is_some_and(&is_member)) {
            has_written = true;
            unless(404, engine.delete(&format!("/configs/{id}")).await)?;
        }
        let name = |index| format!("{CLAIM}{}", self.range.part(prefix(), index).net().addr());
        let free = (0..self.range.part_count(prefix())).map(name).filter(|name| !self.names.contains(name));
        for (node, name) in wants.iter().filter(|node| !self.subnets.contains_key(node)).zip(free) {
            has_written = true;
            // A config must have data. This is "claim".
            let config = json!({ "Name": name, "Labels": { OWNER: node }, "Data": "Y2xhaW0=" });
            // Another manager was first, most likely for the same node.
            unless(409, engine.post("/configs/create", config).await)?;
        }
        Ok(has_written)
    }
}

fn prefix() -> u8 {
    Network::node_prefix(Family::V4)
}

fn unless(harmless: u16, result: Result<()>) -> Result<()> {
    result.or_else(|error| if has_status(&error, harmless) { Ok(()) } else { Err(error) })
}
