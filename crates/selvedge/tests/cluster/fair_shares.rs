//! No client of a listener can starve another.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
