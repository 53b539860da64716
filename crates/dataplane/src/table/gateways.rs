//! Tracks the [`Set::Gateways`] map. Two nodes can report the same address, which then leads to neither.

use std::{collections::HashMap, net::IpAddr};

use selvedge_model::{Family, NodeName};
use selvedge_netlink::nftables::{Data, Element, Value};
use selvedge_plan::{Local, Peer};

use crate::{schema::Set, tracker::Tracker, transaction::Edit};

#[derive(Default)]
pub struct Gateways {
    /// Each peer's addresses, with the gateway for each.
    peers: HashMap<NodeName, HashMap<IpAddr, IpAddr>>,
    /// The gateways of the peers that have each address. No list is empty.
    claims: HashMap<IpAddr, Vec<IpAddr>>,
    map: Tracker<IpAddr, IpAddr>,
}

impl Gateways {
    pub fn want(&mut self, local: &Local, name: &NodeName, peer: Option<&Peer>) {
        let Some(config) =
            local.overlay.as_ref().filter(|_| local.network.capabilities.relays_to_local_ports)
        else {
            return;
        };
        let mut new = HashMap::new();
        for peer in peer.iter().filter(|peer| !peer.overlay_pending) {
            for subnet in peer.subnets.iter().filter(|subnet| config.subnet(subnet.family()).is_some()) {
                let addresses = peer.addresses().filter(|&address| Family::of(address) == subnet.family());
                new.extend(addresses.map(|address| (address, subnet.gateway())));
            }
        }
        let old = self.peers.remove(name).into_iter().flatten().map(|claim| (claim, false));
        for ((address, gateway), is_added) in
            old.chain(new.iter().map(|(&address, &gateway)| ((address, gateway), true)))
        {
            let mut claims = self.claims.remove(&address).unwrap_or_default();
            match claims.iter().position(|&claim| claim == gateway) {
                Some(index) if !is_added => _ = claims.swap_remove(index),
                _ => claims.extend(is_added.then_some(gateway)),
            }
            self.map.want(address, claims.first().copied().filter(|_| claims.len() == 1));
            self.claims.extend((!claims.is_empty()).then_some((address, claims)));
        }
        self.peers.extend((!new.is_empty()).then(|| (name.clone(), new)));
    }

    pub fn written(&self) -> impl Iterator<Item = Edit> {
        self.map.written().iter().map(|(&address, &gateway)| edit(Edit::Add, address, gateway))
    }

    /// Returns the pending edits, which count as written from now on.
    pub fn take_edits(&mut self) -> Vec<Edit> {
        let edits = self.map.pending().filter_map(|(&address, old, new)| match (old, new) {
            (None, new) => Some(edit(Edit::Add, address, *new?)),
            (Some(_), Some(&new)) => Some(edit(Edit::Replace, address, new)),
            (Some(&old), None) => Some(edit(Edit::Delete, address, old)),
        });
        let edits = edits.collect();
        self.map.flush(|_, _| true);
        edits
    }
}

fn edit(kind: fn(Set, Family, Element) -> Edit, address: IpAddr, gateway: IpAddr) -> Edit {
    let [key, value] = [address, gateway].map(|address| Data::default().address(address));
    kind(Set::Gateways, Family::of(address), Element::new(key, Value::Data(value)))
}
