//! NAT rules left by a previous network never send traffic to Selvedge's workloads.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, Responder, eventually};
use selvedge_model::Protocol::Tcp;
use serde_json::json;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, Setup, as_user},
};

pub fn tests() -> Vec<Test> {
    crate::list![with &["root", "iptables-legacy", "iptables-nft", "nft", "/usr/lib/cni/portmap"];
        in_iptables_legacy,
        in_iptables_nft,
    ]
}

fn in_iptables_legacy(env: TestEnv) -> Result<()> {
    only_stale_rules_are_deleted(env, "legacy")
}

fn in_iptables_nft(env: TestEnv) -> Result<()> {
    only_stale_rules_are_deleted(env, "nft")
}

/// Runs a shell line with this backend of iptables.
fn with_iptables(node: &Host, kind: &str, line: &str) -> Result<String> {
    let (programs, lock) = (node.path("iptables"), node.path("xtables.lock"));
    node.shell(&format!(
        "mkdir -p {0}; for name in iptables ip6tables; do ln -sf $(command -v xtables-{kind}-multi) {0}/$name; done
         export PATH={0}:$PATH XTABLES_LOCKFILE={1}; {line}",
        programs.display(),
        lock.display()
    ))
}

/// Runs the real portmap plugin, to map a port of the node to port 80 of these addresses.
fn portmap(node: &Host, kind: &str, container: &str, port: u16, addresses: &[IpAddr]) -> Result<()> {
    let ips =
        Vec::from_iter(addresses.iter().map(|&address| json!({ "address": ipnet::IpNet::from(address) })));
    let configuration = json!({
        "cniVersion": "1.0.0",
        "name": "cbr0",
        "type": "portmap",
        "snat": false,
        "runtimeConfig": { "portMappings": [{ "hostPort": port, "containerPort": 80, "protocol": "tcp" }] },
        "prevResult": { "cniVersion": "1.0.0", "ips": ips },
    });
    let variables =
        format!("CNI_COMMAND=ADD CNI_CONTAINERID={container} CNI_NETNS=/none CNI_IFNAME=eth0 CNI_PATH=/none");
    with_iptables(node, kind, &format!("echo '{configuration}' | {variables} /usr/lib/cni/portmap")).map(drop)
}

fn offset_addresses(addresses: &[IpAddr], steps: u32) -> Vec<IpAddr> {
    let step = |address: &IpAddr| match address {
        IpAddr::V4(address) => IpAddr::V4((address.to_bits() + steps).into()),
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() + u128::from(steps)).into()),
    };
    addresses.iter().map(step).collect()
}

fn only_stale_rules_are_deleted(env: TestEnv, kind: &str) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..DUAL })?;
    let node = bed.nodes[0].clone();
    let client = bed.client.clone();
    let first = bed.workload(0, "first")?;
    let v4 = first.addresses[0];
    let v6 = first.addresses[1];
    let own = node.addresses[0];
    bed.stop(&node, Signal::TERM)?;

    portmap(&node, kind, "gone", 8001, &first.addresses)?;
    portmap(&node, kind, "first", 8002, &first.addresses)?;
    portmap(&node, kind, "gone-too", 8003, &offset_addresses(&first.addresses, 2))?;
    with_iptables(
        &node,
        kind,
        &format!(
            "nat='iptables -w -t nat'; $nat -N KUBE-SERVICES; $nat -N KUBE-SEP-A; $nat -N OWN
             $nat -A PREROUTING -j KUBE-SERVICES; $nat -A KUBE-SERVICES -p tcp --dport 8004 -j KUBE-SEP-A
             $nat -A KUBE-SEP-A -p tcp -j DNAT --to {v4}:80
             $nat -A PREROUTING -j OWN; $nat -A OWN -p tcp --dport 8005 -j DNAT --to {v4}:80
             nft 'add table ip cni_hostport; add chain ip cni_hostport hostports {{ type nat hook prerouting priority dstnat; }}
                  add rule ip cni_hostport hostports tcp dport 8006 dnat to {v4}:80 comment \"gone\"
                  add rule ip cni_hostport hostports tcp dport 8007 dnat to {v4}:80 comment \"first\"
                  add table ip6 kube-proxy; add chain ip6 kube-proxy endpoint
                  add chain ip6 kube-proxy nat-prerouting {{ type nat hook prerouting priority dstnat; }}
                  add rule ip6 kube-proxy nat-prerouting tcp dport vmap {{ 8008 : goto endpoint }}
                  add rule ip6 kube-proxy endpoint meta l4proto tcp dnat to [{v6}]:80'"
        ),
    )?;
    let stale = [(own, 8001), (node.addresses[1], 8001), (own, 8004), (own, 8006), (node.addresses[1], 8008)];
    let wanted = [(own, 8002), (node.addresses[1], 8002), (own, 8005), (own, 8007)];
    for target in stale.into_iter().chain(wanted) {
        assert_eq!(client.tcp(target)?.name, "first");
    }

    // A user who takes kube-proxy's metrics port does not pass for a running kube-proxy.
    let _impostor = as_user(1001, || Responder::start(&node.namespace, "impostor", &[(Tcp, 10249)]))?;
    bed.start(&node)?;
    eventually(|| {
        ensure!(stale.iter().all(|&target| client.is_refused(Tcp, target)), "a stale rule still holds");
        Ok(())
    })?;
    for target in wanted {
        assert_eq!(client.tcp(target)?.name, "first");
    }
    let counted = with_iptables(&node, kind, "iptables -w -t nat -nvxL OWN | awk '/DNAT/ { print $1 }'")?;
    assert_eq!(counted.trim(), "2", "the operator's rule has lost its counter");

    // The third rule's target address is only allocated now.
    let (_second, next_owner) = (bed.workload(0, "second")?, bed.workload(0, "heir")?);
    assert_eq!(next_owner.addresses, offset_addresses(&first.addresses, 2));
    assert!(node.addresses.iter().all(|&address| client.is_refused(Tcp, (address, 8003))));
    Ok(())
}
