//! The nftables table in a Docker container that sends its DNS queries to the cluster's name server.
//!
//! Docker's containers ask 127.0.0.11. The resolver there knows only its own host, ignores Compose projects, and cannot
//! be configured by a network driver. So this table translates that address before Docker's own rules do.
//! Queries for names on the container's other networks are [left to Docker](Redirect::leave_to_docker).
//!
//! The kernel routes no packet from or to 127.0.0.0/8 by another link than `lo`. As on the host, a translated packet
//! therefore shows another address during each route lookup. A user namespace may not rewrite headers, and uses
//! `route_localnet` instead.

use std::{
    collections::BTreeSet,
    fs::File,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use selvedge_model::{Protocol, Subnet};
use selvedge_netlink::{
    Error, Result,
    conntrack::Conntrack,
    namespace,
    nftables::{
        BaseChain, Batch,
        ChainKind::{self, Filter, Nat},
        Field::{
            Destination, OriginalDestination, OriginalSource, ReplyDestination, ReplySource, Source,
            Unspecified,
        },
        Hook::{self, Input, Output, Postrouting, Prerouting},
        Ip, Nftables, Rule, Verdict,
    },
    sysctl,
};

const TABLE: &str = "selvedge_dns";
pub(crate) const DOCKER_RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11)), 53);
/// Queries from this address still reach Docker's resolver.
pub(crate) const BYPASS_SOURCE: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 74, 72));

const ROUTE_LOCALNET: &str = "ipv4/conf/all/route_localnet";
/// The chain that only a table which relies on [`ROUTE_LOCALNET`] has.
const GUARD: &str = "guard";
const TO_DOCKER: &str = "to_docker";
/// The conntrack zone of the queries that are left to Docker. A client that keeps its port, as nginx does, then has a
/// separate flow to each resolver.
const DOCKER_ZONE: u16 = 7472;
/// Each name is a rule that every query passes.
const MAX_DOCKER_NAMES: usize = 256;

/// The table of one container. This value keeps the container's namespace alive.
pub struct Redirect {
    namespace: File,
    nftables: Nftables,
}

impl Redirect {
    pub fn open(namespace: File) -> Result<Self> {
        let nftables = namespace::within(&namespace, Nftables::open)??;
        Ok(Self { namespace, nftables })
    }

    fn exists(&mut self) -> Result<bool> {
        Ok(self.nftables.tables()?.iter().any(|table| table == TABLE))
    }

    fn has_chain(&mut self, name: &str) -> Result<bool> {
        Ok(self.nftables.chains()?.iter().any(|chain| chain.table == TABLE && chain.name == name))
    }

    /// Adds the table, unless there is one.
    pub fn add(&mut self, name_server: IpAddr) -> Result<()> {
        if self.exists()? {
            return Ok(());
        }
        let mut create = |chains| {
            let mut batch = Batch::new(TABLE);
            batch.add_table();
            self.nftables.commit(with_chains(batch, chains))
        };
        let result = match create(rewriting_chains(name_server)) {
            Err(error) if has_kind(&error, ErrorKind::PermissionDenied) => {
                create(localnet_chains(name_server)).and_then(|()| {
                    Ok(namespace::within(&self.namespace, || sysctl::set(ROUTE_LOCALNET, 1))??)
                })
            }
            result => result,
        };
        match result {
            Err(error) if has_kind(&error, ErrorKind::AlreadyExists) => Ok(()),
            result => result.and_then(|()| self.forget_flows()),
        }
    }

    /// Lets UDP queries for exactly these names through to Docker's resolver, so that they do not depend on the agent.
    pub fn leave_to_docker(&mut self, names: &BTreeSet<String>) -> Result<()> {
        let mut batch = Batch::new(TABLE);
        if self.has_chain(TO_DOCKER)? {
            batch.flush_chain(TO_DOCKER);
            batch.delete_chain(TO_DOCKER);
        }
        let others = ipv4().not_within(Destination, DOCKER_RESOLVER.ip().into()).then(Verdict::Accept);
        let queries = names.iter().filter_map(|name| query_for(name)).take(MAX_DOCKER_NAMES);
        let rules = [others].into_iter().chain(queries.map(|query| query.set_zone(DOCKER_ZONE)));
        let chains = (!names.is_empty()).then(|| chain(TO_DOCKER, Filter, Output, -300, rules));
        self.nftables.commit(with_chains(batch, Vec::from_iter(chains)))
    }

    /// Returns whether there was a table.
    pub fn remove(&mut self) -> Result<bool> {
        if !self.exists()? {
            return Ok(false);
        }
        if self.has_chain(GUARD)? {
            namespace::within(&self.namespace, || sysctl::set(ROUTE_LOCALNET, 0))??;
        }
        let mut batch = Batch::new(TABLE);
        batch.delete_table();
        self.nftables.commit(batch)?;
        self.forget_flows().map(|()| true)
    }

