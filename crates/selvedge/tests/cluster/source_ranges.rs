//! Source ranges hold for every client.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
