//! Ports and addresses stay with their owners.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