    /// Deletes the UDP flows of queries. A client that keeps its port would otherwise stay with the resolver that it
    /// asked first.
    fn forget_flows(&self) -> Result<()> {
        // Even an empty dump takes milliseconds, which a container's start should not wait for.
        if let Ok(0) = namespace::within(&self.namespace, || sysctl::get("netfilter/nf_conntrack_count"))? {
            return Ok(());
        }
        let mut conntrack = namespace::within(&self.namespace, Conntrack::open)??;
        let mut stale = Vec::new();
        conntrack.for_each(|flow| {
            if flow.protocol == Protocol::Udp.number() && flow.destination == DOCKER_RESOLVER {
                stale.push(flow);
            }
        })?;
        stale.iter().try_for_each(|flow| conntrack.delete(flow))
    }
}

/// Matches a UDP query for `name`. None if a rule cannot express the name.
fn query_for(name: &str) -> Option<Rule> {
    /// After the UDP header and the DNS header.
    const NAME_AT: u32 = 8 + 12;
    /// The most that the kernel compares at once.
    const CHUNK: usize = 16;
    /// Older kernels read at offsets up to 255.
    const MAX_BYTES: usize = 224;
    let mut encoded = Vec::new();
    for label in name.split('.') {
        encoded.push(u8::try_from(label.len()).ok().filter(|len| (1..64).contains(len))?);
        encoded.extend(label.bytes());
    }
    encoded.push(0);
    let query = ipv4().protocol(Protocol::Udp.number()).port(DOCKER_RESOLVER.port());
    let chunks = (NAME_AT..).step_by(CHUNK).zip(encoded.chunks(CHUNK));
    (encoded.len() <= MAX_BYTES)
        .then(|| chunks.fold(query, |rule, (at, bytes)| rule.transport_bytes(at, bytes)))
}

fn has_kind(error: &Error, kind: ErrorKind) -> bool {
    matches!(error, Error::Refused { errno, .. } if std::io::Error::from_raw_os_error(*errno).kind() == kind)
}

struct Chain {
    name: &'static str,
    base: BaseChain,
    rules: Vec<Rule>,
}

fn chain(
    name: &'static str,
    kind: ChainKind,
    hook: Hook,
    priority: i32,
    rules: impl IntoIterator<Item = Rule>,
) -> Chain {
    Chain { name, base: BaseChain { kind, hook, priority }, rules: rules.into_iter().collect() }
}

fn with_chains(mut batch: Batch<'_>, chains: Vec<Chain>) -> Batch<'_> {
    for Chain { name, base, rules } in chains {
        batch.add_chain(name, Some(base));
        for rule in &rules {
            batch.add_rule(name, rule);
        }
    }
    batch
}

fn ipv4() -> Rule {
    Rule::on(Ip::V4)
}

fn loopback() -> Subnet {
    "127.0.0.0/8".parse().expect("it is a subnet")
}

/// Adds the condition that the packet belongs to a redirected query.
fn redirected(rule: Rule, name_server: IpAddr) -> Rule {
    rule.within(OriginalDestination, DOCKER_RESOLVER.ip().into()).within(ReplySource, name_server.into())
}

/// `prepare` adds an action that comes before the translation. The priorities are ahead of Docker's.
fn nat_chains(name_server: IpAddr, prepare: fn(Rule) -> Rule) -> Vec<Chain> {
    let translate = [Protocol::Udp, Protocol::Tcp].map(|protocol| {
        let query = (ipv4().within(Destination, DOCKER_RESOLVER.ip().into()))
            .not_within(Source, BYPASS_SOURCE.into())
            .protocol(protocol.number())
            .port(DOCKER_RESOLVER.port());
        prepare(query).dnat_to((name_server, 53).into())
    });
    let left = ipv4().in_zone(DOCKER_ZONE, u16::MAX).then(Verdict::Accept);
    vec![
        chain("to_name_server", Nat, Output, -110, [left].into_iter().chain(translate)),
        chain("from_container", Nat, Postrouting, 90, [redirected(ipv4(), name_server).masquerade()]),
    ]
}

fn rewriting_chains(name_server: IpAddr) -> Vec<Chain> {
    let loopback = loopback().net();
    let later_query = redirected(ipv4().within(Source, loopback), name_server).reply(false);
    let hidden_query =
        redirected(ipv4().within(Source, IpAddr::from(Ipv4Addr::UNSPECIFIED).into()), name_server);
    let reply = |rule| redirected(rule, name_server).reply(true);
    let translated_reply = reply(ipv4().within(Destination, loopback));
    let mut chains = nat_chains(name_server, |query| query.set_source(Unspecified));
    chains.extend([
        // The kernel runs all NAT chains of the output hook at -100.
        chain("hide_source", Filter, Output, -101, [later_query.set_source(Unspecified)]),
        chain("restore_source", Filter, Postrouting, 0, [hidden_query.set_source(OriginalSource)]),
        chain(
            "hide_destination",
            Filter,
            Prerouting,
            5,
            [translated_reply.set_destination(ReplyDestination)],
        ),
        chain("restore_destination", Filter, Input, 90, [reply(ipv4()).set_destination(OriginalSource)]),
    ]);
    chains
}

/// The guard keeps neighbours from the container's loopback listeners, as the kernel does without `route_localnet`.
fn localnet_chains(name_server: IpAddr) -> Vec<Chain> {
    let guard = [Source, Destination]
        .map(|end| ipv4().within(end, loopback().net()).not_arrived_on("lo").then(Verdict::Drop));
    let mut chains = nat_chains(name_server, |query| query);
    chains.push(chain(GUARD, Filter, Prerouting, -300, guard));
    chains
}
