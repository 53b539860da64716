//! One owner for each key, chosen the same way on every node and in every order of arrival.

use std::{collections::HashMap, hash::Hash, time::SystemTime};

use serde::{Deserialize, Serialize};

/// Milliseconds since 1970. It only ever decides which of two objects is the older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(pub u64);

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64))
    }
}

/// The least claim to a key owns it. The others are kept, so that the next takes over when it goes.
#[derive(Debug)]
pub(crate) struct Owners<Key, Claim> {
    /// Sorted, and never empty.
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
        if let Err(place) = claims.binary_search(&claim) {
            claims.insert(place, claim);
        }
    }

    pub fn release(&mut self, key: &Key, claim: &Claim) {
        if let Some(claims) = self.claims.get_mut(key) {
            if let Ok(place) = claims.binary_search(claim) {
                claims.remove(place);
            }
            if claims.is_empty() {
                self.claims.remove(key);
            }
        }
    }

    pub fn all(&self) -> impl Iterator<Item = (&Key, &Claim)> {
        self.claims.iter().flat_map(|(key, claims)| claims.iter().map(move |claim| (key, claim)))
    }

    /// The owner first.
    pub fn claims(&self, key: &Key) -> &[Claim] {
        self.claims.get(key).map_or(&[], Vec::as_slice)
    }
}
