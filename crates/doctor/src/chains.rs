//! The chains that portmap, netavark and kube-proxy create for each container or service, and where they lead.

use std::collections::{HashMap, HashSet};

use crate::facts::{Backend, Host, Location, Owner};

/// kube-proxy nests no deeper than a firewall, an external, a service and an endpoint chain.
const MAX_DEPTH: usize = 4;
/// One backend shows that a service works, and a few are enough as evidence.
const MAX_BACKENDS: usize = 8;
const MAX_HOPS: usize = 16;

/// For the chain of a container's host ports, the chain that jumps to it and to all of its kind.
pub fn host_port_parent(chain: &str) -> Option<&'static str> {
    match chain.starts_with("CNI-DN-") {
        true => Some("CNI-HOSTPORT-DNAT"),
        false => is_netavarks(chain).then_some("NETAVARK-HOSTPORT-DNAT"),
    }
}

/// netavark has a chain for each network, and publishes a container's port in that of each of its networks.
pub fn is_netavarks(chain: &str) -> bool {
    chain.starts_with("NETAVARK-DN-") || chain.starts_with("nv_") && chain.ends_with("_dnat")
}

/// The hash that all of kube-proxy's chains for one service port end in.
pub fn service_hash(chain: &str) -> Option<&str> {
    let (kind, hash) = chain.strip_prefix("KUBE-")?.split_once('-')?;
    ["SVC", "SVL", "EXT", "FW", "XLB"].contains(&kind).then_some(hash)
}

fn is_kube_proxys(chain: &str) -> bool {
    service_hash(chain).is_some() || chain.starts_with("KUBE-SEP-")
}

/// Each chain is known by its listing and its name.
#[derive(Default)]
pub struct Chains<'a> {
    declared: HashSet<(usize, &'a str)>,
    /// The host-port chains that some rule jumps to.
    entered: HashSet<(usize, &'a str)>,
    /// The first few jumps and translations of each of kube-proxy's chains.
    hops: HashMap<(usize, &'a str), Vec<(Location<'a>, Owner<'a>)>>,
}

impl<'a> Chains<'a> {
    pub fn declare(&mut self, listing: usize, chain: &'a str) {
        if is_kube_proxys(chain) || host_port_parent(chain).is_some() {
            self.declared.insert((listing, chain));
        }
    }

    /// Records a rule of `chain` that sends some packets on, whatever it matches.
    pub fn add_hop(&mut self, at: Location<'a>, chain: Option<&'a str>, to: Owner<'a>) {
        match to {
            Owner::Chain(to) if host_port_parent(to).is_some() => _ = self.entered.insert((at.listing, to)),
            Owner::Chain(to) if !is_kube_proxys(to) => return,
            _ => {}
        }
        if let Some(chain) = chain.filter(|chain| is_kube_proxys(chain)) {
            let hops = self.hops.entry((at.listing, chain)).or_default();
            if hops.len() < MAX_HOPS {
                hops.push((at, to));
            }
        }
    }

    pub fn is_declared(&self, listing: usize, chain: &'a str) -> bool {
        self.declared.contains(&(listing, chain))
    }

    pub fn is_entered(&self, listing: usize, chain: &'a str) -> bool {
        self.entered.contains(&(listing, chain))
    }

    /// Some of the backends behind one of kube-proxy's chains. None if it finds none, and the listing lacks a chain on the
    /// way.
    pub fn backends(&self, listing: usize, chain: &'a str) -> Option<Vec<Backend<'a>>> {
        let (mut backends, mut pending, mut is_known) = (Vec::new(), vec![(chain, 1)], true);
        let mut seen = HashSet::new();
        while let Some((chain, depth)) = pending.pop().filter(|_| backends.len() < MAX_BACKENDS) {
            is_known &= self.is_declared(listing, chain);
            for &(at, to) in self.hops.get(&(listing, chain)).into_iter().flatten() {
                match to {
                    Owner::Translation(socket) => {
                        backends.push(Backend { at, host: Host::of_socket(socket), weight: 1 })
                    }
                    Owner::Chain(next) if depth < MAX_DEPTH && seen.insert(next) => {
                        pending.push((next, depth + 1))
                    }
                    _ => {}
                }
            }
        }
        (is_known || !backends.is_empty()).then_some(backends)
    }
}
