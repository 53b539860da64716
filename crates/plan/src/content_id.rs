//! Identifies a large value by its contents, so that equal values can share one object in the kernel.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
};

/// The same for equal values, within one process. The hash key is secret, so nobody can craft a value that has the id of
/// another.
pub fn content_id(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}
