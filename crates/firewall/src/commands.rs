//! The shell commands that let a dropped packet through, in the terms of the program that manages the chain.
//!
//! There are none for a table or chain whose name `nft` cannot parse.

use std::ops::RangeInclusive;

use selvedge_model::{Family, Protocol};
use selvedge_netlink::nftables::Hook;

use crate::{Backend, ChainRef, Path, Rule, Table, cluster_traffic::Traffic};

/// The program with which the operator manages the chain.
enum Manager<'a> {
    Ufw,
    Firewalld { zone: &'a str },
    Iptables,
    Nft,
}

impl Path<'_> {
    /// The name under which the operator knows this firewall.
    pub fn firewall_name(&self) -> String {
        match self.manager() {
            Manager::Ufw => "ufw".into(),
            Manager::Firewalld { zone } => format!("zone {} of firewalld", zone.escape_debug()),
            Manager::Iptables | Manager::Nft => self.base.to_string(),
        }
    }

    /// The commands accept the ports just before the point where the packet is dropped, so that earlier rules, such as
    /// a ban list, still apply.
    pub fn commands_to_open(&self, protocol: Protocol, ports: RangeInclusive<u16>) -> Vec<String> {
        let dashed = match ports.into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        let with_colon = dashed.replace('-', ":");
        let dropping_chain = self.dropping_chain();
        match self.manager() {
            // ufw has no rules for SCTP.
            Manager::Ufw if protocol != Protocol::Sctp => {
                self.ufw_allow("", &format!("{with_colon}/{protocol}"))
            }
            Manager::Firewalld { zone }
                if dropping_chain.ends_with("_deny") || dropping_chain.ends_with("_pre") =>
            {
                let rule = format!("rule priority=-32768 port port={dashed} protocol={protocol} accept");
                firewall_cmd(zone, &format!("--add-rich-rule='{rule}'"))
            }
            Manager::Firewalld { zone } => firewall_cmd(zone, &format!("--add-port={dashed}/{protocol}")),
            Manager::Ufw | Manager::Iptables => {
                let mut rules = self.base.chain.rules.iter();
                let chain = quoted(self.base.name);
                let position =
                    self.last_rule.and_then(|last| rules.position(|rule| std::ptr::eq(rule, last)));
                let insertion =
                    position.map_or(format!("-A {chain}"), |index| format!("-I {chain} {}", index + 1));
                vec![format!("{} {insertion} -p {protocol} --dport {with_colon} -j ACCEPT", self.iptables())]
            }
            Manager::Nft => {
                let Some(chain) = nft_chain(self.base) else { return Vec::new() };
                let insertion = match self.last_rule {
                    Some(rule) => format!("insert rule {chain} position {}", rule.handle),
                    None => format!("add rule {chain}"),
                };
                vec![format!("nft {insertion} {protocol} dport {dashed} accept")]
            }
        }
    }

    pub(crate) fn commands_to_forward(&self, traffic: Traffic) -> Vec<String> {
        let manager = self.manager();
        let chain = quoted(self.base.name);
        let iptables = |packets: String| format!("{} -I {chain} {packets} -j ACCEPT", self.iptables());
        let nft = |packets: String| {
            nft_chain(self.base).map(|chain| format!("nft insert rule {chain} {packets} accept"))
        };
        let Some(range) = traffic.workloads else {
            return match self.base.table.backend {
                Backend::Nftables { .. } => Vec::from_iter(nft("ct status dnat".into())),
                _ => vec![iptables("-m conntrack --ctstate DNAT".into())],
            };
        };
        // If the addresses of other nodes' workloads are unknown, their traffic is matched by the overlay interface.
        let overlay = traffic.is_only_this_nodes.then_some(traffic.links.overlay);
        let both_ways = |by_address: [&str; 2], by_link: [&str; 2]| {
            let by_link =
                overlay.into_iter().flat_map(|link| by_link.map(|option| format!("{option} {link}")));
            Vec::from_iter(by_address.map(|option| format!("{option} {range}")).into_iter().chain(by_link))
                .into_iter()
        };
        match manager {
            Manager::Ufw => both_ways(["from", "to"], ["in on", "out on"])
                .flat_map(|packets| self.ufw_allow("route ", &packets))
                .collect(),
            Manager::Firewalld { .. } => {
                let link = overlay.map(|link| format!("--add-interface={link}"));
                let options = [Some(format!("--add-source={range}")), link];
                options.into_iter().flatten().flat_map(|option| firewall_cmd("trusted", &option)).collect()
            }
            _ if self.base.table.backend == Backend::IptablesLegacy => {
                both_ways(["-s", "-d"], ["-i", "-o"]).map(iptables).collect()
            }
            // iptables-nft can read these rules too.
            Manager::Iptables | Manager::Nft => {
                let by_address = match traffic.family {
                    Family::V4 => ["ip saddr", "ip daddr"],
                    Family::V6 => ["ip6 saddr", "ip6 daddr"],
                };
                both_ways(by_address, ["iifname", "oifname"]).filter_map(nft).collect()
            }
        }
    }

    /// Commands that neutralise a `rule` that drops the cluster's `traffic`. Forwarded traffic is accepted ahead of the rule,
    /// which so stays in force for other traffic. With ufw and firewalld no rule is deleted, because they would restore it.
    pub(crate) fn commands_to_undo(&self, chain: ChainRef<'_>, rule: &Rule, traffic: Traffic) -> Vec<String> {
        let handle = rule.handle;
        match self.manager() {
            _ if self.base.chain.base.is_some_and(|base| base.hook == Hook::Forward) => {
                self.commands_to_forward(traffic)
            }
            Manager::Ufw => traffic
                .workloads
                .iter()
                .flat_map(|range| self.ufw_allow("", &format!("from {range}")))
                .collect(),
            // A zone for the cluster's sources takes precedence.
            Manager::Firewalld { .. } => self.commands_to_forward(traffic),
            _ if chain.table.backend == Backend::IptablesLegacy => {
                vec![format!("{} -D {} {handle}", self.iptables(), quoted(chain.name))]
            }
            _ => Vec::from_iter(
                nft_chain(chain).map(|chain| format!("nft delete rule {chain} handle {handle}")),
            ),
        }
    }

    fn dropping_chain(&self) -> &str {
        self.dropped_by.map_or("", |(chain, _)| chain.name)
    }

    /// `prepend` gets ahead of a rule that denies, but skips one that differs only in its action, which `allow` replaces.
    fn ufw_allow(&self, route: &str, packets: &str) -> Vec<String> {
        let is_denied =
            ["-user-input", "-user-forward"].iter().any(|end| self.dropping_chain().ends_with(end));
        let verbs = if is_denied { &["prepend allow", "allow"][..] } else { &["allow"] };
        verbs.iter().map(|verb| format!("ufw {route}{verb} {packets}")).collect()
    }

    /// ufw or firewalld counts as the manager only if the packet reaches its chains. Otherwise its rules could not
    /// accept the packet.
    fn manager(&self) -> Manager<'_> {
        let table = self.base.table;
        let is_firewalld = table.name == "firewalld" || table.chains.contains_key("INPUT_direct");
        for chain in &self.visited {
            let of_ufw = chain.strip_prefix("ufw-").or(chain.strip_prefix("ufw6-"));
            if matches!(of_ufw, Some("user-input" | "user-forward")) {
                return Manager::Ufw;
            }
            let name = chain.strip_prefix("filter_").unwrap_or(chain);
            let zone = name.strip_prefix("IN_").or(name.strip_prefix("FWD_"));
            if let Some(zone) = zone.filter(|zone| is_firewalld && !zone.starts_with("policy_")) {
                return Manager::Firewalld { zone };
            }
        }
        if matches!(table.backend, Backend::Nftables { .. }) { Manager::Nft } else { Manager::Iptables }
    }

    /// The iptables command, with its `-t` option. On a host without legacy tables, plain `iptables` is assumed to be
    /// iptables-nft.
    fn iptables(&self) -> String {
        let table = self.base.table;
        let is_legacy = |table: &Table| table.backend == Backend::IptablesLegacy;
        let program = match self.ruleset.tables.iter().any(is_legacy) {
            true => table.iptables(),
            false => table.iptables().trim_end_matches("-nft"),
        };
        if table.name == "filter" { program.into() } else { format!("{program} -t {}", quoted(&table.name)) }
    }
}

/// Changes both the runtime and the permanent configuration. A permanent change and a reload would discard the
/// operator's other runtime changes.
fn firewall_cmd(zone: &str, options: &str) -> Vec<String> {
    ["", "--permanent "].map(|when| format!("firewall-cmd {when}--zone={} {options}", quoted(zone))).into()
}

/// The chain as `FAMILY TABLE CHAIN`. None if `nft` would parse part of a name as its own syntax.
fn nft_chain(chain: ChainRef<'_>) -> Option<String> {
    let is_identifier = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphabetic() || "_.".contains(first))
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "/-_.".contains(letter))
    };
    (is_identifier(&chain.table.name) && is_identifier(chain.name))
        .then(|| format!("{} {} {}", chain.table.nft_family(), chain.table.name, chain.name))
}

fn quoted(word: &str) -> String {
    shlex::try_quote(&word.replace(char::is_control, "?")).map_or_else(|_| "''".into(), Into::into)
}
