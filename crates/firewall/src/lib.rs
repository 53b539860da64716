//! The host's firewall: other programs' rules in nftables and iptables, and so those of ufw and firewalld too.
//!
//! The [`Reader`] turns them into one [`Ruleset`], without a lock or another process. From there on nothing does I/O.
//! An [`InputPolicy`] says which new connections the host lets in, [`cluster_traffic`] which chains drop the
//! cluster's packets, and a [`Path`] which rule decides on one packet, and how to change that.
//!
//! A match that cannot be evaluated, such as a rate limit, is taken both ways. A packet counts as dropped only if it
//! is dropped either way.

pub mod cluster_traffic;
mod commands;
mod diagram;
mod evaluate;
mod field;
mod input;
pub mod nat;
mod outcome;
mod path;
mod port_access;
mod read;
mod ruleset;
#[cfg(test)]
mod tests;
mod text;

pub use crate::{
    field::{Connection, Field, Interval, State},
    input::InputPolicy,
    path::{Packet, Path},
    port_access::{Access, Clients, Entrance},
    read::{Reader, Summary},
    ruleset::{Action, Backend, Base, Chain, ChainRef, Match, Rule, Ruleset, Table, Values},
};

/// The links that Selvedge creates.
#[derive(Clone, Copy, Debug)]
pub struct OwnLinks {
    pub overlay: &'static str,
    /// How the names of the workloads' links begin.
    pub workload_prefix: &'static str,
}
