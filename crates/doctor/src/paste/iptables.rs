//! `iptables -L`, with any of `-v`, `-n` and `--line-numbers`; and `iptables-save` or `iptables -S`.

use super::{
    Line,
    firewall::{Action, FirewallRule, is_anywhere, protocol, set_mark, translate},
    words::is_unclosed,
};
use crate::facts::{Host, Location, Owner, Tool};

const OTHER: Line<'static> = Line::Other(Tool::Iptables);
const INCOMPLETE: Line<'static> = Line::Incomplete(Tool::Iptables);
const NO_ENDPOINTS: &str = "has no endpoints";

pub fn read<'a>(_: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    // `iptables-save -c` begins a rule with its counters.
    let words =
        if words.first()?.starts_with('[') && words.get(1) == Some(&"-A") { &words[1..] } else { words };
    let rule = match words {
        ["*mangle" | "*nat" | "*filter" | "*raw" | "*security"] => return Some(Line::Table(Tool::Iptables)),
        ["COMMIT"] => return Some(Line::Commit),
        ["#", "Generated" | "Completed" | "Warning:", ..] | ["-P", _, _] => return Some(OTHER),
        ["-N", chain] => return Some(Line::Declaration(chain)),
        [chain, _, counters] if chain.starts_with(':') && counters.starts_with('[') => {
            return Some(Line::Declaration(&chain[1..]));
        }
        ["Chain", name, rest, ..] if rest.starts_with('(') => return Some(Line::Chain(Tool::Iptables, name)),
        [.., "source", "destination"] if words.contains(&"prot") => return Some(OTHER),
        ["-A", chain, rule @ ..]
            if !chain.starts_with('-') && rule.first().is_none_or(|word| word.starts_with(['-', '!'])) =>
        {
            parse_saved(chain, rule)
        }
        _ => match columns(words)? {
            Columns::NoTarget => return Some(OTHER),
            Columns::Rule { target, protocol, rest } => parse_listed(target, protocol, rest),
        },
    };
    let rule = rule.filter(|_| !words.iter().any(|word| is_unclosed(word)));
    Some(rule.map_or(INCOMPLETE, |mut rule| {
        if rule.action == Action::SendTo(Owner::Chain("REJECT"))
            && words.iter().any(|word| word.contains(NO_ENDPOINTS))
        {
            rule.action = Action::RejectForNoEndpoints;
        }
        rule.into_line(Tool::Iptables)
    }))
}

