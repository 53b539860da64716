//! Every chain and rule of the table, with its reason.
//!
//! The rules depend on the node's addresses and on nothing else: services are only elements of the sets in
//! [`schema`](crate::schema). No packet mark and no conntrack mark is read or written.

use std::time::Duration;

use ipnet::IpNet;
use selvedge_model::{Family, Protocol, SERVER_PORT, Subnet};
use selvedge_netlink::nftables::{
    BaseChain, ChainKind,
    Field::{self, Destination, OriginalDestination, OriginalPort, OriginalSource, Source, TranslatedPort},
    Hook, Ip, Rule,
    Verdict::{Accept, Drop, Goto, Jump, Return},
};
use selvedge_plan::Local;

use crate::{
    DEVICE, Options,
    ladder::Tier,
    schema::{OUTSIDE_SLOTS, Set, in_family, ip, tier_name, timeout_chain},
};

/// After reassembly and before conntrack.
const RAW: i32 = -300;
/// Ahead of Docker's and kube-proxy's -100: the first chain that translates a flow is the last to see it.
const DNAT: i32 = -110;
const FILTER: i32 = 0;
/// Ahead of our own source translation, after which no further NAT chain runs.
const REMEMBER: i32 = 80;
/// Ahead of the usual 100, for the same reason as `DNAT`.
const SNAT: i32 = 90;

pub struct Chain {
    pub name: String,
    pub base: Option<BaseChain>,
    pub rules: Vec<Rule>,
}

/// In the order in which a successor comes to life.
pub struct Ruleset {
    /// No packet reaches these by itself. Each comes after those that it leads to.
    pub inner: Vec<Chain>,
    /// These only take notes. They start first, so that no client is forgotten during the handover.
    pub observers: Vec<Chain>,
    pub hooks: Vec<Chain>,
}

fn chain(name: impl Into<String>, rules: impl IntoIterator<Item = Rule>) -> Chain {
    Chain { name: name.into(), base: None, rules: rules.into_iter().collect() }
}

fn hooked(
    name: &str,
    kind: ChainKind,
    hook: Hook,
    priority: i32,
    rules: impl IntoIterator<Item = Rule>,
) -> Chain {
    Chain { base: Some(BaseChain { kind, hook, priority }), ..chain(name, rules) }
}

impl Ruleset {
    pub fn new(local: &Local, options: &Options) -> Self {
        use ChainKind::{Filter, Nat};

        let ranges = local.network.workloads.iter().zip(&local.network.services).zip(&local.subnets);
        let stacks: Vec<_> =
            ranges.map(|((&workloads, &services), &subnet)| Stack { workloads, services, subnet }).collect();
        let each = |rules: fn(&Stack) -> Vec<Rule>| stacks.iter().flat_map(rules);

        let underlay = Family::of(local.address);
        let peers = Set::Peers.name(underlay);
        // The port may be shared with other overlays, so only the VNI says that a packet is ours.
        let vxlan = |rule: Rule| {
            let vxlan = local.network.vxlan;
            rule.protocol(Protocol::Udp.number())
                .port(vxlan.port)
                .transport_bytes(12, &vxlan.vni.to_be_bytes()[1..])
        };
        let outer = || vxlan(Rule::on(ip(underlay)));
        let untracked = |rule: Rule| (!options.track_overlay).then(|| rule.notrack().then(Accept));

        // A workload sends from the address that is routed to its link, or not at all. Its neighbours are
        // permanent, so it needs no link-local traffic, and cannot pose as a router.
        let from_workload = [Rule::default().fails_reverse_path().then(Drop), to_loopback().then(Drop)]
            .into_iter()
            .chain(each(|stack| vec![stack.rule().within(Source, stack.subnet.net()).then(Accept)]))
            .chain([Rule::default().then(Drop)]);
        let guard =
            [Rule::default().arrived_on_any(options.workload_links).then(Goto("from_workload".into()))]
                .into_iter()
                .chain(untracked(outer().in_set(&[Source], &peers)))
                .chain(each(Stack::guard));

        let mut inner = vec![chain("from_workload", from_workload)];
        inner.extend(stacks.iter().flat_map(Stack::chains));
        let remember =
            || each(|stack| vec![stack.rule().translated(true).then(Goto(stack.name("remember")))]);
        Self {
            inner,
            observers: vec![
                hooked("remember_routed", Nat, Hook::Postrouting, REMEMBER, remember()),
                hooked("remember_local", Nat, Hook::Input, REMEMBER, remember()),
            ],
            hooks: vec![
                hooked("guard", Filter, Hook::Prerouting, RAW, guard),
                hooked("overlay_out", Filter, Hook::Output, RAW, untracked(outer())),
                // After translation, so that no service can carry a stranger's datagram to the device.
                hooked(
                    "overlay_in",
                    Filter,
                    Hook::Input,
                    FILTER,
                    [outer().not_in_set(&[Source], &peers).then(Drop)],
                ),
                // A workload's own datagram would be masqueraded to this node's address, which peers trust.
                hooked("overlay_transit", Filter, Hook::Forward, FILTER, [vxlan(Rule::default()).then(Drop)]),
                hooked("arriving", Nat, Hook::Prerouting, DNAT, each(Stack::arriving)),
                hooked("from_host", Nat, Hook::Output, DNAT, each(Stack::sent_by_host)),
                hooked("return_path", Nat, Hook::Postrouting, SNAT, each(Stack::return_path)),
                hooked("untranslated", Filter, Hook::Postrouting, FILTER, each(Stack::untranslated)),
            ],
        }
    }

