//! The flags of an agent on a Swarm.

use std::{path::PathBuf, time::Duration};

pub struct Config {
    /// dockerd's.
    pub socket: PathBuf,
    pub exec_root: PathBuf,
    /// Whether to take ports over even where a firewall rule conflicts with that.
    pub trusts_firewall: bool,
    /// How long the kernel keeps taking new connections after the last message from a manager.
    pub lease: Duration,
}
