//! Who talks to whom, with replicas as one party, and where each party goes on the page.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use selvedge_api::flows::{Connection, End, Flow, Outcome};

use crate::flows::text;

pub struct Graph {
    /// Sorted.
    pub parties: Vec<String>,
    /// By the numbers of the client and the destination.
    pub edges: BTreeMap<(usize, usize), Edge>,
}

/// The number of connections for each outcome, its text, and the port.
#[derive(Default)]
pub struct Edge(pub BTreeMap<(Outcome, String, String), u64>);

impl Edge {
    /// A denial counts for more than a refusal.
    pub fn worst(&self) -> Outcome {
        let has = |wanted: &Outcome| self.0.keys().any(|(outcome, ..)| outcome == wanted);
        [Outcome::Denied, Outcome::WouldBeDenied, Outcome::Refused]
            .into_iter()
            .find(has)
            .unwrap_or(Outcome::Forwarded)
    }
}

/// No name of a workload or a service has a space.
fn parties(Connection { client, destination, service, .. }: &Connection) -> [String; 2] {
    let party = |end: &End, service: Option<String>, outside: &str| match (&end.workload, service) {
        (Some(workload), _) => workload.group.as_ref().unwrap_or(&workload.name).clone(),
        (None, Some(service)) => service,
        _ if end.is_node => "the nodes".into(),
        _ if end.node.is_some() => end.address.to_string(),
        _ => outside.into(),
    };
    [
        party(client, None, "outside clients"),
        party(destination, service.as_ref().map(ToString::to_string), "outside servers"),
    ]
}

impl Graph {
    pub fn new(flows: &[Flow]) -> Self {
        let pairs = Vec::from_iter(flows.iter().map(|flow| parties(&flow.connection)));
        let parties = Vec::from_iter(BTreeSet::from_iter(pairs.iter().flatten()).into_iter().cloned());
        let mut edges = BTreeMap::<_, Edge>::new();
        for (Flow { connection, count, .. }, pair) in flows.iter().zip(pairs) {
            let ends = pair.map(|party| parties.partition_point(|other| *other < party));
            let row = (connection.outcome, text::outcome(connection), text::port(connection));
            *edges.entry(ends.into()).or_default().0.entry(row).or_default() += count;
        }
        Self { parties, edges }
    }

    fn called_by(&self, client: usize) -> impl Iterator<Item = usize> {
        self.edges.range((client, 0)..(client + 1, 0)).map(|(&(_, destination), _)| destination)
    }

    /// The parties of each column, from top to bottom. A party stands to the right of its first client, and near it.
    pub fn columns(&self) -> Vec<Vec<usize>> {
        let called: BTreeSet<_> =
            self.edges.keys().filter(|(from, to)| from != to).map(|&(_, to)| to).collect();
        let mut queue = VecDeque::from_iter(
            (0..self.parties.len()).filter(|party| !called.contains(party)).map(|party| (party, 0)),
        );
        let (mut unplaced, mut layers) = (BTreeSet::from_iter(0..self.parties.len()), Vec::<Vec<_>>::new());
        // Parties that are called only in a cycle have no first client.
        while let Some((party, depth)) = queue.pop_front().or(unplaced.first().map(|&party| (party, 0))) {
            if unplaced.remove(&party) {
                layers.resize(layers.len().max(depth + 1), Vec::new());
                layers[depth].push(party);
                queue.extend(self.called_by(party).map(|next| (next, depth + 1)));
            }
        }
        let height = 12.max(3 * self.parties.len().isqrt());
        let wrapped =
            layers.iter().flat_map(|layer| layer.chunks(layer.len().div_ceil(layer.len().div_ceil(height))));
        wrapped.map(Vec::from).collect()
    }
}
