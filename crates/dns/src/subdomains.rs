//! Finds the empty non-terminals: names that have no records, but have names beneath them.
//!
//! Such a name must not get NXDOMAIN, from which a resolver concludes that nothing beneath it exists either (RFC 8020).

use std::collections::{BTreeMap, HashMap};

use crate::visibility::View;

/// How many names beneath a domain are tested for one that the client can see.
const MAX_TESTED: usize = 256;

/// For each domain, the names beneath it, each with the number of its users. No map is empty, and no number is zero.
#[derive(Default)]
pub struct Subdomains(HashMap<String, BTreeMap<String, usize>>);

impl Subdomains {
    /// Adds or removes one user of a name.
    pub fn count(&mut self, name: &str, is_added: bool) {
        for domain in name.match_indices('.').map(|(dot, _)| &name[dot + 1..]) {
            let names = self.0.entry(domain.into()).or_default();
            let users = names.entry(name.into()).or_default();
            *users = if is_added { *users + 1 } else { users.saturating_sub(1) };
            if *users == 0 && names.remove(name).is_some() && names.is_empty() {
                self.0.remove(domain);
            }
        }
    }

    fn of(&self, domain: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.0.get(domain).into_iter().flat_map(BTreeMap::keys).map(String::as_str)
    }
}

impl View<'_> {
    /// Whether the client can resolve any name that ends in `.domain`. Among very many, it is assumed that it can.
    pub fn has_names_beneath(&self, domain: &str) -> bool {
        let subdomains = &self.directory.subdomains;
        let in_project = self.project.into_iter().flat_map(|project| {
            let full_names = subdomains.of(&format!("{domain}.{project}"));
            full_names.map(move |full| &full[..full.len() - project.len() - 1])
        });
        let mut names = subdomains.of(domain).chain(in_project);
        self.named_networks().any(|network| network.as_str().eq_ignore_ascii_case(domain))
            || names.by_ref().take(MAX_TESTED).any(|name| self.targets(name).next().is_some())
            || names.next().is_some()
    }
}
