//! Decodes text files that users supply. They are UTF-8, unless a byte-order mark says UTF-16.

use std::borrow::Cow;

use anyhow::{Result, bail};
use encoding_rs::UTF_8;

/// Fails if any byte does not decode. The error gives the file's `name` and the line.
pub fn decode_text<'a>(name: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
    let (text, encoding, has_errors) = UTF_8.decode(bytes);
    let line_at = |offset: usize| 1 + text[..offset].matches('\n').count();
    // ASCII text in UTF-16 without a byte-order mark is valid UTF-8, in which every second character is NUL.
    if let Some(offset) = text.find('\0') {
        bail!(
            "{name}:{}: this is not {} text: it has a NUL byte, like UTF-16 without a byte-order mark; \
             save the file as UTF-8",
            line_at(offset),
            encoding.name()
        );
    }
    if has_errors {
        let line = line_at(text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        bail!("{name}:{line}: this is not {} text; save the file as UTF-8", encoding.name());
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn a_byte_order_mark_selects_the_encoding_and_is_removed() {
        let marked = "\u{feff}café\n";
        for bytes in [marked.into(), utf16(marked, u16::to_le_bytes), utf16(marked, u16::to_be_bytes)] {
            assert_eq!(decode_text("file", &bytes).unwrap(), "café\n");
        }
    }

    #[test]
    fn undecodable_input_is_an_error_with_its_line_and_cause() {
        let error = |bytes: &[u8]| decode_text("file", bytes).unwrap_err().to_string();
        assert!(error(b"a\ncaf\xe9\n").starts_with("file:2: this is not UTF-8 text"));
        assert!(error(b"\xff\xfea\0\n\0b").starts_with("file:2: this is not UTF-16LE text"));
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            assert!(error(&utf16("café\n", order)).contains("UTF-16 without a byte-order mark"));
        }
    }
}
