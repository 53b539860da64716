//! Finds rules and links that other proxies and network plugins left in the kernel after they stopped.

use std::fs;

use anyhow::Result;
use selvedge_firewall::kube_proxy::KubeProxyRules;
use selvedge_netlink::route::Routing;

use super::{Node, process_name};
use crate::{Report, Rule, report::advice};

pub fn check(_: &Node<'_>, report: &mut Report) -> Result<()> {
    let mut routing = Routing::open()?;
    let running = running()?;
    let rules = KubeProxyRules::find()?;
    let mut kube_proxy_evidence = Vec::from_iter(rules.iter().copied().map(KubeProxyRules::evidence));
    let mut kube_proxy_fix = Vec::from_iter(rules.into_iter().map(KubeProxyRules::command_to_remove));
    let mut link = |name: &str| {
        anyhow::Ok(Vec::from_iter(routing.link(name)?.map(|link| ("ip link".to_owned(), link.name))))
    };
    let delete = |name: &str| vec![format!("ip link delete {name}")];
    for evidence in link("kube-ipvs0")? {
        kube_proxy_fix.extend(delete(&evidence.1));
        kube_proxy_evidence.push(evidence);
    }
    const STALE_ROUTES_EFFECT: &str = "its routes still carry packets, and are no longer updated";

    let all = [
        (
            "kube-proxy",
            kube_proxy_evidence,
            "a node port or an external address can outlive its service",
            kube_proxy_fix,
        ),
        ("flanneld", link("flannel.1")?, STALE_ROUTES_EFFECT, delete("flannel.1")),
        ("calico-node", link("vxlan.calico")?, STALE_ROUTES_EFFECT, delete("vxlan.calico")),
        (
            "cilium-agent",
            link("cilium_host")?,
            "its programs still translate services, before any table",
            vec![advice("reboot the node, or run `cilium-dbg post-uninstall-cleanup` from Cilium's image")],
        ),
    ];
    for (program, evidence, effect, fix) in all {
        if !evidence.is_empty()
            && !running.iter().any(|(name, flags)| name == program || is_built_into(program, name, flags))
        {
            report.add_finding(
                Rule::Leftovers,
                format!("{program} is not running, but has left rules or links behind"),
                evidence,
                effect,
                fix,
            );
        }
    }
    Ok(())
}

fn is_built_into(program: &str, process: &str, flags: &str) -> bool {
    match program {
        "kube-proxy" => {
            process == "kubelite" || process.starts_with("k3s") && !flags.contains("--disable-kube-proxy")
        }
        "flanneld" => process.starts_with("k3s") && !flags.contains("--flannel-backend=none"),
        _ => false,
    }
}

/// The name and the command line of each process in this network namespace.
fn running() -> Result<Vec<(String, String)>> {
    let own = fs::read_link("/proc/thread-self/ns/net")?;
    let here = fs::read_dir("/proc")?.flatten().filter(|process| {
        fs::read_link(process.path().join("ns/net")).is_ok_and(|namespace| namespace == own)
    });
    Ok(here
        .filter_map(|process| {
            Some((
                process_name(process.file_name().to_str()?)?,
                fs::read_to_string(process.path().join("cmdline")).unwrap_or_default(),
            ))
        })
        .collect())
}