    pub fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.inner.iter().chain(&self.observers).chain(&self.hooks)
    }
}

/// Ties a client to the backend that it was just given. A timeout is a constant of its rule, so there is
/// one such chain for each timeout in use.
pub fn remember_for(family: Family, timeout: Duration) -> Chain {
    let key = [OriginalDestination, Field::Protocol, OriginalPort, OriginalSource];
    let affinity = Set::Affinity.name(family);
    let update = |rule: Rule| rule.update(&affinity, &key, &[Destination, TranslatedPort], timeout);
    chain(timeout_chain(family, timeout), per_protocol(family).map(update))
}

/// `nft` can only read back a rule about a flow's original port if the rule names one protocol.
fn per_protocol(family: Family) -> impl Iterator<Item = Rule> {
    Protocol::ALL.into_iter().map(move |protocol| Rule::on(ip(family)).protocol(protocol.number()))
}

fn loopback(family: Family) -> IpNet {
    match family {
        Family::V4 => IpNet::new_assert([127, 0, 0, 0].into(), 8),
        Family::V6 => IpNet::new_assert(std::net::Ipv6Addr::LOCALHOST.into(), 128),
    }
}

fn to_loopback() -> Rule {
    Rule::on(Ip::V4).within(Destination, loopback(Family::V4))
}

/// Whether a frontend is looked up by the packet's destination, or as being at any address.
#[derive(Clone, Copy, PartialEq)]
enum At {
    Exact,
    Any,
}

impl At {
    const BOTH: [Self; 2] = [Self::Exact, Self::Any];

    /// The frontend that a packet is for, then `more`.
    fn key(self, more: &[Field]) -> Vec<Field> {
        [&[self.address(), Field::Protocol, Field::Port], more].concat()
    }

    fn address(self) -> Field {
        if self == Self::Exact { Destination } else { Field::Unspecified }
    }

