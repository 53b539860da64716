//! Every chain and rule of the table, with its reason: the [`guards`], the [`forward`] path to a backend, the
//! [`return_path`], the [`name_server`]'s standby, the counts of [`handshakes`] and [`flows`], and network [`policy`].
//!
//! The rules depend on the node's addresses, the cluster's settings and the [`host`]'s firewall. Services and nodes are
//! elements of the sets in [`schema`](crate::schema), with a chain for each affinity timeout, each list of
//! [`source_ranges`] and each [`policy_class`]. No conntrack mark is read or written, and the packet mark is used only for the [`entry_node`].

pub mod entry_node;
pub mod flows;
mod forward;
mod guards;
pub mod handshakes;
pub mod host;
mod loopback;
mod name_server;
pub mod policy;
pub mod policy_class;
mod return_path;
pub mod source_ranges;

use std::time::Duration;

use ipnet::IpNet;
use selvedge_model::{Capabilities, Family, Protocol, Subnet, policy::Direction};
use selvedge_netlink::nftables::{
    self, BaseChain, ChainKind,
    Field::{self, Destination, OriginalDestination, OriginalPort, OriginalSource, TranslatedPort},
    Hook, Rule,
    Verdict::{Goto, Jump},
};
use selvedge_plan::{EncryptionMode, Local};

use self::guards::Guards;
pub use self::loopback::LoopbackRouting;
use crate::{
    Options,
    allocations::UNTRACKED_PRIORITY,
    ladder::Tier,
    schema::{At, Set, in_family, ip, timeout_chain},
    tunnel::Tunnel,
};

/// After reassembly and before conntrack.
const RAW: i32 = -300;
/// Ahead of Docker's and kube-proxy's -100: the first chain that translates a flow is the last to see it.
const DNAT: i32 = -110;
/// The last priority before the kernel runs the NAT chains of the output hook, whatever their own priorities are.
const BEFORE_NAT: i32 = -101;
const FILTER: i32 = 0;
/// After the chains in which others set marks, and before the one in which firewalld checks the reverse path.
const BEFORE_ROUTING: i32 = 5;
/// After the host's firewall, which would drop a packet for 127.0.0.1 that arrives on another link than `lo`.
const BEFORE_DELIVERY: i32 = 90;
/// Ahead of our own source translation, after which no further NAT chain runs.
const REMEMBER: i32 = 80;
/// Ahead of the usual 100, for the same reason as `DNAT`.
const SNAT: i32 = 90;
/// After the host's own source NAT, which is at 100, or with firewalld at 110.
const EGRESS: i32 = 120;

/// The base chains through which new connections are translated.
pub const DNAT_CHAINS: [&str; 2] = ["arriving", "from_host"];

pub struct Chain {
    pub name: String,
    pub base: Option<BaseChain>,
    pub rules: Vec<Rule>,
    /// The sets that belong to its rules.
    pub meters: Vec<nftables::Set>,
}

/// The table's chains, in the order in which a new generation of the table adds them.
pub struct Ruleset {
    /// Regular chains, which packets reach only by a jump. Each comes after the chains that it jumps to.
    pub inner: Vec<Chain>,
    /// Base chains that only record affinity and flows. They are added before `hooks`, so that no client is missed during the
    /// switch.
    pub observers: Vec<Chain>,
    pub hooks: Vec<Chain>,
}

