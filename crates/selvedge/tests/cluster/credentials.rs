//! Tokens and keys: how long they last, and how they are replaced.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
