//! The host's sysctls that the data plane needs. Each is only ever raised. Its original value is saved in the run
//! directory, which a reboot empties when it also resets the sysctls.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use selvedge_files::Stored;
use selvedge_model::Family;
use selvedge_netlink::{
    route::{Link, LinkKind, Routing, RtnetlinkEvent},
    sysctl,
};
use selvedge_plan::Local;
use serde::{Deserialize, Serialize};

use crate::{Options, forwarding, ruleset::LoopbackRouting};

const IPV4_FORWARDING: &str = "ipv4/ip_forward";
pub const IPV6_FORWARDING: &str = "ipv6/conf/all/forwarding";
const IGNORE_INVALID_RST: &str = "netfilter/nf_conntrack_tcp_ignore_invalid_rst";
const ROUTE_LOCALNET: &str = "ipv4/conf/all/route_localnet";

#[derive(Default, Serialize, Deserialize)]
struct Originals {
    values: BTreeMap<String, i64>,
}

impl Stored for Originals {
    const FORMAT: u32 = 1;
}

fn path(run_dir: &Path) -> PathBuf {
    run_dir.join("sysctls.json")
}

/// Sysctl names, each with its minimum value.
pub type SysctlMinimums = Vec<(String, i64)>;

/// Raises the sysctls that are too low. Returns the minimums, and the number of sysctls that had to be raised.
pub fn apply(
    local: &Local,
    loopback_routing: LoopbackRouting,
    Options { run_dir, fast_path, .. }: &Options,
) -> Result<(SysctlMinimums, usize)> {
    let mut minimums: SysctlMinimums = vec![
        // A segment outside the window would otherwise go untranslated, and be answered with a reset.
        ("netfilter/nf_conntrack_tcp_be_liberal".into(), 1),
        // By default a half-closed connection loses its translation after a minute.
        ("netfilter/nf_conntrack_tcp_timeout_close_wait".into(), 3600),
        ("netfilter/nf_conntrack_tcp_timeout_established".into(), 3600),
    ];
    if local.network.capabilities.dedicated_namespace {
        return apply_to_dedicated_namespace(minimums);
    }
    let mut originals = Originals::load(&path(run_dir))?.unwrap_or_default();
    if local.families.contains(&Family::V4) && loopback_routing == LoopbackRouting::RouteLocalnet {
        minimums.push((ROUTE_LOCALNET.into(), 1));
    } else if let Some(was) = originals.values.remove(ROUTE_LOCALNET) {
        // An earlier agent turned `route_localnet` on, and this one does not need it.
        sysctl::set(ROUTE_LOCALNET, was)?;
        originals.save(&path(run_dir))?;
    }
    // Only the network that carries the workloads turns forwarding on, and off again. Without an overlay that is not
    // us.
    for subnet in local.overlay.iter().flat_map(|config| &config.subnets) {
        match subnet.family() {
            Family::V4 => minimums.push((IPV4_FORWARDING.into(), 1)),
            Family::V6 => minimums.extend(
                keep_router_advertisements(local, &originals)?
                    .into_iter()
                    .chain([(IPV6_FORWARDING.into(), 1)]),
            ),
        }
    }
    // After 2 GiB on the fast path, a reset's sequence number looks older to conntrack than the last that it saw.
    if *fast_path && local.overlay.is_some() && sysctl::is_writable(IGNORE_INVALID_RST) {
        minimums.push((IGNORE_INVALID_RST.into(), 1));
    }
    // kube-proxy raises these limits, and operators who migrate from it may depend on that without knowing.
    if local.network.capabilities.enlarges_conntrack {
        let flows = (32_768 * rustix::thread::sched_getaffinity(None)?.count()).max(131_072);
        let limits = [("netfilter/nf_conntrack_max", flows), ("netfilter/nf_conntrack_buckets", flows / 4)];
        // These limits are global, so only the initial network namespace can set them.
        minimums.extend(
            limits
                .into_iter()
                .filter(|(name, _)| sysctl::is_writable(name))
                .map(|(name, n)| (name.into(), n.into())),
        );
    }
    let mut raised = 0;
    for &(ref name, value) in &minimums {
        let was = sysctl::get(name)?;
        if was < value {
            raised += 1;
            originals.values.entry(name.clone()).or_insert(was);
            // Setting forwarding for all links overwrites each link's own setting, so those are saved too.
            if let Some(family) =
                [Family::V4, Family::V6].into_iter().find(|&family| forwarding(family) == name)
            {
                originals
                    .values
                    .extend(forwarding_links(family)?.iter().map(|link| (link_forwarding(family, link), 1)));
            }
            originals.save(&path(run_dir))?;
            sysctl::set(name, value).with_context(|| format!("cannot set {name} to {value}"))?;
        }
    }
    Ok((minimums, raised))
}

