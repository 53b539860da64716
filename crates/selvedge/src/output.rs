//! How data is printed: for people, or as JSON or YAML.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::Result;
use comfy_table::{Table, presets::NOTHING};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// How to print the result
    #[arg(short, long, value_enum, default_value = "text", value_name = "FORMAT", ignore_case = true)]
    pub output: Format,
}

impl OutputArgs {
    pub fn show(&self, data: &impl Serialize, text: impl FnOnce() -> Result<String>) -> Result<()> {
        print(match self.output {
            Format::Text => text()?,
            Format::Json => serde_json::to_string_pretty(data)?,
            Format::Yaml => serde_saphyr::to_string(data)?,
        })
    }
}

/// Unlike `println!`, it does not panic when the reader has gone.
pub fn print(text: impl AsRef<str>) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", text.as_ref().trim_end_matches('\n'))?)
}

pub fn table(
    heading: impl IntoIterator<Item = impl Display>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(heading.into_iter().map(|title| title.to_string())).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}

/// For a table's cell, which is never empty.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".into() } else { items.join(", ") }
}

/// The first few, and how many more there are.
pub fn some(items: &[impl Display]) -> String {
    const SHOWN: usize = 8;
    match items.len().saturating_sub(SHOWN) {
        0 => list(items),
        more => format!("{} and {more} more", list(&items[..SHOWN])),
    }
}

/// `1 node`, `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
