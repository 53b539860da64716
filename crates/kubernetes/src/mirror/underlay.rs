//! Works out this node's underlay from its Node, the operator's settings and the host's interfaces.

use anyhow::{Context, Result, anyhow};
use selvedge_model::Underlay;

use super::Mirror;
use crate::objects::OverlayAnnotation;

#[derive(Clone, Copy)]
pub struct Found {
    underlay: Underlay,
    is_behind_nat: bool,
}

impl Mirror {
    /// The annotation that this node should have. None if its underlay is unknown.
    pub fn own_overlay(&self) -> Option<OverlayAnnotation> {
        let Underlay { address, mtu, direct } = self.own_underlay?.underlay;
        Some(OverlayAnnotation {
            vxlan: self.settings.vxlan,
            mtu,
            address: (self.own_node()?.addresses.first() != Some(&address)).then_some(address),
            direct,
            routes_replies: self.node_state.routes_replies,
            encryption: self.node_state.encryption,
        })
    }

    pub(super) fn refresh_underlay(&mut self) -> Result<()> {
        let last = self.own_underlay.take();
        self.warn("underlay", None);
        let own = self.own_node().context("the cluster has no Node of this name; see --node-name")?;
        let preferences = self.settings.underlay;
        let annotated = own.annotated_address.clone().filter(|_| preferences.address.is_none()).transpose();
        let chosen = preferences
            .address
            .or(annotated.map_err(|reason| anyhow!("annotation selvedge/address: {reason}"))?);
        let address =
            chosen.or(own.addresses.first().copied()).context("its Node has no InternalIP; see --address")?;

        let on_interface = preferences.on_interface(&self.interfaces, address);
        let last = last.filter(|last| last.underlay.address == address);
        let found = match on_interface {
            Some(underlay) => Ok(Found { underlay, is_behind_nat: false }),
            None if (chosen.is_some() || own.is_external) && last.is_none_or(|last| last.is_behind_nat) => {
                preferences
                    .behind_nat(&self.interfaces, address)
                    .map(|underlay| Found { underlay, is_behind_nat: true })
            }
            None => Err(anyhow!("no interface of this node has the address {address}")),
        };
        // The uplink may be being made again. Without its overlay, the node's pods would not even reach each other.
        self.own_underlay = found.as_ref().ok().copied().or(last);
        match found {
            Err(reason) if last.is_none() => return Err(anyhow!("{reason}; see --address")),
            found => self.warn(
                "underlay",
                found.err().map(|reason| format!("{reason} now, so other nodes cannot reach it")),
            ),
        };
        Ok(())
    }
}
