//! Swarm knows its nodes by ids, and people know them by their host names.

use std::collections::{BTreeMap, HashMap};

use selvedge_model::NodeName;
use serde::{Deserialize, Serialize};

/// What to show for each node's id. It is empty where nodes have names of their own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hostnames(pub BTreeMap<NodeName, String>);

impl Hostnames {
    pub fn of<'a>(&'a self, node: &'a NodeName) -> &'a str {
        self.0.get(node).map_or(node.as_str(), String::as_str)
    }

    /// Replaces the ids in a message. They are random, so no other word equals one.
    pub fn show(&self, text: &str) -> String {
        let is_separator = |character: char| !character.is_ascii_alphanumeric();
        let show_piece = |piece: &str| {
            let word = piece.trim_end_matches(is_separator);
            [self.of(&NodeName::new(word)), &piece[word.len()..]].concat()
        };
        text.split_inclusive(is_separator).map(show_piece).collect()
    }
}

/// Nodes that share a host name also get the start of their ids.
impl<'a> FromIterator<(&'a NodeName, &'a str)> for Hostnames {
    fn from_iter<I: IntoIterator<Item = (&'a NodeName, &'a str)>>(nodes: I) -> Self {
        let mut by_hostname = HashMap::<_, Vec<_>>::new();
        for (id, hostname) in nodes.into_iter().filter(|(_, hostname)| !hostname.is_empty()) {
            by_hostname.entry(hostname).or_default().push(id);
        }
        let named = by_hostname.iter().flat_map(|(&hostname, ids)| {
            ids.iter().map(move |&id| {
                (id.clone(), if ids.len() > 1 { format!("{hostname}.{id:.6}") } else { hostname.into() })
            })
        });
        Self(named.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_ids_are_replaced_and_namesakes_stay_apart() {
        let ids = ["k3j2h1aaaa", "p0q9r8bbbb", "z7y6x5cccc"].map(NodeName::new);
        let hostnames = Hostnames::from_iter(ids.iter().zip(["web1", "ubuntu", "ubuntu"]));
        assert_eq!(
            hostnames.show("node \"k3j2h1aaaa\" ↔ p0q9r8bbbb, xk3j2h1aaaa, z7y6x5cccc"),
            "node \"web1\" ↔ ubuntu.p0q9r8, xk3j2h1aaaa, ubuntu.z7y6x5"
        );
    }
}
