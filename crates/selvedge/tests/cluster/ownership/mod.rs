//! Ports and addresses stay with their owners, and the files that record the owners stay up to date.

pub mod addresses;
mod full_disk;
pub mod ports;

use crate::Test;

pub fn tests() -> Vec<Test> {
    [ports::tests(), addresses::tests(), full_disk::tests()].into_iter().flatten().collect()
}
