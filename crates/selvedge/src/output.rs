//! Output formatting: text, tables, JSON and YAML.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use comfy_table::{Table, presets::NOTHING};
use serde::Serialize;

use crate::progress::Progress;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Output format
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT", ignore_case = true)]
    pub output: Format,
}

impl OutputArgs {
    /// Programs that read JSON or YAML often merge the two streams, so they get none.
    pub fn progress(&self) -> Progress {
        if self.output == Format::Text { Progress::start() } else { Progress::default() }
    }

    pub fn show(&self, data: &impl Serialize, text: impl FnOnce() -> Result<String>) -> Result<()> {
        print(match self.output {
            Format::Text => text()?,
            Format::Json => serde_json::to_string_pretty(data)?,
            Format::Yaml => serde_saphyr::to_string(data)?,
        })
    }
}

/// The result of `doctor`, `mesh` or `trace`, which is also its exit status.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy = 0,
    Faulty = 1,
    Unknown = 2,
}

impl From<Verdict> for ExitCode {
    fn from(verdict: Verdict) -> Self {
        (verdict as u8).into()
    }
}

/// The JSON form of a report, with its verdict added.
#[derive(Serialize)]
pub struct WithVerdict<'a, T> {
    pub verdict: Verdict,
    #[serde(flatten)]
    pub report: &'a T,
}

/// The output width, from `COLUMNS` or else from the terminal. None for a pipe or a file.
pub fn width() -> Option<usize> {
    let of_terminal = || rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| size.ws_col.into());
    std::env::var("COLUMNS")
        .ok()
        .and_then(|columns| columns.parse().ok())
        .or_else(of_terminal)
        .filter(|&width| width >= 40)
}

/// Wraps `text` at word boundaries. The first line starts with `label`, padded to `indent` columns.
pub fn paragraph(label: &str, indent: usize, text: &str, width: usize) -> String {
    let (first, rest) = (format!("{label:indent$}"), " ".repeat(indent));
    let options =
        textwrap::Options::new(width).initial_indent(&first).subsequent_indent(&rest).break_words(false);
    textwrap::fill(&printable(text), options.word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"
}

/// 80 columns, or the terminal's width if that is less.
pub fn page_width() -> usize {
    width().map_or(80, |width| width.min(80))
}

pub fn labelled(label: &str, text: impl AsRef<str>) -> String {
    paragraph(label, 12, text.as_ref(), page_width())
}

/// Replaces control characters, so that untrusted text cannot send escape sequences to the terminal.
pub fn printable(text: &str) -> String {
    text.replace('\t', " ").replace(char::is_control, "\u{fffd}")
}

/// Formats microseconds as milliseconds, with about three significant digits.
pub fn milliseconds(microseconds: u64) -> String {
    let decimals = [10_000, 100_000].iter().filter(|&&limit| microseconds < limit - limit / 1000).count();
    format!("{:.decimals$}", microseconds as f64 / 1e3)
}

/// Makes text safe between HTML tags, and in an attribute in double quotes.
pub fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Unlike `println!`, this does not panic on a broken pipe.
pub fn print(text: impl AsRef<str>) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", text.as_ref().trim_end_matches('\n'))?)
}

pub fn table(
    heading: impl IntoIterator<Item = impl Display>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let printable_row = |row: Vec<String>| {
        Vec::from_iter(row.iter().map(|cell| Vec::from_iter(cell.lines().map(printable)).join("\n")))
    };
    let mut table = Table::new();
    table
        .load_style(NOTHING)
        .set_header(heading.into_iter().map(|title| title.to_string()))
        .add_rows(rows.into_iter().map(printable_row));
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// Joins items with commas. An empty list gives "-", so that a table's cell is never blank.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".into() } else { items.join(", ") }
}
