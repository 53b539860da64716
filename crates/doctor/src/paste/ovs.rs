//! `ovs-ofctl dump-flows` and `dump-groups`.

use super::Line;
use crate::facts::{Flow, Group, Location, Tool};

const DEFAULT_PRIORITY: u32 = 32_768;
/// The keys that precede a flow's match fields.
const STATISTICS: [&str; 10] = [
    "cookie",
    "duration",
    "table",
    "n_packets",
    "n_bytes",
    "idle_age",
    "hard_age",
    "idle_timeout",
    "hard_timeout",
    "importance",
];

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    match words {
        ["NXST_FLOW" | "OFPST_FLOW", "reply", ..] => Some(Line::Header(Tool::Flows)),
        ["NXST_GROUP_DESC" | "OFPST_GROUP_DESC", "reply", ..] => Some(Line::Header(Tool::Groups)),
        [first, ..] if first.starts_with("group_id=") => group(at).map(Line::Group),
        [first, ..] if first.starts_with("bucket=") => Some(Line::Other(Tool::Groups)),
        _ => {
            let actions = words.iter().position(|word| word.starts_with("actions="))?;
            words[..actions]
                .iter()
                .all(|word| word.contains(['=', '_']) || word.len() <= 5)
                .then(|| flow(at, &words[..actions]).map_or(Line::Other(Tool::Flows), Line::Flow))
        }
    }
}

fn flow<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Flow<'a>> {
    let (_, group) = at.text.split_once("actions=")?.1.split_once("group:")?;
    let table = words
        .iter()
        .find_map(|word| word.strip_prefix("table="))
        .map_or("0", |table| table.trim_end_matches(','));
    let is_statistic = |word: &&str| STATISTICS.contains(&word.split('=').next().unwrap_or_default());
    let fields = words.last().copied().filter(|word| !is_statistic(word)).unwrap_or_default();
    let (priority, fields) = match fields.strip_prefix("priority=") {
        Some(rest) => (number(rest)?, rest.split_once(',').map_or("", |(_, fields)| fields)),
        None => (DEFAULT_PRIORITY, fields),
    };
    Some(Flow { at, table, priority, fields, group: number(group)? })
}

fn group(at: Location<'_>) -> Option<Group<'_>> {
    let is_usable = |bucket: &&str| {
        let settings = bucket.split("actions=").next().unwrap_or_default();
        settings.split_once("weight:").is_none_or(|(_, weight)| number(weight) != Some(0))
            && !bucket.trim_end_matches(',').ends_with("actions=drop")
    };
    let is_partial = at.text.contains("...")
        || at.text.contains('…')
        || !at.text.contains("type=")
        || at.text.ends_with([',', '\\']);
    let buckets = at.text.split("bucket=").skip(1).filter(is_usable).count();
    Some(Group {
        at,
        id: number(at.text.strip_prefix("group_id=")?)?,
        buckets: (buckets > 0 || !is_partial).then_some(buckets),
    })
}

/// Parses the number at the start of the text.
fn number(text: &str) -> Option<u32> {
    text.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}
