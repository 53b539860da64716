//! Names chains and quotes rules for messages. A rule is written in the syntax of `iptables-save`, whatever its backend.

use std::fmt;

use ipnet::IpNet;
use selvedge_model::{Family, InterfaceName, Protocol};

use crate::{
    Action, Backend, ChainRef, Connection, Field, Interval, Match, Rule, State, Values, field::address,
};

/// The maximum number of values shown from a list.
const MAX_VALUES_SHOWN: usize = 15;

impl fmt::Display for ChainRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chain = self.name.escape_debug();
        let table = self.table.name.escape_debug();
        match self.table.backend {
            Backend::IptablesLegacy if self.table.name == "filter" => {
                write!(f, "chain {chain} of {}", self.table.iptables())
            }
            Backend::IptablesLegacy => write!(f, "chain {chain} of {} -t {table}", self.table.iptables()),
            _ => write!(f, "chain {chain} of table {} {table}", self.table.nft_family()),
        }
    }
}

impl Rule {
    /// The rule as it would follow `-A CHAIN`. The text is exact for matches of one address, one interface or conntrack
    /// states.
    pub fn text(&self, family: Family) -> String {
        let mut words = Vec::new();
        for found in &self.matches {
            words.push(match found {
                Match::In(values) => values_text(values, family),
                Match::Never => "(not a connection's first packet)".into(),
                Match::Unknown(what) => format!("({what})"),
            });
        }
        words.extend(self.comment.as_ref().map(|comment| format!("-m comment --comment {comment:?}")));
        words.extend(match &self.action {
            Action::Continue => None,
            Action::Accept => Some("-j ACCEPT".into()),
            Action::Drop if self.rejects => Some("-j REJECT".into()),
            Action::Drop => Some("-j DROP".into()),
            Action::Return => Some("-j RETURN".into()),
            Action::Jump(name) | Action::Unknown(name) => Some(format!("-j {name}")),
            Action::Goto(name) => Some(format!("-g {name}")),
        });
        words.join(" ").replace(char::is_control, "?")
    }
}

fn values_text(values: &Values, family: Family) -> String {
    let not = if values.is_negated { "! " } else { "" };
    let field = match (&values.set, &values.fields[..]) {
        (Some(set), _) => return format!("-m set {not}--match-set {set}"),
        (None, [field]) => *field,
        (None, _) => return format!("{not}(one of {} combinations)", values.rows().count()),
    };
    let (module, option) = match field {
        Field::Source => ("", "-s"),
        Field::Destination => ("", "-d"),
        Field::InInterface => ("", "-i"),
        Field::OutInterface => ("", "-o"),
        Field::Protocol => ("", "-p"),
        Field::SourcePort if values.rows.len() > 1 => ("-m multiport ", "--sports"),
        Field::Port if values.rows.len() > 1 => ("-m multiport ", "--dports"),
        Field::SourcePort => ("", "--sport"),
        Field::Port => ("", "--dport"),
        Field::OriginalDestination => ("-m conntrack ", "--ctorigdst"),
        Field::OriginalPort => ("-m conntrack ", "--ctorigdstport"),
        Field::Connection => return format!("-m conntrack {not}--ctstate {}", states(values)),
        Field::IsLocal => return "(the type of the destination address)".into(),
        Field::Mark => return "(a mark)".into(),
    };
    let mut shown =
        Vec::from_iter(values.rows.iter().take(MAX_VALUES_SHOWN).map(|&row| value_text(field, row, family)));
    shown.extend((values.rows.len() > MAX_VALUES_SHOWN).then(|| "...".into()));
    format!("{module}{not}{option} {}", shown.join(","))
}

fn value_text(field: Field, interval: Interval, family: Family) -> String {
    let Interval { first, last } = interval;
    match field {
        Field::Source | Field::Destination | Field::OriginalDestination => {
            let prefix = 8 * field.width(family) as u32 - (first ^ last).count_ones();
            let (from, to) = (address(first, family), address(last, family));
            let network =
                IpNet::new(from, prefix as u8).ok().filter(|&net| Interval::network(net) == interval);
            network.map_or_else(|| format!("{from}-{to}"), |network| network.to_string())
        }
        Field::InInterface | Field::OutInterface => match interval.to_name() {
            InterfaceName::Exact(name) => name,
            InterfaceName::Prefix(prefix) => format!("{prefix}+"),
        },
        _ if first != last => format!("{first}:{last}"),
        Field::Protocol => {
            Protocol::from_number(first as u8).map_or(first.to_string(), |known| known.to_string())
        }
        _ => first.to_string(),
    }
}

fn states(values: &Values) -> String {
    let has = |connection: Connection| values.rows.iter().any(|row| row.contains(connection.number()));
    let named = [
        (State::Invalid, "INVALID"),
        (State::New, "NEW"),
        (State::Related, "RELATED"),
        (State::Established, "ESTABLISHED"),
        (State::Untracked, "UNTRACKED"),
    ];
    let listed = named.into_iter().filter(|&(state, _)| has(Connection { state, is_translated: false }));
    let is_only_translated = |connection: Connection| {
        connection.is_translated && has(connection) && !has(Connection { is_translated: false, ..connection })
    };
    let translated = Connection::all().any(is_only_translated).then_some("DNAT");
    Vec::from_iter(listed.map(|(_, name)| name).chain(translated)).join(",")
}
