//! The CNI plugin, for versions 0.3.0 to 1.1.0 of the specification.

mod bandwidth;
mod conflist;
#[cfg(test)]
mod fuzz;
mod input;
pub(crate) mod install;
mod loopback;
mod output;

use std::{
    io::{self, Read},
    process::ExitCode,
};

use selvedge_model::words::quoted;
use serde_json::{Value, json};

pub use self::conflist::install_configuration;
pub use self::install::{
    Precedence, install_binary, install_loopback, installed_files, preceding_configuration,
    remove_configuration,
};
use self::{
    input::{Configuration, variable},
    output::{Code, Error, VERSIONS},
};
use crate::{
    Request,
    plugin::{self, CallError, MAX_INPUT_BYTES, call_agent},
};

/// Whether a runtime started this process as its plugin.
pub fn is_called() -> bool {
    std::env::var_os("CNI_COMMAND").is_some() && std::env::args_os().len() <= 1
}

pub fn main() -> ExitCode {
    let mut input = Vec::new();
    let read = io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut input);
    let version = input::version(&input).unwrap_or_else(|| VERSIONS[VERSIONS.len() - 1].into());
    let read = read.map_err(|error| Code::Io.error(format!("cannot read the configuration: {error}")));
    let (output, code) = match read.and_then(|_| run(&input, &version)) {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(error) => (Some(error.to_json(&version)), ExitCode::FAILURE),
    };
    match output.map(|output| serde_json::to_writer_pretty(io::stdout(), &output)) {
        Some(Err(_)) => ExitCode::FAILURE,
        _ => code,
    }
}

fn run(input: &[u8], version: &str) -> Result<Option<Value>, Error> {
    let command = variable("CNI_COMMAND")?;
    if command == "VERSION" {
        return Ok(Some(json!({ "cniVersion": version, "supportedVersions": VERSIONS })));
    }
    let min_version = min_version(&command)?;
    let configuration = Configuration::parse(input)?;
    check_supported(version)?;
    if version < min_version {
        return Err(Code::Version.error(format!("{command} needs CNI version {min_version}, not {version}")));
    }
    if configuration.plugin == loopback::PLUGIN {
        return loopback::run(&command, version);
    }
    match command.as_str() {
        "ADD" => add(&configuration, version).map(Some),
        "DEL" => Ok(plugin::detach(&configuration.socket, &input::interface()?).map(|()| None)?),
        "CHECK" => check(&configuration).map(|()| None),
        "GC" => configuration
            .collect()
            .map_or(Ok(None), |request| Ok(call_agent(&configuration.socket, &request, None).map(|_| None)?)),
        _ => status(&configuration).map(|()| None),
    }
}

/// A failure makes containerd 2 and CRI-O report the node as not ready, which takes its pods out of their Services and then
/// evicts them. Running pods do not need the agent, so it fails only where an agent refuses the node's first.
fn status(configuration: &Configuration) -> Result<(), Error> {
    match call_agent(&configuration.socket, &Request::Ready, None) {
        Err(CallError::Agent(refusal)) if crate::count_links().is_ok_and(|count| count == 0) => {
            Err(Code::Unavailable.error(refusal.to_string()))
        }
        _ => Ok(()),
    }
}

/// The first version of the specification in which the plugin supports `command`.
fn min_version(command: &str) -> Result<&'static str, Error> {
    match command {
        "ADD" | "DEL" => Ok("0.3.0"),
        "CHECK" => Ok("0.4.0"),
        "GC" | "STATUS" => Ok("1.1.0"),
        _ => Err(Code::Environment.error(format!("CNI_COMMAND {} is not known", quoted(command)))),
    }
}

fn check_supported(version: &str) -> Result<(), Error> {
    if VERSIONS.contains(&version) {
        return Ok(());
    }
    let known = VERSIONS.join(", ");
    Err(Code::Version.error(format!("CNI version {} is not supported; use one of {known}", quoted(version))))
}

fn add(configuration: &Configuration, version: &str) -> Result<Value, Error> {
    let interface = input::interface()?;
    let attach = configuration.attach(interface.clone())?;
    let placement = configuration.placement()?;
    let bandwidth = configuration.bandwidth()?;
    let (path, namespace) = input::namespace()?;
    let attached = plugin::attach(&configuration.socket, attach, placement, &namespace)?;
    if let Err(error) = bandwidth.apply(&attached, &namespace, &interface.name) {
        plugin::detach(&configuration.socket, &interface)?;
        return Err(Code::Refused.error(format!("{error:#}")));
    }
    Ok(output::result(version, configuration.prev_result.as_ref(), &interface.name, &path, &attached))
}

fn check(configuration: &Configuration) -> Result<(), Error> {
    let request = Request::Check(input::interface()?);
    let attached = call_agent(&configuration.socket, &request, Some(&input::namespace()?.1))?;
    let Some(expected) = configuration.prev_result.as_ref().map(output::addresses) else { return Ok(()) };
    match attached.iter().flat_map(|attached| &attached.addresses).find(|(own, _)| !expected.contains(own)) {
        Some((own, _)) => {
            Err(Code::Refused.error(format!("the container's address {own} is not in prevResult")))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_quote_a_bounded_part_of_the_input() {
        let long = "x".repeat(10_000);
        for error in [min_version(&long).unwrap_err(), check_supported(&long).unwrap_err()] {
            let printed = error.to_json("1.1.0").to_string();
            assert!(printed.len() < 400 && printed.contains("(10000 bytes)"), "{printed}");
        }
    }
}
