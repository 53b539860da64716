//! Reads Docker's network namespaces: marks and IPVS tables from the load balancers, and forwarding entries from the
//! overlays.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    path::Path,
};

use anyhow::Result;
use selvedge_docker::sandbox::{BALANCER_PREFIX, INGRESS};
use selvedge_netlink::{
    namespace,
    route::{LinkKind, Routing},
    sysctl,
};

use super::Snapshot;
use crate::live::output;

pub fn read(path: &Path, snapshot: &mut Snapshot) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_balancer = name == INGRESS || name.starts_with(BALANCER_PREFIX);
    if !is_balancer && !name.contains('-') {
        return Ok(());
    }
    let listings = namespace::within(File::open(path)?, || {
        if is_balancer { Ok(balancer_listings()) } else { overlay_listings() }
    })??;
    let has_backends =
        |(_, _, listing): &Listing| listing.as_ref().is_some_and(|table| table.contains(" Masq "));
    if listings.iter().any(has_backends)
        && namespace::within(File::open(path)?, || sysctl::get("ipv4/ip_forward"))?? == 0
    {
        snapshot.not_forwarding.push(path.into());
    }
    for (kind, command, listing) in listings {
        match listing {
            Some(listing) => snapshot.add(
                format!("{name}.{kind}.txt"),
                &format!("nsenter --net={} {command}", path.display()),
                &listing,
            ),
            None if kind == "ipvs" => snapshot.lacks_ipvs = true,
            None => snapshot.skipped.push("marks could not be read, since iptables-save does not run".into()),
        }
    }
    Ok(())
}

/// The kind of listing, the command that prints equivalent output, and the output if it could be read.
pub type Listing = (&'static str, &'static str, Option<String>);

/// The host namespace's listings. Of the iptables rules only Docker's DNAT rules are kept, because the rest may reveal
/// more about a site than its operator wants to share.
pub fn host_listings() -> Vec<Listing> {
    let (kind, _, rules) = rules();
    let translations = rules.map(|rules| {
        rules
            .split_inclusive('\n')
            .filter(|rule| {
                rule.starts_with("-A DOCKER") && rule.contains(" -j DNAT ") && !rule.contains("comment")
            })
            .collect()
    });
    [(kind, "iptables-save | grep DNAT", translations)]
        .into_iter()
        .chain(overlay_listings().into_iter().flatten())
        .collect()
}

/// Reads both iptables backends, since Docker may use either. Without `-t`, neither program creates a table.
fn rules() -> Listing {
    let saved = ["iptables-nft-save", "iptables-legacy-save"].map(|program| output(program, &[]));
    (
        "iptables",
        "iptables-save",
        saved
            .into_iter()
            .flatten()
            .reduce(|one, other| one + &other)
            .or_else(|| output("iptables-save", &[])),
    )
}

fn balancer_listings() -> [Listing; 2] {
    let table = fs::read_to_string("/proc/thread-self/net/ip_vs").ok();
    [rules(), ("ipvs", "ipvsadm -ln", table.map(|table| table.lines().map(in_decimal).collect()))]
}

/// Converts a line of `/proc/net/ip_vs`, which has the format of `ipvsadm` but hexadecimal numbers.
fn in_decimal(line: &str) -> String {
    let number = |hex| u32::from_str_radix(hex, 16).ok();
    let socket = |word: &'_ str| {
        let (address, port) = word.split_once(':')?;
        Some(format!(
            "{}:{}",
            Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?),
            u16::from_str_radix(port, 16).ok()?
        ))
    };
    let words = Vec::from_iter(line.split_whitespace());
    let second = words.get(1).and_then(|&word| {
        if words[0] == "FWM" { number(word).map(|mark| mark.to_string()) } else { socket(word) }
    });
    second.map_or(line.into(), |second| line.replacen(words[1], &second, 1)) + "\n"
}

fn overlay_listings() -> Result<[Listing; 2]> {
    let mut routing = Routing::open()?;
    let mut neighbours = String::new();
    let mut remotes = String::new();
    for link in routing.links()?.into_iter().filter(|link| matches!(link.kind, LinkKind::Vxlan(_))) {
        neighbours.extend(
            routing
                .neighbours(link.index)?
                .iter()
                .map(|(address, mac)| format!("{address} dev {} lladdr {mac} PERMANENT\n", link.name)),
        );
        remotes.extend(
            routing
                .remotes(link.index)?
                .iter()
                .map(|(mac, node)| format!("{mac} dev {} dst {node} self permanent\n", link.name)),
        );
    }
    Ok([("neigh", "ip neigh", Some(neighbours)), ("fdb", "bridge fdb", Some(remotes))])
}
