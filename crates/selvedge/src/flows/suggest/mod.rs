//! `--suggest-policy`: the policy that allows the connections that were seen, and no others.

mod kubernetes;
mod services_file;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use selvedge_api::flows::{End, Flow, Outcome};
use selvedge_model::{Protocol, ServiceName, Timestamp, words::some};
use selvedge_protocol::call::Read;

use super::{Args, filter::Filter, gather::Gatherer, time};
use crate::output::printable;

/// A `G` is a group of workloads that a policy can name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Peer<G> {
    Group(G),
    Address(IpNet),
}

/// The destination ports that were used with each peer.
type Allowed<G> = BTreeMap<Peer<G>, BTreeSet<(Protocol, u16)>>;

/// What each group needs: its ingress, and its egress.
type Needs<G> = BTreeMap<G, [Allowed<G>; 2]>;

/// The `warnings` come first, as comments.
pub async fn policy(
    args: &Args,
    gatherer: &Gatherer<'_>,
    flows: &[Flow],
    since: Timestamp,
    warnings: Vec<String>,
) -> Result<String> {
    let mut notes = Vec::new();
    let text = if gatherer.status.swarm.is_some() {
        bail!(
            "Swarm has no network policy; use separate overlay networks, or the label selvedge.source-ranges"
        );
    } else if gatherer.status.kubernetes.is_some() {
        let pods = kubernetes::Pods::new(&gatherer.workloads);
        pods.policies(&needs(flows, &args.filter, |end| pods.group_of(end), &mut notes)?)?
    } else {
        let view = args.connection.connect().await?.call(Read { services: None }).await?;
        services_file::write(
            needs(flows, &args.filter, services_file::group_of, &mut notes)?,
            &view,
            &mut notes,
        )?
    };
    super::warn(&notes);
    let intro = format!(
        "Allows the connections that were seen since {}, and denies all others. Review it first.",
        time(since)
    );
    let comments = [intro].into_iter().chain(warnings).chain(notes);
    Ok(comments.map(|comment| format!("# {}\n", printable(&comment))).chain([text]).collect())
}

fn needs<G: Ord + Clone>(
    flows: &[Flow],
    filter: &Filter,
    group_of: impl Fn(&End) -> Option<G>,
    notes: &mut Vec<String>,
) -> Result<Needs<G>> {
    let (mut needs, mut ungrouped, mut portless) = (Needs::<G>::new(), BTreeSet::new(), BTreeSet::new());
    let ends = flows.iter().flat_map(|flow| [&flow.connection.client, &flow.connection.destination]);
    // A replica that the filter does not name shares its policy with one that it does.
    for group in ends.filter(|end| filter.selects(end)).filter_map(&group_of) {
        needs.entry(group).or_default();
    }
    for Flow { connection, .. } in flows.iter().filter(|flow| flow.connection.outcome == Outcome::Forwarded) {
        let (client, destination) = (&connection.client, &connection.destination);
        let is_always_allowed = client.is_node && client.node == destination.node
            || connection.service == Some(ServiceName::of_name_servers());
        for (direction, (subject, peer)) in
            [(destination, client), (client, destination)].into_iter().enumerate()
        {
            let Some(allowed) =
                group_of(subject).and_then(|group| needs.get_mut(&group)).filter(|_| !is_always_allowed)
            else {
                continue;
            };
            let Some(port) = connection.protocol.parse().ok().zip(connection.port) else {
                portless.insert(&connection.protocol);
                continue;
            };
            let peer = match (group_of(peer), &peer.workload) {
                (Some(group), _) => Peer::Group(group),
                (None, None) if peer.is_node || peer.node.is_none() => Peer::Address(peer.address.into()),
                // Its address will be another workload's.
                (None, workload) => {
                    ungrouped.insert(
                        workload.as_ref().map_or(peer.address.to_string(), |workload| workload.name.clone()),
                    );
                    continue;
                }
            };
            allowed[direction].entry(peer).or_default().insert(port);
        }
    }
    ensure!(!needs.is_empty(), "no connection of a workload that a policy could select has been seen");
    notes.extend(
        (!portless.is_empty())
            .then(|| format!("left out, because a rule for it would open every port: {}", some(portless))),
    );
    notes.extend(
        (!ungrouped.is_empty())
            .then(|| format!("left out, because they are gone or in no service: {}", some(ungrouped))),
    );
    Ok(needs)
}