fn forwarding(family: Family) -> &'static str {
    if family == Family::V4 { IPV4_FORWARDING } else { IPV6_FORWARDING }
}

/// The sysctl that forwards the packets arriving on one link. For IPv6 it exists from Linux 6.17.
fn link_forwarding(family: Family, link: &str) -> String {
    match family {
        Family::V4 => format!("ipv4/conf/{link}/forwarding"),
        Family::V6 => format!("ipv6/conf/{link}/force_forwarding"),
    }
}

fn links(family: Family) -> Result<Vec<String>> {
    let entries =
        fs::read_dir(format!("/proc/sys/net/{}/conf", if family == Family::V4 { "ipv4" } else { "ipv6" }))?;
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.retain(|name| !["all", "default"].contains(&name.as_str()));
    names.sort();
    Ok(names)
}

fn forwarding_links(family: Family) -> Result<Vec<String>> {
    let mut links = links(family)?;
    links.retain(|link| sysctl::get(&link_forwarding(family, link)).is_ok_and(|value| value != 0));
    Ok(links)
}

/// The links that forwarded before Selvedge turned forwarding on for all. None if the host already forwarded on all
/// links.
pub fn forwarded_before(family: Family, run_dir: &Path) -> Result<Option<Vec<String>>> {
    if sysctl::get(forwarding(family)).is_ok_and(|value| value == 0) {
        return forwarding_links(family).map(Some);
    }
    saved_forwarding(family, run_dir)
}

/// Like [`forwarded_before`], but None unless Selvedge has already turned forwarding on.
pub fn saved_forwarding(family: Family, run_dir: &Path) -> Result<Option<Vec<String>>> {
    let Originals { values } = Originals::load(&path(run_dir))?.unwrap_or_default();
    let link_of = |name: &String| {
        let link = name.split('/').nth(2)?;
        (*name == link_forwarding(family, link)).then(|| link.to_owned())
    };
    Ok(values.contains_key(forwarding(family)).then(|| values.keys().filter_map(link_of).collect()))
}

/// A dedicated namespace forwards packets back out of the link that they arrived on, so it must not send ICMP
/// redirects. Nothing else uses the namespace, so the original values are not saved.
fn apply_to_dedicated_namespace(mut minimums: SysctlMinimums) -> Result<(SysctlMinimums, usize)> {
    for link in fs::read_dir("/proc/sys/net/ipv4/conf")? {
        let name = format!("ipv4/conf/{}/send_redirects", link?.file_name().display());
        if sysctl::get(&name)? != 0 {
            sysctl::set(&name, 0)?;
        }
    }
    minimums.push((IPV4_FORWARDING.into(), 1));
    let mut raised = 0;
    for &(ref name, value) in &minimums {
        if sysctl::get(name)? < value {
            sysctl::set(name, value)?;
            raised += 1;
        }
    }
    Ok((minimums, raised))
}

