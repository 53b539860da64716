//! Formats counts, lists and user input for messages.

use std::fmt::Display;

/// `1 node`, `2 nodes`.
pub fn counted(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Lists the first few items, followed by the number of remaining ones.
pub fn some(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(8).map(|item| item.to_string())).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// How many characters of a user's text an error repeats.
const QUOTED_CHARS: usize = 80;

/// A user's text for an error: in quotes, with control characters escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}... ({} bytes)", &text[..end], text.len()),
        None => format!("{text:?}"),
    }
}

/// Another library's message, which may repeat any amount of input, as one line of bounded length. The end is kept,
/// because it usually says what was expected.
pub fn abridged(message: &str) -> String {
    let escape = |piece: &str| -> String {
        let escape_char = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
        piece.chars().map(escape_char).collect()
    };
    let head_end = message.char_indices().nth(4 * QUOTED_CHARS);
    let tail_start = message.char_indices().nth_back(QUOTED_CHARS);
    match head_end.zip(tail_start) {
        Some(((end, _), (start, _))) if end < start => {
            format!("{} ... {}", escape(&message[..end]), escape(&message[start..]))
        }
        _ => escape(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_in_a_message_is_escaped_and_bounded() {
        assert_eq!(quoted("a\x1b[2J\n"), r#""a\u{1b}[2J\n""#);
        assert_eq!(quoted(&"é".repeat(1000)), format!("\"{}\"... (2000 bytes)", "é".repeat(80)));
        assert_eq!(abridged("key \"a\x1b\""), r#"key "a\u{1b}""#);
        let long = abridged(&format!("bad value {}, expected a list", "é".repeat(100_000)));
        assert!(long.len() < 1000 && long.starts_with("bad value é") && long.ends_with("expected a list"));
    }
}
