//! Reads input files and normalises them: removes what terminals and browsers add, and preserves line numbers.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};

use crate::saved::{FINDINGS_FILE, unbundle};

const MAX_BYTES: u64 = 512 << 20;
const MAX_DEPTH: usize = 8;

#[derive(Debug)]
pub struct Text {
    pub name: String,
    /// Files in one directory are assumed to come from one node, unless they name another.
    pub directory: String,
    pub content: String,
}

impl Text {
    pub fn new(name: impl Into<String>, directory: impl Into<String>, bytes: &[u8]) -> Self {
        let decoded = String::from_utf8_lossy(bytes);
        let (mut content, mut chars) = (String::with_capacity(decoded.len()), decoded.chars().peekable());
        while let Some(next) = chars.next() {
            match next {
                '\x1b' if chars.next_if_eq(&'[').is_some() => {
                    while chars.next_if(|character| (' '..'@').contains(character)).is_some() {}
                    chars.next_if(|&character| character != '\n');
                }
                '\r' if chars.peek().is_some_and(|character| matches!(character, '\r' | '\n')) => {}
                '\r' => content.push('\n'),
                '\u{a0}' => content.push(' '),
                '“' | '”' => content.push('"'),
                '\u{2010}' | '\u{2011}' | '\u{2212}' => content.push('-'),
                // Word processors make these of one hyphen or of two. `-j`, `->` and `a-b` have one.
                '–' | '—' => {
                    let letters = chars.clone().take(2).take_while(|next| !next.is_whitespace());
                    let is_in_word = content.ends_with(|last: char| !last.is_whitespace());
                    content.push_str(if is_in_word || letters.count() == 1 { "-" } else { "--" });
                }
                '\u{feff}' | '\u{200b}' => {}
                other => content.push(other),
            }
        }
        Self { name: name.into(), directory: directory.into(), content }
    }

    /// Like [`new`](Self::new) for a file that a user saved, which may have a byte-order mark and must decode.
    pub fn decode(name: String, directory: String, bytes: &[u8]) -> Result<Self> {
        let text = selvedge_files::decode_text(&name, bytes)?;
        Ok(Self::new(name, directory, text.as_bytes()))
    }

    /// A file, all the files under a directory, or standard input for `-`.
    pub fn read(path: &Path) -> Result<Vec<Self>> {
        if path == "-" {
            let bytes = read_all(io::stdin()).context("cannot read standard input")?;
            return unbundle(Self::decode("standard input".into(), String::new(), &bytes)?);
        }
        let mut texts = Vec::new();
        Self::add(path, 0, &mut texts)?;
        ensure!(!texts.is_empty(), "{} has no files", path.display());
        Ok(texts)
    }

    fn add(path: &Path, depth: usize, texts: &mut Vec<Self>) -> Result<()> {
        let failure = || format!("cannot read {}", path.display());
        if !path.is_dir() {
            let bytes = fs::File::open(path).map_err(Into::into).and_then(read_all).with_context(failure)?;
            texts.extend(unbundle(Self::decode(
                path.display().to_string(),
                path.parent().unwrap_or(path).display().to_string(),
                &bytes,
            )?)?);
            return Ok(());
        }
        let mut entries =
            fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>).with_context(failure)?;
        entries.retain(|entry| {
            entry.file_name() != FINDINGS_FILE && !entry.file_name().as_encoded_bytes().starts_with(b".")
        });
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let child = entry.path();
            if child.is_file() || child.is_dir() && depth < MAX_DEPTH {
                Self::add(&child, depth + 1, texts)?;
            }
        }
        Ok(())
    }
}

fn read_all(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it has more than {} MiB", MAX_BYTES >> 20);
    Ok(bytes)
}
