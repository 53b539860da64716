//! The sizes that Selvedge is built for. Input that exceeds one is refused with an error that names the limit.

pub const NODES: usize = 5_000;
pub const SERVICES: usize = 100_000;
pub const BACKENDS: usize = 1_000_000;
pub const BACKENDS_PER_SERVICE: usize = 65_535;

/// Frontends of all services together. Every node holds every frontend, and an agent needs about 1 KiB for each. The
/// maximum number of services, each with one published port in two families, needs 400,000.
pub const FRONTENDS: usize = 800_000;

/// Frontends of one service that an administrator did not declare: one from a container's labels, a Kubernetes
/// Service or a Swarm service.
pub const FRONTENDS_PER_DECLARATION: usize = 150_000;

/// Frontends times backends, summed over all services. Each is an element of a map in every node's kernel.
pub const PATHS: usize = 5_000_000;

/// Frontends times backends of one service. A wide port range multiplies the work that every backend
/// causes, and one service must not be able to exhaust a node's memory for all the others.
pub const PATHS_PER_SERVICE: usize = 2_000_000;

/// Source ranges of all services together.
pub const SOURCE_RANGES: usize = 1_000_000;
pub const SOURCE_RANGES_PER_SERVICE: usize = 65_535;

/// The items of `allow_from` and `allow_to`, of all services together.
pub const ALLOWED_PEERS: usize = 1_000_000;
pub const ALLOWED_PEERS_PER_SERVICE: usize = 4_096;
/// The items of one container's label. Every replica's record has a copy, and is sent to every node.
pub const ALLOWED_PEERS_PER_LABEL: usize = 256;

/// Host ports of one workload, counted once for each protocol and address. Each is a frontend in up to two families.
pub const HOST_PORTS_PER_WORKLOAD: usize = FRONTENDS_PER_DECLARATION / 2;
/// Host ports of all workloads on one node. This is enough for every port number in every protocol.
pub const HOST_PORTS_PER_NODE: usize = 200_000;

/// The size of one network policy, counting both directions.
pub const RULES_PER_POLICY: usize = 4_096;
pub const PORTS_PER_POLICY: usize = 4_096;
pub const SELECTOR_TERMS_PER_POLICY: usize = 4_096;
pub const RANGES_PER_POLICY: usize = 65_535;

/// The set elements that all policies together may need on one node. Each takes about 150 bytes, in the agent and the
/// kernel together.
pub const POLICY_ELEMENTS_PER_NODE: usize = 2_000_000;

/// Additional addresses of one node. Any beyond this number are ignored.
pub const ALIASES: usize = 32;

pub const INPUT_BYTES: usize = 64 << 20;
