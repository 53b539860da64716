//! Chooses one owner for each key, with the same result on every node and for every order of arrival.

use std::{collections::HashMap, hash::Hash, time::SystemTime};

use serde::{Deserialize, Serialize};

/// Milliseconds since 1970. Used to decide which of two objects is older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(pub u64);

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64))
    }
}

/// The claim that sorts first owns a key. The other claims are kept, so that the next takes over when the owner
/// releases it.
#[derive(Debug)]
pub(crate) struct Owners<Key, Claim> {
    /// Each list is sorted and not empty.
    claims: HashMap<Key, Vec<Claim>>,
}

impl<Key, Claim> Default for Owners<Key, Claim> {
    fn default() -> Self {
        Self { claims: HashMap::new() }
    }
}

impl<Key: Hash + Eq, Claim: Ord> Owners<Key, Claim> {
    pub fn claim(&mut self, key: Key, claim: Claim) {
        let claims = self.claims.entry(key).or_insert_with(|| Vec::with_capacity(1));
        if let Err(index) = claims.binary_search(&claim) {
            claims.insert(index, claim);
        }
    }

    pub fn release(&mut self, key: &Key, claim: &Claim) {
        if let Some(claims) = self.claims.get_mut(key) {
            if let Ok(index) = claims.binary_search(claim) {
                claims.remove(index);
            }
            if claims.is_empty() {
                self.claims.remove(key);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    pub fn all(&self) -> impl Iterator<Item = (&Key, &Claim)> {
        self.claims.iter().flat_map(|(key, claims)| claims.iter().map(move |claim| (key, claim)))
    }

    /// The claims to `key`, starting with the owner's.
    pub fn claims(&self, key: &Key) -> &[Claim] {
        self.claims.get(key).map_or(&[], Vec::as_slice)
    }
}