fn chain(name: impl Into<String>, rules: impl IntoIterator<Item = Rule>) -> Chain {
    Chain { name: name.into(), base: None, rules: rules.into_iter().collect(), meters: Vec::new() }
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
    pub fn new(local: &Local, options: &Options, loopback_routing: LoopbackRouting, top_tier: Tier) -> Self {
        use ChainKind::{Filter, Nat};
        use Hook::{Forward, Input, Output, Postrouting, Prerouting};

        let stacks: Vec<_> = local
            .families
            .iter()
            .map(|&family| Stack::new(local, options, family, loopback_routing))
            .collect();
        let each = |rules: fn(&Stack) -> Vec<Rule>| stacks.iter().flat_map(rules);
        let any = |rule: fn(&Stack) -> Option<Rule>| stacks.iter().filter_map(rule);
        let guards = Guards::new(local, options, &stacks);
        let in_overlay = |rule: Rule| local.overlay.as_ref().map(|_| rule);

        let mut inner = flows::chains(local, &stacks, options.records_flows);
        inner.extend(host::ENTRIES.map(|entry| chain(entry, [])));
        inner.extend(stacks.iter().flat_map(Stack::name_server_chains));
        inner.extend(guards.inner);
        inner.push(handshakes::counting_chain(&stacks));
        inner.extend(local.overlay.as_ref().map(|_| entry_node::marking_chain()));
        inner.extend(stacks.iter().flat_map(|stack| stack.forward_chains(top_tier)));
        inner.extend(stacks.iter().flat_map(Stack::return_chains));
        if local.has_policy {
            inner.extend(policy::chains(local));
        }
        let judge = |rule, direction| local.has_policy.then(|| policy::enter(rule, direction));

        // Every base chain costs every packet some time, so unrelated rules share a chain where they can.
        let before_routing = any(Stack::hide_loopback_destination).chain(in_overlay(entry_node::mark_ours()));
        let before_delivery = guards
            .input
            .into_iter()
            .chain(any(Stack::restore_loopback_destination))
            .chain([handshakes::enter()])
            .chain(judge(Rule::default().not_arrived_on("lo"), Direction::Egress));
        // A packet with a wrong checksum, for one, is not translated or routed as the others of its flow are.
        let not_for_fast_path = in_overlay(Rule::default().without_flow().set_priority(UNTRACKED_PRIORITY));
        let forwarded = (guards.forward.into_iter())
            .chain(not_for_fast_path.filter(|_| options.fast_path))
            .chain(in_overlay(entry_node::unmark()))
            .chain(
                (local.network.capabilities.overlay)
                    .then(|| Rule::default().not_established().then(Jump(host::FORWARD.into()))),
            )
            .chain(judge(Rule::default(), Direction::Egress));
        let leaving = any(Stack::restore_loopback_source)
            .chain(any(Stack::drop_invalid_egress))
            .chain(each(Stack::untranslated))
            .chain([handshakes::enter()]);
        let mut hooks = vec![
            hooked("guard", Filter, Prerouting, RAW, guards.prerouting),
            hooked(DNAT_CHAINS[0], Nat, Prerouting, DNAT, each(Stack::arriving)),
            hooked("before_routing", Filter, Prerouting, BEFORE_ROUTING, before_routing),
            hooked("before_delivery", Filter, Input, BEFORE_DELIVERY, before_delivery),
            hooked("forwarded", Filter, Forward, FILTER, forwarded),
            hooked("to_workloads", Filter, Forward, FILTER + 1, judge(Rule::default(), Direction::Ingress)),
            hooked("overlay_out", Filter, Output, RAW, guards.output),
            hooked(
                "before_nat",
                Filter,
                Output,
                BEFORE_NAT,
                guards.tracked_output.into_iter().chain(any(Stack::hide_loopback_source_again)),
            ),
            hooked(DNAT_CHAINS[1], Nat, Output, DNAT, each(Stack::sent_by_host)),
            hooked("leaving", Filter, Postrouting, FILTER, leaving),
            hooked("return_path", Nat, Postrouting, SNAT, each(Stack::return_path)),
            hooked("egress", Nat, Postrouting, EGRESS, each(Stack::egress)),
            hooked("to_closed_dns", Nat, Input, SNAT, any(Stack::lift_refusal_limit)),
        ];
        hooks.retain(|chain| !chain.rules.is_empty());
        let remember = || {
            let affinity =
                each(|stack| vec![stack.rule().translated(true).then(Goto(stack.name("remember")))]);
            // The reset for a refused connection comes here too.
            [Rule::default().new_flow().then(Jump(flows::PASSING.into()))].into_iter().chain(affinity)
        };
        let observers = vec![
            hooked("remember_routed", Nat, Hook::Postrouting, REMEMBER, remember()),
            hooked("remember_local", Nat, Hook::Input, REMEMBER, remember()),
        ];
        Self { inner, observers, hooks }
    }

    pub fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.inner.iter().chain(&self.observers).chain(&self.hooks)
    }
}

