//! Recognises output that was damaged on its way. A damaged line yields no fact, and then nothing counts as missing from
//! its file, nor is the file called healthy.

use std::fmt;

use super::{Line, firewall::Action, parse};
use crate::facts::{Location, Owner};

/// Prose rarely has these, so a line that has one and is not understood is part of a rule or an entry.
const TRACES: [&str; 14] = [
    "dpt:",
    "dport ",
    "dports ",
    "-j DNAT",
    "-j MARK",
    "MARK set",
    "-xmark",
    "/0xff",
    "--to-destination",
    " Masq ",
    "lladdr ",
    "n_packets=",
    "actions=",
    "self permanent",
];
/// No line of output has one of these twice.
const ONCE_IN_A_LINE: [&str; 6] = ["-A ", "dpt:", "FWM ", " Masq ", "lladdr ", "n_packets="];
/// A rule is put together from at most this many lines.
const MAX_WRAPPED_LINES: usize = 4;
/// Nothing cuts or wraps lines that are shorter.
const MIN_EDGE: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Damage {
    CutAt(usize),
    Incomplete,
    Joined,
    Escaped,
    Html,
    Unfinished,
    Interrupted,
    Untranslated,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CutAt(column) => return write!(f, "the text seems cut off or wrapped at column {column}"),
            Self::Incomplete => "only part of a line is there, so the text was wrapped, cut off or edited",
            Self::Joined => "the line breaks are lost",
            Self::Escaped => "the line breaks are escaped as \\n; `jq -r` restores them",
            Self::Html => "there are HTML escapes such as &gt;",
            Self::Unfinished => "the table that begins here has no end",
            Self::Interrupted => {
                "other text divides a listing above this line, so its parts were not compared"
            }
            Self::Untranslated => "nft does not show the target of this rule; use iptables-save",
        })
    }
}

/// The damage that shows without parsing the line.
pub fn of_text(line: &str) -> Option<Damage> {
    if line.contains("\\n") && has_trace(line) {
        Some(Damage::Escaped)
    } else if ["&gt;", "&lt;", "&quot;"].iter().any(|entity| line.contains(entity)) {
        Some(Damage::Html)
    } else {
        ONCE_IN_A_LINE.iter().any(|word| line.matches(word).nth(1).is_some()).then_some(Damage::Joined)
    }
}

pub fn has_trace(line: &str) -> bool {
    let is_sentence = line.starts_with(char::is_uppercase) && line.ends_with(['.', '?', '!']);
    !is_sentence && TRACES.iter().any(|trace| line.contains(trace))
}

/// If `text` begins with a MARK or DNAT rule that was wrapped between words, returns all of its lines.
pub fn wrapped_rule(text: &str) -> Option<&str> {
    fn parsed(text: &str) -> Option<Line<'_>> {
        parse(Location { listing: 0, line: 0, text })
    }
    let mut lines = text.split_inclusive('\n').take(MAX_WRAPPED_LINES);
    let first = lines.next()?;
    match parsed(first)? {
        Line::Incomplete(_) => {}
        Line::Rule(_, rule) if rule.action == Action::None => {}
        _ => return None,
    }
    let mut end = first.len();
    for line in lines.take_while(|line| !line.trim().is_empty() && parsed(line).is_none()) {
        end += line.len();
        // A word that was split in two shows up as another match.
        if let Some(Line::Rule(_, rule)) = parsed(&text[..end])
            && !rule.has_other_matches
            && matches!(rule.action, Action::SendTo(Owner::Mark(_) | Owner::Translation(_)))
        {
            return Some(&text[..end]);
        }
    }
    None
}

/// The column at which a file's longest lines end. If the file was cut or wrapped, that is where.
pub struct Edge {
    pub column: usize,
    /// Whether several lines end there.
    is_shared: bool,
    /// Whether one of those is incomplete.
    is_cut: bool,
}

impl Edge {
    pub fn of(content: &str) -> Self {
        let column = content.lines().map(width).max().unwrap_or(0).max(MIN_EDGE);
        let longest = || content.lines().filter(|line| width(line) == column);
        let is_incomplete =
            |text| matches!(parse(Location { listing: 0, line: 0, text }), Some(Line::Incomplete(_)));
        let is_shared = longest().nth(1).is_some();
        Self { column, is_shared, is_cut: is_shared && longest().any(is_incomplete) }
    }

    pub fn is_reached_by(&self, raw: &str) -> bool {
        self.is_shared && width(raw) == self.column
    }

    /// Whether a line that parses may still have lost its end, such as a digit of a mark.
    pub fn may_have_cut(&self, raw: &str, line: &Line<'_>, next: &str) -> bool {
        let is_rest_of_number =
            (1..=4).contains(&next.len()) && next.bytes().all(|byte| byte.is_ascii_hexdigit());
        let looks_cut = matches!(line, Line::Rule(_, rule) if rule.looks_cut());
        self.is_reached_by(raw) && (self.is_cut || looks_cut)
            || is_rest_of_number && width(raw) == self.column
    }
}

fn width(line: &str) -> usize {
    line.chars().count()
}
