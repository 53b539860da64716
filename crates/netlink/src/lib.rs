//! Typed netlink: nftables, links and routes, WireGuard, conntrack, and the list of listening sockets.
//!
//! Everything is synchronous, because the kernel has done the work by the time `send` returns. A socket stays in the
//! network namespace that it was opened in. Nothing here knows of services.

mod attribute;
pub mod conntrack;
#[cfg(test)]
mod fuzz;
pub mod ipset;
pub mod listeners;
pub mod namespace;
pub mod nflog;
pub mod nftables;
pub mod ping;
pub mod route;
mod socket;
pub mod sysctl;
pub mod wireguard;
pub mod xtables;

pub use socket::{Error, Result};

/// The kernel modules that these messages need. The kernel may refuse to load them on behalf of a user namespace.
pub const MODULES: &str = "veth vxlan nf_conntrack_netlink nft_chain_nat nft_ct nft_fib_inet nft_limit nft_masq nft_nat \
    nft_numgen nft_reject_inet tcp_diag udp_diag sch_ingress cls_bpf";
