//! What a source of cluster state asks of the planner and the data plane.
//!
//! Code below the sources does not know where the state comes from. It tests the one capability that it needs.

/// Independent properties of a [`Network`](crate::Network). Each source lists its own, on top of [`NONE`](Self::NONE).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Selvedge carries the traffic between the nodes' subnets. Without this, it only balances services.
    pub overlay: bool,
    /// A node whose address or subnet is unusable still serves services, without the overlay. Its processes may need
    /// those services to correct the node.
    pub overlay_is_optional: bool,
    /// The overlay joins only the nodes, not their workloads. Packets for the nodes' subnets must arrive through the
    /// tunnel, and the overlay's probes are answered only there.
    pub overlay_joins_nodes_only: bool,
    /// Another pod network may have routes to the peers' subnets. Selvedge takes each peer over from it without
    /// changing those routes.
    pub coexists_with_pod_network: bool,
    /// No other software uses or routes the cluster's ranges, so packets from outside that claim or target those
    /// addresses are dropped.
    pub exclusive_ranges: bool,
    /// Selvedge allocates the subnets and virtual addresses. The network then has one workload range and one service
    /// range for each address family, IPv4 first, and each node has one subnet for each family.
    pub allocates_addresses: bool,
    /// Another load balancer works beneath ours. New connections fall back to it when the agent stops renewing its
    /// lease.
    pub lease: bool,
    /// Every frontend has port 0 and matches all ports of its address. Connections keep their destination port.
    pub any_port_frontends: bool,
    /// The network namespace exists only to balance connections. It has no workloads, and its sysctls need not be
    /// restored.
    pub dedicated_namespace: bool,
    /// The frontends' addresses are assigned to the namespace for the length of the lease, so that it answers ARP for
    /// them.
    pub assigns_frontend_addresses: bool,
    /// TCP's MSS is clamped on the way into the tunnel, because the workloads do not know the overlay's MTU.
    pub clamps_mss: bool,
    /// IPv6 frontends are planned even without IPv6 ranges, so that IPv6 clients are refused at once and fall back to
    /// IPv4.
    pub always_plans_ipv6: bool,
    /// The agents serve DNS at the first address of each service range.
    pub name_servers: bool,
    /// Published ports drop what the host's input firewall would drop.
    pub obeys_input_firewall: bool,
    /// A workload that calls another node's port whose outside clients get only that node's backends keeps its address.
    /// The call goes to that node's gateway address, and so through the overlay.
    pub relays_to_local_ports: bool,
    /// The conntrack table is enlarged to the size that kube-proxy would give it.
    pub enlarges_conntrack: bool,
    /// A connection that policy denies is logged and counted, and then let through.
    pub policy_only_logs: bool,
    /// All traffic with other nodes is encrypted.
    pub encrypts: bool,
    /// The VNI of another overlay that would otherwise carry the same traffic in the clear. Its packets are dropped.
    pub closed_vni: Option<u32>,
}

impl Capabilities {
    pub const NONE: Self = Self {
        overlay: false,
        overlay_is_optional: false,
        overlay_joins_nodes_only: false,
        coexists_with_pod_network: false,
        exclusive_ranges: false,
        allocates_addresses: false,
        lease: false,
        any_port_frontends: false,
        dedicated_namespace: false,
        assigns_frontend_addresses: false,
        clamps_mss: false,
        always_plans_ipv6: false,
        name_servers: false,
        obeys_input_firewall: false,
        relays_to_local_ports: false,
        enlarges_conntrack: false,
        policy_only_logs: false,
        encrypts: false,
        closed_vni: None,
    };

    /// The port of the frontend that a connection to `port` matches.
    pub fn frontend_port(self, port: u16) -> u16 {
        if self.any_port_frontends { 0 } else { port }
    }
}

/// The capabilities of a network that Selvedge manages entirely, and so of one that is read from a store or a server.
impl Default for Capabilities {
    fn default() -> Self {
        Self {
            overlay: true,
            exclusive_ranges: true,
            allocates_addresses: true,
            name_servers: true,
            obeys_input_firewall: true,
            ..Self::NONE
        }
    }
}
