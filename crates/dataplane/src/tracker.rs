//! Tracks the wanted state against the written state, for any kind of kernel object.

use std::{collections::HashMap, fmt::Display, hash::Hash};

#[derive(Debug)]
pub struct Tracker<K, V> {
    /// What the kernel is believed to hold.
    written: HashMap<K, V>,
    /// The wanted value of each key for which it differs from `written`. None means that the key must be deleted.
    pending: HashMap<K, Option<V>>,
}

impl<K, V> Default for Tracker<K, V> {
    fn default() -> Self {
        Self { written: HashMap::new(), pending: HashMap::new() }
    }
}

impl<K: Clone + Hash + Eq, V: PartialEq> Tracker<K, V> {
    pub fn written(&self) -> &HashMap<K, V> {
        &self.written
    }

    pub fn want(&mut self, key: K, value: Option<V>) {
        if self.written.get(&key) == value.as_ref() {
            self.pending.remove(&key);
        } else {
            self.pending.insert(key, value);
        }
    }

    /// Replaces the written state with what was `found` in the kernel, and marks all of it as unwanted. Returns the
    /// number of written keys that were missing or different. Pending keys are not counted, because a write that seemed
    /// to fail may have taken effect.
    pub fn reset(&mut self, found: impl IntoIterator<Item = (K, V)>) -> usize {
        let believed = std::mem::replace(&mut self.written, found.into_iter().collect());
        let unwanted = self.written.keys().map(|key| (key.clone(), None)).collect();
        let unsure = std::mem::replace(&mut self.pending, unwanted);
        let sure = believed.iter().filter(|(key, _)| !unsure.contains_key(key));
        sure.filter(|&(key, value)| self.written.get(key) != Some(value)).count()
    }

    /// Each key that differs, with its written and its wanted value.
    pub fn pending(&self) -> impl Iterator<Item = (&K, Option<&V>, Option<&V>)> {
        self.pending.iter().map(|(key, wanted)| (key, self.written.get(key), wanted.as_ref()))
    }

    /// Writes every pending difference, and returns the error of each key that failed and so stays pending.
    pub fn write_all<E: Display>(
        &mut self,
        mut write: impl FnMut(&K, Option<&V>) -> Result<(), E>,
    ) -> HashMap<K, String> {
        let mut failed = HashMap::new();
        self.flush(|key, value| {
            write(key, value).map_err(|error| failed.insert(key.clone(), error.to_string())).is_ok()
        });
        failed
    }

    /// Passes each pending difference to `write`, and records it as written if that returns true. The others stay
    /// pending.
    pub fn flush(&mut self, mut write: impl FnMut(&K, Option<&V>) -> bool) {
        // Taking the map frees the capacity left by a bulk load, which every later pass would otherwise have to scan.
        for (key, wanted) in std::mem::take(&mut self.pending) {
            match (write(&key, wanted.as_ref()), wanted) {
                (true, Some(value)) => _ = self.written.insert(key, value),
                (true, None) => _ = self.written.remove(&key),
                (false, wanted) => _ = self.pending.insert(key, wanted),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection, option, prelude::*};

    use super::*;

    #[test]
    fn a_lost_acknowledgement_is_not_another_programs_change() {
        let mut tracker = Tracker::default();
        tracker.reset([("rewritten", 1), ("removed by another", 1), ("untouched", 1)]);
        tracker.want("rewritten", Some(2));
        tracker.want("removed by another", Some(1));
        tracker.want("untouched", Some(1));
        tracker.flush(|_, _| false);
        assert_eq!(tracker.reset([("rewritten", 2), ("untouched", 1)]), 1);
    }

    proptest! {
        #[test]
        fn any_kernel_converges_despite_failed_writes(
            mut kernel in collection::hash_map(0..8u8, 0..3u8, 0..8),
            steps in collection::vec((0..8u8, option::of(0..3u8), any::<u8>()), 0..40),
        ) {
            let mut tracker = Tracker::default();
            tracker.reset(kernel.clone());
            let mut wanted = HashMap::new();
            for (key, value, failing) in steps.into_iter().chain([(0, None, 0)]) {
                tracker.want(key, value);
                match value {
                    Some(value) => wanted.insert(key, value),
                    None => wanted.remove(&key),
                };
                tracker.flush(|&key, value| {
                    assert_ne!(kernel.get(&key), value, "a write that changes nothing");
                    let works = failing & 1 << key == 0;
                    match value.filter(|_| works) {
                        Some(&value) => kernel.insert(key, value),
                        None if works => kernel.remove(&key),
                        None => None,
                    };
                    works
                });
            }
            prop_assert_eq!(kernel, wanted);
            prop_assert_eq!(tracker.pending().count(), 0);
        }
    }
}
