//! Finds and removes the rules that kube-proxy leaves behind.
//!
//! Its DNAT rules come after ours, so they shadow nothing that we serve. But a node port or an external address would
//! outlive its service, and lead to whoever has its old endpoints' addresses by then. Its nftables mode also filters before
//! any translation, by the source ranges that it last knew. So its tables are removed, and in iptables the chain that leads
//! to all its translations is emptied. It writes both anew if it is started again.

use std::net::IpAddr;

use anyhow::Result;
use selvedge_model::Protocol;
use selvedge_netlink::{
    listeners::SocketList,
    nftables::{Batch, Ip, Nftables},
};

use crate::nat::NatChain;

const HEALTH_PORT: u16 = 10256;
const TABLE: &str = "kube-proxy";
/// In the `nat` table of iptables.
const CHAIN: &str = "KUBE-SERVICES";
const METRICS_PORT: u16 = 10249;

/// Something that kube-proxy writes, and that outlives it.
#[derive(Clone, Copy, PartialEq)]
pub enum KubeProxyRules {
    /// The table of its nftables mode.
    Table(Ip),
    /// A chain of its iptables mode.
    Chain { ip: Ip, is_legacy: bool },
}

impl KubeProxyRules {
    pub fn find() -> Result<Vec<Self>> {
        let mut nftables = Nftables::open()?;
        let mut found = Vec::from_iter(NatChain::find("nat", CHAIN, false)?.iter().map(Self::of));
        for ip in [Ip::V4, Ip::V6] {
            found.extend(
                nftables.tables_on(ip)?.iter().any(|table| table == TABLE).then_some(Self::Table(ip)),
            );
        }
        Ok(found)
    }

    /// The command that shows it, and what to look for there.
    pub fn evidence(self) -> (String, String) {
        match self {
            Self::Table(ip) => ("nft list tables".into(), format!("table {} {TABLE}", family(ip))),
            Self::Chain { ip, .. } => {
                (format!("{}tables-save", family(ip)), format!("chain {CHAIN} in table nat"))
            }
        }
    }

    /// The command that does what [`remove_leftovers`] does.
    pub fn command_to_remove(self) -> String {
        match self {
            Self::Table(ip) => format!("nft delete table {} {TABLE}", family(ip)),
            Self::Chain { ip, is_legacy: true } => {
                format!("{}tables-legacy -w -t nat -F {CHAIN}", family(ip))
            }
            Self::Chain { ip, is_legacy: false } => format!("{}tables-nft -t nat -F {CHAIN}", family(ip)),
        }
    }

    fn of(chain: &NatChain) -> Self {
        Self::Chain { ip: chain.ip, is_legacy: chain.is_legacy() }
    }
}

fn family(ip: Ip) -> &'static str {
    if ip == Ip::V4 { "ip" } else { "ip6" }
}

/// Does nothing while kube-proxy listens on one of its ports.
pub fn remove_leftovers(health_port_is_ours: bool) -> Result<()> {
    if is_running(health_port_is_ours)? {
        return Ok(());
    }
    let (mut nftables, mut removed) = (Nftables::open()?, Vec::new());
    for ip in [Ip::V4, Ip::V6] {
        if nftables.tables_on(ip)?.iter().any(|table| table == TABLE) {
            let mut batch = Batch::on(ip, TABLE);
            batch.delete_table();
            nftables.commit(batch)?;
            removed.push(KubeProxyRules::Table(ip).evidence().1);
        }
    }
    for chain in NatChain::find("nat", CHAIN, false)? {
        removed.push(format!("the rules of {}", KubeProxyRules::of(&chain).evidence().1));
        chain.delete(|_| true)?;
    }
    for what in removed {
        tracing::info!("removed {what}, which kube-proxy left behind");
    }
    Ok(())
}

/// Deletes only the DNAT rules that lead to the selected addresses, and returns their number. Does nothing while kube-proxy
/// listens on one of its ports.
pub fn remove_dnat_to(is_selected: impl Fn(IpAddr) -> bool) -> Result<usize> {
    if is_running(false)? {
        return Ok(0);
    }
    let chains = NatChain::find("nat", CHAIN, true)?.into_iter().chain(NatChain::find_table(TABLE)?);
    chains.map(|chain| chain.delete(|rule| rule.dnat_to.is_some_and(&is_selected))).sum()
}

/// kube-proxy runs as root. Another user's listener does not count, or anyone could keep the stale rules in place.
fn is_running(health_port_is_ours: bool) -> Result<bool> {
    let listeners = SocketList::open()?.listeners(Protocol::Tcp.number())?;
    let mut ports =
        listeners.iter().filter(|listener| listener.uid == 0).map(|listener| listener.address.port());
    Ok(ports.any(|port| port == METRICS_PORT || (port == HEALTH_PORT && !health_port_is_ours)))
}
