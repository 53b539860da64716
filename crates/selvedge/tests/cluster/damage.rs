//! Stores and backups that are lost or damaged.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
