//! `iptables -L`, with any of `-v`, `-n` and `--line-numbers`; and `iptables-save` or `iptables -S`.

use std::{collections::HashMap, sync::LazyLock};

use selvedge_model::Protocol;

use super::Line;
use crate::facts::{Claim, Host, Location, Owner, Port, Tool};

const OTHER: Line<'static> = Line::Other(Tool::Iptables);

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    // `iptables-save -c` begins a rule with its counters.
    let words =
        if words.first()?.starts_with('[') && words.get(1) == Some(&"-A") { &words[1..] } else { words };
    Some(match words {
        ["*mangle" | "*nat" | "*filter" | "*raw" | "*security"] => Line::Header(Tool::Iptables),
        ["COMMIT"] | ["#", "Generated" | "Completed" | "Warning:", ..] | ["-P", _, _] | ["-N", _] => OTHER,
        [chain, _, counters] if chain.starts_with(':') && counters.starts_with('[') => OTHER,
        ["Chain", name, rest, ..] if rest.starts_with('(') => Line::Chain(name),
        [.., "source", "destination"] if words.contains(&"prot") => OTHER,
        ["-A", chain, rule @ ..]
            if !chain.starts_with('-') && rule.first().is_none_or(|word| word.starts_with(['-', '!'])) =>
        {
            parse_saved(at, chain, rule).map_or(OTHER, Line::Claim)
        }
        _ => return parse_listed(at, words),
    })
}

/// Parses a rule in `iptables-save` format. None if it has any other match or target than a claim has.
fn parse_saved<'a>(at: Location<'a>, chain: &'a str, words: &[&'a str]) -> Option<Claim<'a>> {
    let (mut destination, mut protocol, mut number, mut owner) = (None, None, None, None);
    let mut words = words.iter().copied();
    while let Some(flag) = words.next().filter(|word| owner.is_none() || word.starts_with('-')) {
        match (flag, words.next()?) {
            ("-d", value) => destination = host(value),
            ("-p", value) => protocol = Some(self::protocol(value)??),
            ("--dport", value) => number = Some(port(value)?),
            ("--set-xmark" | "--set-mark", value) => owner = Some(mark(value)?),
            ("--to-destination", value) => owner = Some(Owner::Translation(value)),
            ("-m", "tcp" | "udp" | "sctp") | ("-j", "MARK" | "DNAT") => {}
            // Docker excludes packets from the bridge itself from its published ports.
            ("!", "-i") => _ = words.next(),
            _ => return None,
        }
    }
    claim(at, Some(chain), destination, number.zip(protocol), owner?)
}

/// `[NUMBER] [PACKETS BYTES] [TARGET] PROTOCOL [OPTIONS] [IN OUT] SOURCE DESTINATION …`
fn parse_listed<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    let is_count = |word: &&str| word.trim_end_matches(['K', 'M', 'G', 'T']).parse::<u64>().is_ok();
    let counts = words.iter().take_while(|word| is_count(word)).count();
    let (target, protocol, rest) = match &words[counts..] {
        [target, protocol, "--" | "-f" | "!f", rest @ ..] => (*target, *protocol, rest),
        [_, "--", _, _, ..] | ["--", _, _, ..] if counts > 0 || self::protocol(words[0]).is_some() => {
            return Some(OTHER);
        }
        // ip6tables leaves the options blank.
        [target, protocol, rest @ ..]
            if rest.iter().any(|word| ["::/0", "anywhere"].contains(word))
                && self::protocol(protocol).is_some() =>
        {
            (*target, *protocol, rest)
        }
        _ => return None,
    };
    // A prefix added by `grep` is not a target name.
    if !target.starts_with(char::is_alphabetic) || target.contains(':') {
        return None;
    }
    let (link, rest) = match rest {
        [link, _, rest @ ..] if counts >= 2 => (*link, rest),
        rest => ("*", rest),
    };
    let [source, destination, rest @ ..] = rest else { return None };
    let claim = || {
        let protocol = self::protocol(protocol)?;
        let is_any_link = ["*", "any"].contains(&link) || link.starts_with('!');
        let (number, rest) = match rest {
            [_, number, rest @ ..] if number.starts_with("dpt:") => (Some(port(&number[4..])?), rest),
            rest => (None, rest),
        };
        let owner = match (target, rest) {
            ("MARK", ["MARK", "set" | "xset", value, ..]) => mark(value)?,
            ("DNAT", [value]) => Owner::Translation(value.strip_prefix("to:")?),
            _ => return None,
        };
        claim(at, None, host(destination), number.zip(protocol), owner)
            .filter(|_| is_any_link && host(source).is_none())
    };
    Some(claim().map_or(OTHER, Line::Claim))
}

fn claim<'a>(
    at: Location<'a>,
    chain: Option<&'a str>,
    destination: Option<Host<'a>>,
    port: Option<(Port<'a>, Protocol)>,
    owner: Owner<'a>,
) -> Option<Claim<'a>> {
    let is_claim = port.is_some()
        || matches!(owner, Owner::Mark(_))
            && destination.is_some_and(|host| !host.to_string().contains(['/', '!']));
    is_claim.then_some(Claim { at, chain, destination, port, owner })
}

/// None if the word matches any address.
fn host(word: &str) -> Option<Host<'_>> {
    (!["anywhere", "0.0.0.0/0", "::/0"].contains(&word)).then(|| Host::parse(word))
}

/// The outer None means that the word is not a protocol. The inner None means `all`, or a protocol without ports.
fn protocol(word: &str) -> Option<Option<Protocol>> {
    match word.parse::<u8>() {
        Ok(number) => Some(Protocol::from_number(number)),
        Err(_) if ["all", "icmp", "ipv6-icmp"].contains(&word) => Some(None),
        Err(_) => word.parse().ok().map(Some),
    }
}

/// None for a mark that is set under a mask, which is a flag and does not select a service.
fn mark(word: &str) -> Option<Owner<'static>> {
    let value = word.trim_end_matches("/0xffffffff");
    value.strip_prefix("0x").map_or(value.parse(), |hex| u32::from_str_radix(hex, 16)).ok().map(Owner::Mark)
}

/// None for a range.
fn port(word: &str) -> Option<Port<'_>> {
    static NAMES: LazyLock<HashMap<String, u16>> = LazyLock::new(|| {
        let services = std::fs::read_to_string("/etc/services").unwrap_or_default();
        let entry = |line: &str| {
            let mut words = line.split_whitespace();
            Some((words.next()?.to_owned(), words.next()?.split('/').next()?.parse().ok()?))
        };
        services.lines().filter_map(entry).collect()
    });
    let number = word.parse().ok().or_else(|| NAMES.get(word).copied());
    number.map(Port::Number).or((!word.contains([':', '!'])).then_some(Port::Name(word)))
}
