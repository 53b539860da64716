//! Splits a line of output into words.

/// No line that matters has more.
const MAX_WORDS: usize = 256;
/// People annotate lines with remarks such as `<-- stale`.
const REMARK_MARKERS: [&str; 6] = ["<-", "<=", "<<", "←", "//", "#"];

/// A `"string"` or a `/* comment */` is one word. A remark at the end is left out.
pub fn split(line: &str) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), line.trim_start());
    while !rest.is_empty() && words.len() < MAX_WORDS {
        if !words.is_empty() && REMARK_MARKERS.iter().any(|marker| rest.starts_with(marker)) {
            break;
        }
        let start = closing(rest).unwrap_or(0);
        let end = rest[start..].find(char::is_whitespace).map_or(rest.len(), |index| start + index);
        words.push(&rest[..end]);
        rest = rest[end..].trim_start();
    }
    words
}

/// Whether the word opens a string or a comment that never ends.
pub fn is_unclosed(word: &str) -> bool {
    (word.starts_with('"') || word.starts_with("/*")) && closing(word).is_none()
}

/// Whether a string is still open at the end of the line.
pub fn has_open_string(line: &str) -> bool {
    quotes(line).count() % 2 == 1
}

/// The offset of the last character of the string or the comment that `text` begins with.
fn closing(text: &str) -> Option<usize> {
    match text.as_bytes() {
        [b'"', ..] => quotes(text).nth(1),
        [b'/', b'*', ..] => text.find("*/").map(|index| index + 1),
        _ => None,
    }
}

/// The offsets of the quotation marks that are not escaped.
fn quotes(text: &str) -> impl Iterator<Item = usize> {
    let mut is_escaped = false;
    text.bytes().enumerate().filter_map(move |(index, byte)| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && byte == b'\\';
        (byte == b'"' && !was_escaped).then_some(index)
    })
}

/// The word after `name`.
pub fn value<'a>(words: &[&'a str], name: &str) -> Option<&'a str> {
    words.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1])
}
