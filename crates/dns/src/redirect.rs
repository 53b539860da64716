//! The nftables table in a Docker container that sends its DNS queries to the cluster's name server.
//!
//! Docker's containers ask 127.0.0.11. The resolver there knows only its own host, ignores Compose projects, and cannot
//! be configured by a network driver. So this table translates that address before Docker's own rules do.
//!
//! The kernel routes no packet from or to 127.0.0.0/8 by another link than `lo`. As on the host, a translated packet
//! therefore shows another address during each route lookup. A user namespace may not rewrite headers, and uses
//! `route_localnet` instead.

use std::{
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

pub const TABLE: &str = "selvedge_dns";
pub(crate) const DOCKER_RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11)), 53);
/// Queries from this address still reach Docker's resolver.
pub(crate) const BYPASS_SOURCE: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 74, 72));

const ROUTE_LOCALNET: &str = "ipv4/conf/all/route_localnet";
/// The chain that only a table which relies on [`ROUTE_LOCALNET`] has.
const GUARD: &str = "guard";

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

    /// Adds a table that outlives the agent, unless there is one.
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
        result.or_else(|error| if has_kind(&error, ErrorKind::AlreadyExists) { Ok(()) } else { Err(error) })
    }

    /// Replaces the table with one that vanishes when this value is dropped or the agent is killed, or with one that
    /// does not. That fails before Linux 5.12, and in a user namespace.
    pub fn replace(&mut self, name_server: IpAddr, is_owned: bool) -> Result<()> {
        let mut batch = Batch::new(TABLE);
        batch.delete_table();
        if is_owned {
            batch.add_owned_table();
        } else {
            batch.add_table();
        }
        self.nftables.commit(with_chains(batch, rewriting_chains(name_server)))
    }

    /// Returns whether there was a table.
    pub fn remove(&mut self) -> Result<bool> {
        if !self.exists()? {
            return Ok(false);
        }
        if self.nftables.chains()?.iter().any(|chain| chain.table == TABLE && chain.name == GUARD) {
            namespace::within(&self.namespace, || sysctl::set(ROUTE_LOCALNET, 0))??;
        }
        let mut batch = Batch::new(TABLE);
        batch.delete_table();
        self.nftables.commit(batch).map(|()| true)
    }

    /// Deletes the UDP flows to Docker's resolver, or those to the cluster's. A client that keeps its port, as nginx
    /// does, would otherwise stay with the resolver that it asked first.
    pub fn forget_flows(&self, to_docker: bool) -> Result<()> {
        let mut conntrack = namespace::within(&self.namespace, Conntrack::open)??;
        let mut stale = Vec::new();
        conntrack.for_each(|flow| {
            let is_query = flow.protocol == Protocol::Udp.number()
                && flow.destination == DOCKER_RESOLVER
                && flow.client.ip() != BYPASS_SOURCE;
            if is_query && flow.translated_to.is_none_or(|to| to.ip().is_loopback()) == to_docker {
                stale.push(flow);
            }
        })?;
        stale.iter().try_for_each(|flow| conntrack.delete(flow))
    }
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
    vec![
        chain("to_name_server", Nat, Output, -110, translate),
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
