//! Hosts whose links, addresses and routes are unusual, or change.

mod links;
mod path_mtu;
mod routing;

use anyhow::Result;
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::Protocol::Tcp;

use crate::{
    Test,
    bed::{Caller, NO_REPLY_TIMEOUT},
};

pub fn tests() -> Vec<Test> {
    [links::tests(), path_mtu::tests(), routing::tests()].into_iter().flatten().collect()
}

/// Waits until `from` reaches each address of `to`.
pub fn await_path(from: &impl Caller, to: &Workload) -> Result<()> {
    to.addresses.iter().try_for_each(|&address| {
        let call = || selvedge_lab::call(Tcp, (address, 80).into(), NO_REPLY_TIMEOUT);
        eventually(|| Ok(from.netns().enter(call)?)).map(drop)
    })
}

pub const PUBLIC: &str = "198.18.9.9";

/// Moves a host behind `router`, which translates between the host's new private address and [`PUBLIC`].
pub fn put_behind_nat(host: &Host, router: &Host) -> Result<()> {
    let private = host.namespace.path().display();
    router.shell(&format!(
        "ip link add inside type veth peer name private netns {private}
         ip address add 192.168.7.1/24 dev inside; ip link set inside up; ip address add {PUBLIC}/16 dev eth0
         echo 1 >/proc/sys/net/ipv4/ip_forward
         nft 'add table ip cloud
              add chain ip cloud in {{ type nat hook prerouting priority dstnat; }}
              add chain ip cloud out {{ type nat hook postrouting priority srcnat; }}
              add rule ip cloud in ip daddr {PUBLIC} dnat to 192.168.7.2
              add rule ip cloud out iifname inside snat to {PUBLIC}'"
    ))?;
    let set_up = "ip address add 192.168.7.2/24 dev private; ip link set private up";
    host.shell(&format!("ip link del eth0; {set_up}; ip route add default via 192.168.7.1")).map(drop)
}

/// Replaces a host's IPv4 address, and keeps its default route if it has one.
pub fn renumber(host: &Host, address: &str) -> Result<()> {
    let change = format!("ip -4 address flush dev eth0; ip address add {address}/16 dev eth0");
    host.shell(&format!("route=$(ip route show default); {change}; [ -z \"$route\" ] || ip route add $route"))
        .map(drop)
}

/// Moves a host's IPv4 address to a bridge over `eth0`, which stands in for a bond or a VLAN.
pub fn add_bond(host: &Host) -> Result<()> {
    let address = host.addresses[0];
    host.shell(&format!(
        "ip -4 address flush dev eth0; ip link add bond0 type bridge; ip link set eth0 master bond0
         ip link set bond0 address $(ip -br link show eth0 | awk '{{ print $3 }}') up; ip address add {address}/16 dev bond0"
    ))
    .map(drop)
}
