//! The sizes that Selvedge is built for. Beyond them it refuses, and says which one was passed.

pub const NODES: usize = 5_000;
pub const SERVICES: usize = 100_000;
pub const BACKENDS: usize = 1_000_000;
pub const BACKENDS_PER_SERVICE: usize = 65_535;

/// Frontends times backends of one service. A wide port range multiplies the work that every backend
/// causes, and one service must not be able to exhaust a node's memory for all the others.
pub const PATHS_PER_SERVICE: usize = 2_000_000;

/// Of one node. Further ones are left out.
pub const ALIASES: usize = 32;

pub const INPUT_BYTES: usize = 64 << 20;
