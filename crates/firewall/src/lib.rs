//! The host's firewall: other programs' rules in nftables and iptables, and so those of ufw and firewalld too.
//!
//! The [`Reader`] loads the rules into one [`Ruleset`], without taking a lock or starting a process. Evaluating a
//! ruleset does no I/O. An [`InputPolicy`] says which new connections the host accepts, [`cluster_traffic`] finds the
//! chains that drop the cluster's packets, and a [`Path`] says which rule decides on one packet and how to change that.
//! [`bridge_rules`] finds the rules for a bridge's containers that miss the cluster's, and [`per_packet`] those
//! that the fast path would go round. [`nat_exemptions`] are the connections that must not be masqueraded.
//!
//! For a match that cannot be evaluated, such as a rate limit, both results are considered. A packet counts as dropped
//! only if it is dropped in both cases.

pub mod bridge_rules;
pub mod cluster_traffic;
mod commands;
mod diagram;
mod evaluate;
mod field;
mod input;
pub mod kube_proxy;
pub mod nat;
mod nat_exemptions;
mod outcome;
mod path;
pub mod per_packet;
mod port_access;
mod read;
mod ruleset;
#[cfg(test)]
mod tests;
mod text;

pub use crate::{
    field::{Connection, Field, Interval, State},
    input::InputPolicy,
    nat_exemptions::nat_exemptions,
    path::{Packet, Path},
    port_access::{Access, Clients, Entrance},
    read::{Reader, Summary},
    ruleset::{Action, Backend, Base, Chain, ChainRef, Match, PerPacket, Rule, Ruleset, Table, Values},
};

/// The links that Selvedge creates.
#[derive(Clone, Copy, Debug)]
pub struct OwnLinks {
    pub overlay: &'static str,
    /// The name prefix of the workloads' links.
    pub workload_prefix: &'static str,
}
