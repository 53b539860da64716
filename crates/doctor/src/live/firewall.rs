//! Finds other programs' firewall rules that drop the cluster's packets. An accept in one table cannot undo a drop in
//! another.

use anyhow::Result;
use selvedge_dataplane::tunnel;
use selvedge_firewall::{
    Connection, OwnLinks, Packet, Path, Reader, Ruleset, State,
    cluster_traffic::{Traffic, conflicts},
};
use selvedge_model::{Family, Protocol};
use selvedge_netlink::route::{LinkKind, Routing};

use super::Node;
use crate::{Report, Rule};

pub fn check(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let ruleset = Reader::open()?.read()?;
    // On Swarm, either Docker's rules accept Selvedge's traffic, or the port is left to Swarm's routing mesh.
    let agent = node.agent.as_ref().filter(|agent| agent.swarm.is_none());
    let mut notes = Vec::new();
    for family in [Family::V4, Family::V6] {
        let own = agent.and_then(|agent| agent.subnets.iter().copied().find(|own| own.family() == family));
        let range = own.and_then(|own| node.ranges().find(|range| range.net().contains(&own.net())));
        let planned = node.options.ranges.iter().copied().find(|range| range.family() == family);
        let traffic = Traffic {
            family,
            workloads: range.or(planned),
            is_only_this_nodes: own.is_some() && range == own,
            links: OwnLinks {
                overlay: tunnel::Lane::main(
                    agent.and_then(|agent| agent.encryption.as_ref()).is_some_and(|status| status.required),
                )
                .name(),
                workload_prefix: selvedge_workloads::LINK_PREFIX,
            },
        };
        for conflict in conflicts(&ruleset, traffic)? {
            let summary = conflict.to_string();
            let effect = match conflict.specific_rule() {
                Some(_) => "connections that match that rule time out or are refused",
                None if own.is_some() => {
                    "workloads reach only this node, or published ports do not reach them"
                }
                None => {
                    notes.push(summary);
                    continue;
                }
            };
            report.add_finding(
                Rule::Firewall,
                summary,
                [evidence(&conflict.path)],
                effect,
                conflict.commands(),
            );
        }
    }
    notes.sort();
    notes.dedup();
    for note in notes {
        report.note(note);
    }
    if node.agent.as_ref().is_some_and(|agent| !agent.unreachable.is_empty()) {
        check_overlay(&ruleset, report)?;
    }
    Ok(())
}

/// Evaluates the input chains for a VXLAN packet from each peer, and reports the first that is dropped.
fn check_overlay(ruleset: &Ruleset, report: &mut Report) -> Result<()> {
    let mut routing = Routing::open()?;
    let Some(device) = routing.link(tunnel::Lane::Clear.name())? else { return Ok(()) };
    let LinkKind::Vxlan(settings) = device.kind else { return Ok(()) };
    for (_, peer) in routing.remotes(device.index)? {
        let Ok(route) = routing.route_to(peer) else { continue };
        let Some((destination, link)) = settings.local.or(route.source).zip(route.next_hop.link()) else {
            continue;
        };
        let packet = Packet {
            source: peer,
            destination,
            protocol: Protocol::Udp,
            source_port: Packet::CLIENT_PORT,
            port: settings.port,
            in_interface: routing.link_at(link)?.name,
            out_interface: String::new(),
        };
        let paths =
            ruleset.input_paths(&packet, Connection { state: State::Untracked, is_translated: false });
        if let Some(path) = paths.iter().find(|path| path.is_dropped()) {
            let advice =
                "# unless the agent has --track-overlay, the port must be open whatever the `ct state`:";
            let commands = path.commands_to_open(Protocol::Udp, settings.port..=settings.port);
            report.add_finding(
                Rule::Firewall,
                format!("{} may drop the overlay's packets", path.base),
                [evidence(path)],
                "other nodes are unreachable",
                [advice.to_owned()].into_iter().chain(commands),
            );
            break;
        }
    }
    Ok(())
}

fn evidence(path: &Path<'_>) -> (String, String) {
    match path.dropped_by {
        Some((chain, rule)) => (chain.to_string(), rule.text(chain.table.family)),
        None => (path.base.to_string(), "policy drop".into()),
    }
}
