//! Typed netlink: nftables, links and routes, conntrack, and the list of listening sockets.
//!
//! Everything is synchronous, as the kernel is: it has done the work by the time `send` returns. A socket
//! belongs for good to the network namespace that it was opened in. Nothing here knows of services.

mod attribute;
pub mod conntrack;
#[cfg(test)]
mod fuzz;
pub mod ipset;
pub mod listeners;
pub mod namespace;
pub mod nftables;
pub mod ping;
pub mod route;
mod socket;
pub mod sysctl;
pub mod xtables;

pub use socket::{Error, Result};

/// What the kernel loads for these messages. In a user namespace it may refuse to.
pub const MODULES: &str = "veth vxlan nf_conntrack_netlink nft_chain_nat nft_ct nft_fib_inet nft_masq nft_nat nft_numgen nft_reject_inet";
