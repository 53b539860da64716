//! Declarations that conflict, are blank, or are too large.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