    fn word(self) -> &'static str {
        if self == Self::Exact { "exact" } else { "any" }
    }

    /// The same for a packet that has been translated.
    fn original_key(self, more: &[Field]) -> Vec<Field> {
        let address = if self == Self::Exact { OriginalDestination } else { Field::Unspecified };
        [&[address, Field::Protocol, OriginalPort], more].concat()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum View {
    Inside,
    Outside,
}

/// The rules of one address family.
struct Stack {
    workloads: Subnet,
    services: Subnet,
    /// This node's part of `workloads`.
    subnet: Subnet,
}

/// Names.
impl Stack {
    fn family(&self) -> Family {
        self.subnet.family()
    }

    fn rule(&self) -> Rule {
        Rule::on(ip(self.family()))
    }

    fn name(&self, name: &str) -> String {
        in_family(name, self.family())
    }

    fn set(&self, set: Set) -> String {
        set.name(self.family())
    }

    fn step(&self, view: View, at: At, step: &str) -> String {
        let view = if view == View::Inside { "inside" } else { "outside" };
        self.name(&format!("{view}_{}{step}", at.word()))
    }

    fn sources_chain(&self, at: At) -> String {
        self.name(&format!("sources_{}", at.word()))
    }

    fn rungs(&self, view: View, at: At, tier: Tier) -> String {
        self.step(view, at, &format!("_{}", tier_name(tier)))
    }

    /// A rule for the packets whose frontend is in `set`.
    fn having(&self, at: At, set: Set) -> Rule {
        self.rule().in_set(&at.key(&[]), &self.set(set))
    }
}

/// What the hooks do.
impl Stack {
    fn guard(&self) -> Vec<Rule> {
        // Being inside is decided by the source address, so nobody outside may claim one.
        let spoofed =
            self.rule().within(Source, self.workloads.net()).not_arrived_on(DEVICE).fails_reverse_path();
        let mut rules = vec![spoofed.then(Drop)];
        if self.family() == Family::V4 {
            // Serving 127.0.0.1 takes route_localnet, which would let neighbours reach loopback listeners.
            let from_loopback = self.rule().within(Source, loopback(Family::V4));
            rules.extend([to_loopback(), from_loopback].map(|rule| rule.not_arrived_on("lo").then(Drop)));
        }
        rules
    }

    fn arriving(&self) -> Vec<Rule> {
        vec![
            self.rule().within(Source, self.workloads.net()).then(Goto(self.name("inside"))),
            // A neighbour that routes the cluster's ranges to a node gets no further than what is published.
            self.rule().within(Destination, self.services.net()).then(Drop),
            self.rule().within(Destination, self.workloads.net()).then(Drop),
            self.rule().then(Goto(self.name("outside"))),
        ]
    }

    fn sent_by_host(&self) -> Vec<Rule> {
        vec![self.rule().then(Goto(self.name("inside")))]
    }

    /// The source is changed only where the reply would otherwise not pass this node. Its port is kept where
    /// it can be: a random one can meet another connection's TIME_WAIT at the backend, and cost a second SYN.
    fn return_path(&self) -> Vec<Rule> {
        let (here, cluster, gateway) = (self.subnet.net(), self.workloads.net(), self.subnet.gateway());
        let mut rules = vec![
            // A backend that was given its own request would answer itself directly.
            self.rule().in_set(&[Source, Destination], &self.set(Set::Hairpin)).snat_to(gateway),
            self.rule().within(Source, loopback(self.family())).within(Destination, cluster).snat_to(gateway),
            // A workload of this node has no other way to answer.
            self.rule().within(Destination, here).then(Accept),
            self.rule().within(Source, here).within(Destination, cluster).then(Accept),
            // Nobody outside the cluster has a route to a workload.
            self.rule().within(Source, here).masquerade(),
            // A workload on another node would answer a foreign client by its own node.
            self.rule().within(Destination, cluster).snat_to(gateway),
            self.rule().translated(false).then(Return),
        ];
        // What is left goes to a backend outside the cluster, if it was we who translated it.
        for at in At::BOTH {
            let ours = |rule: Rule| rule.in_set(&at.original_key(&[]), &self.set(Set::Frontends));
            rules.extend(per_protocol(self.family()).map(|rule| ours(rule).masquerade()));
        }
        rules
    }

    /// A packet that conntrack finds invalid skips every NAT chain.
    fn untranslated(&self) -> Vec<Rule> {
        vec![self.rule().within(Destination, self.services.net()).then(Drop)]
    }
}

/// The way of a first packet to its backend.
impl Stack {
    fn chains(&self) -> Vec<Chain> {
        let mut chains = vec![self.refuse(), self.remember()];
        chains.extend(At::BOTH.map(|at| self.check_source(at)));
        for view in [View::Inside, View::Outside] {
            for at in At::BOTH {
                chains.extend(Tier::ALL.map(|tier| self.ladder(view, at, tier)));
                chains.extend([self.pick(view, at), self.admit(view, at)]);
            }
            chains.push(self.find(view));
        }
        chains
    }

    /// Finds the frontend. One at the exact address wins over one at any address.
    fn find(&self, view: View) -> Chain {
        let mut rules = vec![
            self.having(At::Exact, Set::Frontends).then(Jump(self.step(view, At::Exact, ""))),
            self.rule().within(Destination, self.services.net()).then(Goto(self.name("refuse"))),
            self.rule().not_in_set(&At::Any.key(&[]), &self.set(Set::Frontends)).then(Return),
            self.rule().not_to_this_host().then(Return),
            self.having(At::Exact, Set::Left).then(Return),
        ];
        if self.family() == Family::V6 {
            // A packet from ::1 cannot leave the host. Refused at once, a client goes on to 127.0.0.1.
            rules.push(self.rule().within(Destination, loopback(Family::V6)).then(Goto(self.name("refuse"))));
        }
        rules.push(self.rule().then(Goto(self.step(view, At::Any, ""))));
        chain(self.name(if view == View::Inside { "inside" } else { "outside" }), rules)
    }

    /// Source ranges come first, so that affinity cannot keep a client in that is no longer allowed.
    fn admit(&self, view: View, at: At) -> Chain {
        let mut rules = Vec::new();
        if at == At::Exact {
            rules.push(self.having(at, Set::Published).not_to_this_host().then(Return));
        }
        rules.extend([
            self.having(at, Set::Restricted).then(Jump(self.sources_chain(at))),
            self.having(at, Set::Sticky).dnat_from(&At::Exact.key(&[Source]), &self.set(Set::Affinity)),
        ]);
        if view == View::Outside {
            rules.push(self.having(at, Set::Split).then(Goto(self.step(View::Outside, at, "_pick"))));
        }
        rules.push(Rule::default().then(Goto(self.step(View::Inside, at, "_pick"))));
        chain(self.step(view, at, ""), rules)
    }

    fn check_source(&self, at: At) -> Chain {
        let key = [at.address(), Field::Port, Source];
        let drop_others = |protocol: Protocol| {
            self.rule()
                .protocol(protocol.number())
                .not_in_set(&key, &self.set(Set::Allowed(protocol)))
                .then(Drop)
        };
        chain(self.sources_chain(at), Protocol::ALL.map(drop_others))
    }

    /// Enters the [`ladder`](crate::ladder) at the right height.
    fn pick(&self, view: View, at: At) -> Chain {
        let enter = |tier| {
            let rule = if tier == Tier::Few { Rule::default() } else { self.having(at, Set::Tier(tier)) };
            rule.then(Goto(self.rungs(view, at, tier)))
        };
        chain(self.step(view, at, "_pick"), Tier::ALL.into_iter().rev().map(enter))
    }

    fn ladder(&self, view: View, at: At, tier: Tier) -> Chain {
        let offset = if view == View::Inside { 0 } else { OUTSIDE_SLOTS };
        let draw = |modulus| {
            self.rule().dnat_from(&at.key(&[Field::Random { modulus, offset }]), &self.set(Set::Backends))
        };
        let next = tier.below().map_or_else(|| self.name("refuse"), |below| self.rungs(view, at, below));
        chain(
            self.rungs(view, at, tier),
            tier.rungs().into_iter().map(draw).chain([Rule::default().then(Goto(next))]),
        )
    }

    fn refuse(&self) -> Chain {
        // SCTP ignores "port unreachable". Sent to a closed port of this node, it gets an answer that it heeds.
        let closed = (self.subnet.gateway(), SERVER_PORT).into();
        let rules = [
            Rule::default().protocol(Protocol::Tcp.number()).reset(),
            self.rule().protocol(Protocol::Sctp.number()).dnat_to(closed),
            Rule::default().reject(),
        ];
        chain(self.name("refuse"), rules)
    }

    /// The backend is checked again here. Otherwise a busy client could write back, and so keep for ever,
    /// the entry of a backend that has just left.
    fn remember(&self) -> Chain {
        let rules = At::BOTH.into_iter().flat_map(|at| {
            per_protocol(self.family()).map(move |rule| {
                rule.in_set(&at.original_key(&[Destination, TranslatedPort]), &self.set(Set::StickyBackends))
                    .verdict_from(&at.original_key(&[]), &self.set(Set::Timeouts))
            })
        });
        chain(self.name("remember"), rules)
    }
}
