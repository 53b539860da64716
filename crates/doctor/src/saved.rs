//! `--save`: the listings and the report of a live node, to be examined together with those of other nodes.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Report, Text};

/// Holds the report in a saved directory. It is skipped when the directory is examined.
pub(crate) const FINDINGS_FILE: &str = "findings.json";
/// The first key of a bundle.
const BUNDLE_KEY: &str = "selvedge_doctor";

/// A saved directory as one JSON document, which passes through a terminal unharmed.
#[derive(Serialize, Deserialize)]
struct Bundle<R> {
    selvedge_doctor: u32,
    listings: BTreeMap<String, String>,
    report: R,
}

pub fn to_directory(directory: &Path, report: &Report, texts: &[Text]) -> Result<()> {
    let write = || {
        fs::create_dir_all(directory)?;
        ensure!(fs::read_dir(directory)?.next().is_none(), "it is not empty");
        for text in texts {
            fs::write(directory.join(&text.name), &text.content)?;
        }
        Ok(fs::write(directory.join(FINDINGS_FILE), serde_json::to_vec_pretty(report)?)?)
    };
    write().with_context(|| format!("cannot save to {}", directory.display()))
}

pub fn to_bundle(report: &Report, texts: &[Text]) -> Result<String> {
    let listings = texts.iter().map(|text| (text.name.clone(), text.content.clone())).collect();
    Ok(serde_json::to_string_pretty(&Bundle { selvedge_doctor: 1, listings, report })?)
}

/// Returns the listings of a bundle, as if its file were their directory, and any other text as it is.
pub(crate) fn unbundle(text: Text) -> Result<Vec<Text>> {
    let mut starts = text.content.match_indices('{').map(|(start, _)| &text.content[start..]);
    // With a terminal, kubectl puts the report on standard error into the same stream.
    let Some(json) =
        starts.find(|json| json[1..].trim_start().trim_start_matches('"').starts_with(BUNDLE_KEY))
    else {
        return Ok(vec![text]);
    };
    let bundle = Bundle::<serde::de::IgnoredAny>::deserialize(&mut serde_json::Deserializer::from_str(json))
        .with_context(|| format!("{} is damaged output of `doctor --save -`", text.name))?;
    ensure!(bundle.selvedge_doctor == 1, "{} was saved by a newer release", text.name);
    let directory = Path::new(&text.name).with_extension("").display().to_string();
    let listing = |(name, content): (String, String)| {
        Text::new(format!("{directory}/{name}"), &directory, content.as_bytes())
    };
    Ok(bundle.listings.into_iter().map(listing).collect())
}