/// The chain that records a client's affinity to the backend that it was just given. A timeout is a constant in its
/// rule, so there is one such chain for each timeout in use.
pub fn remember_for(family: Family, timeout: Duration, ports: PortMatch) -> Chain {
    let key = [OriginalDestination, Field::Protocol, ports.field(OriginalPort), OriginalSource];
    let affinity = Set::Affinity.name(family);
    let update =
        |rule: Rule| rule.update(&affinity, &key, &[Destination, ports.field(TranslatedPort)], timeout);
    chain(timeout_chain(family, timeout), per_protocol(family).map(update))
}

/// Whether the keys and values of the table's sets contain a flow's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PortMatch {
    Exact,
    /// Every port is looked up as 0.
    Any,
}

impl PortMatch {
    pub fn of(capabilities: Capabilities) -> Self {
        if capabilities.any_port_frontends { Self::Any } else { Self::Exact }
    }

    /// The field that stands for `port` in a key or a value.
    fn field(self, port: Field) -> Field {
        if self == Self::Any { Field::MaskedPort(0) } else { port }
    }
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

impl At {
    fn address(self) -> Field {
        if self == Self::Exact { Destination } else { Field::Unspecified }
    }

    fn word(self) -> &'static str {
        if self == Self::Exact { "exact" } else { "any" }
    }
}

/// The rules of one address family.
struct Stack {
    family: Family,
    capabilities: Capabilities,
    ports: PortMatch,
    tunnel: Tunnel,
    services: Vec<Subnet>,
    /// This node's subnet, if the node is part of the overlay.
    subnet: Option<Subnet>,
    /// See [`OverlayConfig::attached`](selvedge_plan::OverlayConfig::attached).
    attached: Vec<Subnet>,
    /// Whether other nodes send replies back to this one.
    gets_replies: bool,
    has_policy: bool,
    /// None unless some packets are encrypted.
    encrypted_mtu: Option<u32>,
    loopback_routing: LoopbackRouting,
    workload_links: &'static str,
}

impl Stack {
    fn new(local: &Local, options: &Options, family: Family, loopback_routing: LoopbackRouting) -> Self {
        let services = local.network.services.iter().copied().filter(|range| range.family() == family);
        let subnet = local.overlay.as_ref().and_then(|config| config.subnet(family));
        let attached = local
            .overlay
            .iter()
            .flat_map(|config| &config.attached)
            .filter(|net| net.family() == family)
            .copied()
            .collect();
        let gets_replies = local.overlay.as_ref().is_some_and(|config| config.has_node_number);
        Self {
            family,
            capabilities: local.network.capabilities,
            ports: PortMatch::of(local.network.capabilities),
            tunnel: Tunnel::of(&local.network),
            services: services.collect(),
            subnet,
            attached,
            gets_replies,
            has_policy: local.has_policy,
            encrypted_mtu: (local.overlay.as_ref())
                .filter(|config| config.encryption != EncryptionMode::Off)
                .map(|config| config.encrypted_mtu),
            loopback_routing,
            workload_links: options.workload_links,
        }
    }

    fn rule(&self) -> Rule {
        Rule::on(ip(self.family))
    }

    /// A rule for the packets that another node sent through the tunnel.
    fn arrived_by_tunnel(&self) -> Rule {
        self.rule().arrived_on_any(self.tunnel.links())
    }

    fn name(&self, name: &str) -> String {
        in_family(name, self.family)
    }

    fn set(&self, set: Set) -> String {
        set.name(self.family)
    }

    /// The lookup key of a packet's frontend, followed by the `more` fields.
    fn key(&self, at: At, more: &[Field]) -> Vec<Field> {
        [&[at.address(), Field::Protocol, self.ports.field(Field::Port)], more].concat()
    }

    /// Like [`key`](Self::key), for a packet that has already been translated.
    fn original_key(&self, at: At, more: &[Field]) -> Vec<Field> {
        let address = if at == At::Exact { OriginalDestination } else { Field::Unspecified };
        [&[address, Field::Protocol, self.ports.field(OriginalPort)], more].concat()
    }

    /// A rule for the packets that have a workload's address in `field`.
    fn workload(&self, field: Field) -> Rule {
        self.rule().in_set(&[field], &self.set(Set::Workloads))
    }

    /// A rule for the packets whose frontend is in `set`.
    fn having(&self, at: At, set: Set) -> Rule {
        self.rule().in_set(&self.key(at, &[]), &self.set(set))
    }
}
