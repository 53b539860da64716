//! Published ports obey the host's input firewall.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
