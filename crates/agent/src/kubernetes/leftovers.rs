//! The rules that kube-proxy leaves behind.
//!
//! What it translates comes after us, so it shadows nothing that we serve. But its nftables mode also filters before
//! any translation, by the source ranges that it last knew. Those tables are its own, and it writes them anew if it
//! is started again, so they are removed. Its iptables rules are mixed with other programs', and are only named.

use anyhow::Result;
use selvedge_kubernetes::HEALTH_PORT;
use selvedge_model::Protocol;
use selvedge_netlink::{
    listeners::SocketList,
    nftables::{Batch, Ip, Nftables},
    xtables::LegacyTable,
};

const TABLE: &str = "kube-proxy";
/// In the `nat` table of iptables.
const CHAIN: &str = "KUBE-SERVICES";
const METRICS_PORT: u16 = 10249;

/// Returns a warning of what is still there. It does nothing while kube-proxy listens on one of its ports.
pub fn clear(health_port_is_ours: bool) -> Result<Option<String>> {
    let (mut nftables, mut has_chain) = (Nftables::open()?, false);
    for (ip, family) in [(Ip::V4, "ip"), (Ip::V6, "ip6")] {
        if nftables.tables_on(ip)?.iter().any(|table| table == TABLE) && !is_running(health_port_is_ours)? {
            let mut batch = Batch::on(ip, TABLE);
            batch.delete_table();
            nftables.commit(batch)?;
            tracing::info!("removed table {family} {TABLE}, which kube-proxy left behind");
        }
        has_chain = has_chain || nftables.has_chain_on(ip, "nat", CHAIN)? || has_legacy_chain(ip)?;
    }
    let warning = "kube-proxy has left its iptables rules behind, by which a node port or external address \
                   outlives its service; run `kube-proxy --cleanup` on the node, or reboot it";
    Ok((has_chain && !is_running(health_port_is_ours)?).then(|| warning.into()))
}

fn has_legacy_chain(ip: Ip) -> Result<bool> {
    Ok(LegacyTable::read(ip, "nat")?.is_some_and(|table| table.has_chain(CHAIN)))
}

fn is_running(health_port_is_ours: bool) -> Result<bool> {
    let mut ports = SocketList::open()?.listening(Protocol::Tcp.number())?.into_iter().map(|at| at.port());
    Ok(ports.any(|port| port == METRICS_PORT || (port == HEALTH_PORT && !health_port_is_ours)))
}
