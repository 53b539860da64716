//! Finds the faults of a container network. The output of standard tools is [parsed](paste) into [facts], and [rules]
//! are checked against them. On a [live] node, the doctor collects that output itself, and also checks the host's
//! settings.

mod chains;
mod facts;
pub mod live;
mod paste;
mod report;
mod rules;
pub mod saved;
mod text;

pub use crate::{
    report::{Evidence, Finding, Report, Rule, Unread},
    text::Text,
};

pub fn examine(texts: &[Text]) -> Report {
    let (facts, report) = paste::read(texts);
    rules::check(&facts, texts, report)
}
