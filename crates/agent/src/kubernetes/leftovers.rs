//! Removes the tables that kube-proxy's nftables mode leaves behind.
//!
//! What kube-proxy translates comes after us, and does no harm. But in that mode it also filters before any
//! translation, by the source ranges that it last knew. It writes its tables anew if it is started again.

use anyhow::Result;
use selvedge_kubernetes::HEALTH_PORT;
use selvedge_model::Protocol;
use selvedge_netlink::{
    listeners::SocketList,
    nftables::{Batch, Ip, Nftables},
};

const TABLE: &str = "kube-proxy";
const METRICS_PORT: u16 = 10249;

/// Does nothing while kube-proxy listens on one of its ports.
pub fn remove(health_port_is_ours: bool) -> Result<()> {
    let mut nftables = Nftables::open()?;
    for (ip, family) in [(Ip::V4, "ip"), (Ip::V6, "ip6")] {
        if nftables.tables_on(ip)?.iter().any(|table| table == TABLE) && !is_running(health_port_is_ours)? {
            let mut batch = Batch::on(ip, TABLE);
            batch.delete_table();
            nftables.commit(batch)?;
            tracing::info!("removed table {family} {TABLE}, which kube-proxy left behind");
        }
    }
    Ok(())
}

fn is_running(health_port_is_ours: bool) -> Result<bool> {
    let mut ports = SocketList::open()?.listening(Protocol::Tcp.number())?.into_iter().map(|at| at.port());
    Ok(ports.any(|port| port == METRICS_PORT || (port == HEALTH_PORT && !health_port_is_ours)))
}