/// The `accept_ra` sysctls to raise. A host that forwards ignores router advertisements, and would lose its default route.
///
/// The default for new links is left alone, or any container could pose as a router. Instead each link that appears while
/// Selvedge is what keeps forwarding on is raised by itself.
fn keep_router_advertisements(local: &Local, originals: &Originals) -> Result<SysctlMinimums> {
    let forwards = sysctl::get(IPV6_FORWARDING).context("IPv6 is switched off on this node")? != 0;
    if forwards && !originals.values.contains_key(IPV6_FORWARDING) {
        return Ok(Vec::new());
    }
    let bridges = forwarding::bridges(local.overlay.as_ref().map(|config| config.address))?;
    let serves_containers =
        |link: &Link| bridges.iter().any(|bridge| bridge.name == link.name && !bridge.is_uplink);
    let links = Routing::open()?.links()?;
    let outward = links.iter().filter(|link| may_have_router(link) && !(forwards && serves_containers(link)));
    let minimum = |name: String| match sysctl::get(&name) {
        Ok(1) => Some((name, 2)),
        Ok(2) if originals.values.contains_key(&name) => Some((name, 2)),
        _ => None,
    };
    Ok(outward.map(accept_ra).filter_map(minimum).collect())
}

/// Runtimes name the host's end of a container's link `veth…`, and Selvedge `slv…`.
fn may_have_router(link: &Link) -> bool {
    let leads_to_container =
        link.kind == LinkKind::Veth && ["veth", "slv"].iter().any(|prefix| link.name.starts_with(prefix));
    link.name != "lo" && !crate::tunnel::is_ours(&link.name) && !leads_to_container
}

fn accept_ra(link: &Link) -> String {
    format!("ipv6/conf/{}/accept_ra", link.name)
}

/// The sysctl that a link may need raised after `event`.
pub fn of_new_link(event: &RtnetlinkEvent) -> Option<String> {
    let RtnetlinkEvent::Link { link, is_gone: false, .. } = event else { return None };
    may_have_router(link).then(|| accept_ra(link))
}

/// Lets `link` accept IPv4 packets whose replies would leave by another link.
pub fn loosen_reverse_path(link: &str) -> Result<()> {
    const STRICT: i64 = 1;
    const LOOSE: i64 = 2;
    let name = format!("ipv4/conf/{link}/rp_filter");
    if sysctl::get(&name)?.max(sysctl::get("ipv4/conf/all/rp_filter")?) == STRICT {
        sysctl::set(&name, LOOSE)?;
    }
    Ok(())
}

pub fn src_valid_mark(link: &str) -> String {
    format!("ipv4/conf/{link}/src_valid_mark")
}

/// Makes the reverse-path filter on `link` use the packet mark. Returns whether that was off before.
pub fn enable_src_valid_mark(link: &str) -> Result<bool> {
    let was_off = sysctl::get(&src_valid_mark(link))? == 0;
    if was_off {
        sysctl::set(&src_valid_mark(link), 1)?;
    }
    Ok(was_off)
}

pub fn enable_ipv6(link: &str) -> Result<()> {
    sysctl::enable_ipv6(link).context("the cluster has IPv6, which is switched off on this node")
}

/// Restores the sysctls that were raised, except forwarding if `keep_forwarding` is set. Returns the names of the
/// restored sysctls, and whether forwarding that Selvedge had turned on was left on.
pub fn restore(run_dir: &Path, keep_forwarding: bool) -> Result<(Vec<String>, bool)> {
    let mut values = Vec::from_iter(Originals::load(&path(run_dir))?.unwrap_or_default().values);
    let is_for_all = |name: &str| [IPV4_FORWARDING, IPV6_FORWARDING].contains(&name);
    let is_left_on = keep_forwarding && values.iter().any(|(name, _)| is_for_all(name));
    if keep_forwarding {
        values.retain(|(name, _)| !is_for_all(name) && !name.ends_with("/accept_ra"));
    }
    // Skip the sysctls of links that no longer exist.
    values.retain(|(name, _)| sysctl::get(name).is_ok());
    // The global forwarding sysctl is restored first, because writing it overwrites each link's.
    values.sort_by_key(|(name, _)| !is_for_all(name));
    for (name, value) in &values {
        sysctl::set(name, *value)?;
    }
    selvedge_files::remove(&path(run_dir))?;
    Ok((values.into_iter().map(|(name, _)| name).collect(), is_left_on))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Originals>("1/sysctls.json");
    }
}