/// Parses a rule in the format of `iptables-save`. None if it is incomplete.
fn parse_saved<'a>(chain: &'a str, mut words: &[&'a str]) -> Option<FirewallRule<'a>> {
    let mut rule = FirewallRule { chain: Some(chain), ..FirewallRule::default() };
    loop {
        let used = match words {
            [] => return Some(rule),
            ["-d" | "-p" | "-m" | "-j" | "--dport" | "--dports" | "--comment"] => return None,
            ["-j" | "-g", target, options @ ..] => {
                return Some(FirewallRule { action: saved_target(target, options)?, ..rule });
            }
            // Docker excludes the bridge itself and link-local clients from its published ports.
            ["!", "-i", _, ..] | ["!", "-s", "fe80::/10", ..] => 3,
            ["-m", "tcp" | "udp" | "sctp" | "multiport" | "comment", ..] | ["--comment", _, ..] => 2,
            ["-d", address, ..] => {
                rule.match_destination(address);
                2
            }
            ["-p", name, ..] => {
                rule.protocol = protocol(name).flatten();
                2
            }
            ["--dport" | "--dports", ports, ..] => {
                rule.match_ports(ports.split(','));
                2
            }
            _ => {
                rule.has_other_matches = true;
                1
            }
        };
        words = &words[used..];
    }
}

fn saved_target<'a>(target: &'a str, options: &[&'a str]) -> Option<Action<'a>> {
    match (target, options) {
        // iptables always prints a mask.
        ("MARK", ["--set-xmark", value, ..]) if value.contains('/') => set_mark(value),
        ("MARK", ["--set-mark", value, ..]) => set_mark(value),
        ("MARK", ["--or-mark" | "--and-mark" | "--xor-mark", _, ..]) => Some(Action::Other),
        ("DNAT", ["--to-destination" | "--to", value, ..]) => translate(value),
        ("MARK" | "DNAT", _) => None,
        _ => Some(Action::SendTo(Owner::Chain(target))),
    }
}

enum Columns<'w, 'a> {
    NoTarget,
    /// `rest` begins with the interfaces, if they are shown, or else with the source.
    Rule {
        target: &'a str,
        protocol: &'a str,
        rest: &'w [&'a str],
    },
}

/// `[NUMBER] [PACKETS BYTES] [TARGET] PROTOCOL [OPTIONS] …`. None if the line is not of this form.
fn columns<'w, 'a>(words: &'w [&'a str]) -> Option<Columns<'w, 'a>> {
    let is_count = |word: &&str| word.trim_end_matches(['K', 'M', 'G', 'T']).parse::<u64>().is_ok();
    let counts = words.iter().take_while(|word| is_count(word)).count();
    let (target, name, rest) = match &words[counts..] {
        [target, name, "--" | "-f" | "!f", rest @ ..] if counts > 0 || protocol(name).is_some() => {
            (*target, *name, rest)
        }
        [_, "--", _, _, ..] | ["--", _, _, ..] if counts > 0 || protocol(words[0]).is_some() => {
            return Some(Columns::NoTarget);
        }
        // ip6tables leaves the options blank.
        [name, source, ..] if protocol(name).is_some() && is_anywhere(source) => {
            return Some(Columns::NoTarget);
        }
        [target, name, rest @ ..] if rest.iter().take(4).any(|word| is_anywhere(word)) => {
            (*target, *name, protocol(name).map(|_| rest)?)
        }
        _ => return None,
    };
    // A prefix added by `grep` is not a target name.
    (target.starts_with(char::is_alphabetic) && !target.contains(':')).then_some(Columns::Rule {
        target,
        protocol: name,
        rest,
    })
}

/// Parses `[IN OUT] SOURCE DESTINATION MATCH…`. None if it is incomplete.
fn parse_listed<'a>(target: &'a str, name: &str, rest: &[&'a str]) -> Option<FirewallRule<'a>> {
    let mut rule = FirewallRule { protocol: protocol(name).flatten(), ..FirewallRule::default() };
    let is_address =
        |word: &str| is_anywhere(word) || word.contains('/') || Host::parse(word).address().is_some();
    let is_any_link = |word: &str| ["*", "any"].contains(&word);
    let (link, rest) = match rest {
        [link, out, rest @ ..] if !is_address(link) && (is_any_link(link) || is_any_link(out)) => {
            (*link, rest)
        }
        rest => ("*", rest),
    };
    let [source, destination, ref matches @ ..] = *rest else { return None };
    rule.has_other_matches =
        !is_anywhere(source) && source != "!fe80::/10" || !is_any_link(link) && !link.starts_with('!');
    rule.match_destination(destination);
    let mut words = matches;
    loop {
        let used = match (target, words) {
            ("MARK", ["MARK", "set" | "xset", value, ..]) => {
                return Some(FirewallRule { action: set_mark(value)?, ..rule });
            }
            ("MARK", ["MARK", "or" | "and" | "xor", _, ..]) => {
                return Some(FirewallRule { action: Action::Other, ..rule });
            }
            ("DNAT", [word, ..]) if word.starts_with("to:") => {
                return Some(FirewallRule { action: translate(&word[3..])?, ..rule });
            }
            ("MARK" | "DNAT", []) => return None,
            (_, []) => return Some(FirewallRule { action: Action::SendTo(Owner::Chain(target)), ..rule }),
            (_, [comment, ..]) if comment.starts_with("/*") => 1,
            (_, ["tcp" | "udp" | "sctp", port, ..]) if port.starts_with("dpt:") => {
                rule.match_ports([&port[4..]]);
                2
            }
            (_, ["multiport", "dports", ports, ..]) => {
                rule.match_ports(ports.split(','));
                3
            }
            _ => {
                rule.has_other_matches = true;
                1
            }
        };
        words = &words[used..];
    }
}
