//! Counts new connections by their ends and their fate, for [`FlowReader`](crate::FlowReader).
//!
//! The counts are in meters, so a connection costs two hash lookups, and no packet is copied to a process. Only first
//! packets come here, and those never take the fast path.

use std::time::Duration;

use selvedge_model::{AGENT_PORT, Family, Protocol};
use selvedge_netlink::{
    Result,
    nftables::{
        Batch,
        Field::{self, Destination, OriginalDestination, OriginalPort, OriginalSource, Port, Source},
        Nftables, Rule, Set, SetKind, Type,
        Verdict::{Drop, Goto, Jump, Return},
    },
};
use selvedge_plan::Local;

use super::{Chain, Stack, chain};
use crate::schema::{in_family, ip};

/// How long a meter keeps a key after its last connection.
pub const MEMORY: Duration = Duration::from_secs(5);
/// The connections per second that are counted for one client and fate. One client therefore cannot fill a meter, which
/// the kernel limits to 65,535 keys.
const RATE_PER_CLIENT: u32 = 1000;

/// The chain that counts the connections which no meter does.
pub const SKIPPED: &str = "flows_skipped";
/// The chain for the first packets that leave or are delivered.
pub(super) const PASSING: &str = "flows_passing";
/// The chain that drops a client which a frontend does not admit.
pub(super) const DROP_CLIENT: &str = "drop_client";

/// What the table did with a connection's first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fate {
    Forwarded,
    /// By policy, which may only be logging.
    Denied,
    /// At a frontend, for want of a backend or of a service.
    Refused,
    /// At a frontend, by its source ranges or by the host's firewall.
    Dropped,
}

impl Fate {
    pub(crate) const ALL: [Self; 4] = [Self::Forwarded, Self::Denied, Self::Refused, Self::Dropped];

    /// Its first rule counts all packets, so that a reader can tell whether any meter has changed.
    pub(crate) fn chain(self) -> String {
        format!("flows_{self:?}").to_lowercase()
    }

    /// In the order of their rules.
    pub(crate) fn meters(self, family: Family) -> impl Iterator<Item = Meter> {
        let translated =
            Protocol::ALL.into_iter().filter(move |_| matches!(self, Self::Forwarded | Self::Denied));
        translated.map(Some).chain([None]).map(move |translated| Meter { fate: self, family, translated })
    }
}

/// A meter belongs to one rule, and a rule about the original port must name one protocol.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Meter {
    pub fate: Fate,
    pub family: Family,
    /// The protocol of the translated connections that it counts. None for all the rest.
    pub translated: Option<Protocol>,
}

impl Meter {
    pub fn name(self) -> String {
        let kind = self.translated.map_or("plain".into(), |protocol| protocol.to_string());
        in_family(&format!("{}_{kind}", self.fate.chain()), self.family)
    }

    fn key(self) -> &'static [Field] {
        match self.translated {
            Some(_) => &[OriginalSource, Destination, Port, OriginalDestination, OriginalPort],
            None => &[OriginalSource, Destination, Port, Field::Protocol],
        }
    }

    fn rule(self) -> Rule {
        let rule = match self.translated {
            Some(protocol) => Rule::on(ip(self.family)).protocol(protocol.number()).translated(true),
            None => Rule::on(ip(self.family)),
        };
        rule.count_in(&self.name(), self.key(), MEMORY).then(Return)
    }
}

fn declare(name: String, family: Family, key: &[Field]) -> Set {
    let kind = |field: &Field| match field {
        Port | OriginalPort => Type::Port,
        Field::Protocol => Type::Protocol,
        _ => Type::Address(ip(family)),
    };
    // With a size, the kernel would allocate the whole hash table at once, and scan it every second.
    Set { name, key: key.iter().map(kind).collect(), kind: SetKind::Meter, size: None }
}

fn rate_limit(name: String, family: Family) -> (Rule, Set) {
    let rule = Rule::on(ip(family)).exceeds_rate(&name, &[OriginalSource], MEMORY, RATE_PER_CLIENT);
    (rule, declare(name, family, &[OriginalSource]))
}

/// Fails if the kernel lacks the `limit` expression, which no other rule needs. The same transaction deletes the table.
pub fn probe(nftables: &mut Nftables) -> Result<()> {
    let (mut batch, (rule, meter)) = (Batch::new("selvedge_probe"), rate_limit("probe".into(), Family::V4));
    batch.add_table();
    batch.add_chain("probe", None);
    batch.add_set(&meter);
    batch.add_rule("probe", &rule);
    batch.delete_table();
    nftables.commit(batch)
}

pub(super) fn record(fate: Fate) -> Rule {
    Rule::default().new_flow().then(Jump(fate.chain()))
}

/// Each chain comes after those that it jumps to. Those that other rules jump to exist even if nothing is recorded.
pub(super) fn chains(local: &Local, stacks: &[Stack], is_on: bool) -> Vec<Chain> {
    let mut chains = vec![chain(SKIPPED, [Rule::default().count()])];
    for fate in Fate::ALL {
        let is_needed = is_on && (fate != Fate::Denied || local.has_policy);
        chains.push(if is_needed { counting_chain(fate, &local.families) } else { chain(fate.chain(), []) });
    }
    let probe = Rule::default().protocol(Protocol::Tcp.number()).port(AGENT_PORT).sent_by_this_host();
    let of_workloads = stacks.iter().flat_map(|stack| [Source, Destination].map(|end| stack.workload(end)));
    let of_cluster = [Rule::default().translated(true)].into_iter().chain(of_workloads);
    let passing = [probe.then(Return)]
        .into_iter()
        .chain(of_cluster.map(|rule| rule.then(Goto(Fate::Forwarded.chain()))));
    chains.push(chain(PASSING, passing.filter(|_| is_on)));
    chains.push(chain(DROP_CLIENT, [record(Fate::Dropped), Rule::default().then(Drop)]));
    chains
}

fn counting_chain(fate: Fate, families: &[Family]) -> Chain {
    let mut chain = chain(fate.chain(), [Rule::default().count()]);
    for &family in families {
        let (over_rate, clients) =
            rate_limit(in_family(&format!("{}_clients", fate.chain()), family), family);
        chain.rules.push(over_rate.then(Goto(SKIPPED.into())));
        chain.meters.push(clients);
        for meter in fate.meters(family) {
            chain.rules.push(meter.rule());
            chain.meters.push(declare(meter.name(), family, meter.key()));
        }
    }
    chain.rules.push(Rule::default().then(Goto(SKIPPED.into())));
    chain
}
