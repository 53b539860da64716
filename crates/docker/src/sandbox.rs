//! The names of the network namespaces in which dockerd load-balances a Swarm's services.

/// The namespace that balances published ports.
pub const INGRESS: &str = "ingress_sbox";
/// The prefix of the namespaces that balance virtual addresses. There is one for each overlay network.
pub const BALANCER_PREFIX: &str = "lb_";

pub fn balancer(network_id: &str) -> String {
    format!("{BALANCER_PREFIX}{}", network_id.get(..9).unwrap_or(network_id))
}
