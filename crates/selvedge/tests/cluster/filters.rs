//! Selects tests by name. Unlike libtest-mimic, it accepts several filters and rejects a name that matches no test.

use std::{fs, os::unix::process::parent_id, path::Path};

use anyhow::{Result, ensure};
use clap::{ArgAction, CommandFactory, FromArgMatches};
use libtest_mimic::{Arguments, Trial};

/// Parses the command line, and returns it with the trials that match any of its filters.
pub fn select(mut trials: Vec<Trial>) -> Result<(Arguments, Vec<Trial>)> {
    let command = Arguments::command().mut_arg("filter", |filter| filter.action(ArgAction::Append));
    let parsed = command.get_matches();
    let filters = Vec::from_iter(parsed.get_many::<String>("filter").into_iter().flatten());
    let arguments = Arguments { filter: None, ..Arguments::from_arg_matches(&parsed)? };
    let matches = |trial: &Trial, name: &str| {
        if arguments.exact { trial.name() == name } else { trial.name().contains(name) }
    };

    if !shares_arguments_with_other_binaries() {
        for name in filters.iter().copied().chain(&arguments.skip) {
            ensure!(
                trials.iter().any(|trial| matches(trial, name)),
                "no cluster test matches {name:?}; --list prints their names"
            );
        }
    }
    trials.retain(|trial| filters.is_empty() || filters.iter().any(|filter| matches(trial, filter)));
    Ok((arguments, trials))
}

/// `cargo test NAME` passes the name to every test binary, and it may be meant for another one. With
/// `cargo test --test cluster`, or without cargo, it can only be meant for this one.
fn shares_arguments_with_other_binaries() -> bool {
    let command_line = fs::read_to_string(format!("/proc/{}/cmdline", parent_id())).unwrap_or_default();
    let mut words = command_line.split('\0').take_while(|&word| word != "--");
    words.next().is_some_and(|program| Path::new(program).ends_with("cargo"))
        && !words.any(|word| word == "--test" || word.starts_with("--test="))
}
