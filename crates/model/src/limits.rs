//! The sizes that Selvedge is built for. Beyond them it refuses, and says which one was passed.

pub const NODES: usize = 5_000;
pub const SERVICES: usize = 100_000;
pub const BACKENDS: usize = 1_000_000;
pub const BACKENDS_PER_SERVICE: usize = 65_535;

/// Of all services together. Every node holds every frontend, and an agent needs about 1 KiB for each. The most
/// services that a cluster can have take 400,000 with one published port in two families.
pub const FRONTENDS: usize = 800_000;

/// Of a service that is not the administrator's: one from a container's labels, or a Kubernetes Service.
pub const FRONTENDS_PER_DECLARATION: usize = 150_000;

/// Frontends times backends, summed over all services. Each is an element of a map in every node's kernel.
pub const PATHS: usize = 5_000_000;

/// Frontends times backends of one service. A wide port range multiplies the work that every backend
/// causes, and one service must not be able to exhaust a node's memory for all the others.
pub const PATHS_PER_SERVICE: usize = 2_000_000;

/// Of all services together.
pub const SOURCE_RANGES: usize = 1_000_000;
pub const SOURCE_RANGES_PER_SERVICE: usize = 65_535;

/// Of one node. Further ones are left out.
pub const ALIASES: usize = 32;

pub const INPUT_BYTES: usize = 64 << 20;
