//! What a host had closed stays closed.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
