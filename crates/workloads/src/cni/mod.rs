//! The CNI plugin, for versions 0.3.0 to 1.1.0 of the specification.

mod input;
mod install;
mod loopback;
mod output;

use std::{
    fs::File,
    io::{self, Read},
    os::fd::AsFd,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use selvedge_netlink::route::Routing;
use serde_json::{Value, json};

pub use self::install::{
    Precedence, configuration_ahead, install_binary, install_configuration, installed_files, lend_loopback,
    withdraw_configuration,
};
use self::{
    input::{Configuration, variable},
    output::{Code, Error, VERSIONS},
};
use crate::{Attached, Reply, Request, link, socket};

/// How long ADD waits for an agent that is being restarted.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_INPUT_BYTES: u64 = 16 << 20;

/// Whether a runtime started this process as its plugin.
pub fn is_called() -> bool {
    std::env::var_os("CNI_COMMAND").is_some() && std::env::args_os().len() <= 1
}

pub fn main() -> ExitCode {
    let mut input = Vec::new();
    let read = io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut input);
    let version = input::version(&input).unwrap_or_else(|| VERSIONS[VERSIONS.len() - 1].into());
    let read = read.map_err(|error| Code::Io.because(format!("cannot read the configuration: {error}")));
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
    let since = match command.as_str() {
        "VERSION" => return Ok(Some(json!({ "cniVersion": version, "supportedVersions": VERSIONS }))),
        "ADD" | "DEL" => "0.3.0",
        "CHECK" => "0.4.0",
        "GC" | "STATUS" => "1.1.0",
        _ => return Err(Code::Environment.because(format!("CNI_COMMAND {command:?} is not known"))),
    };
    let configuration = Configuration::parse(input)?;
    if !VERSIONS.contains(&version) {
        let known = VERSIONS.join(", ");
        return Err(
            Code::Version.because(format!("CNI version {version:?} is not supported; use one of {known}"))
        );
    }
    if version < since {
        return Err(Code::Version.because(format!("{command} needs CNI version {since}, not {version}")));
    }
    if configuration.plugin == loopback::PLUGIN {
        return loopback::run(&command, version);
    }
    match command.as_str() {
        "ADD" => add(&configuration, version).map(Some),
        "DEL" => delete(&configuration).map(|()| None),
        "CHECK" => check(&configuration).map(|()| None),
        "GC" => configuration
            .collect()
            .map_or(Ok(None), |request| ask(&configuration, &request, None).map(|_| None)),
        _ => match ask(&configuration, &Request::Ready, None) {
            Ok(_) => Ok(None),
            Err(error) => Err(Error { code: Code::Unavailable, ..error }),
        },
    }
}

fn add(configuration: &Configuration, version: &str) -> Result<Value, Error> {
    let interface = input::interface()?;
    let request = Request::Attach(configuration.attach(interface.clone())?);
    let (path, namespace) = input::namespace()?;
    let deadline = Instant::now() + PATIENCE;
    let attached = loop {
        match ask(configuration, &request, Some(&namespace)) {
            Err(error) if error.code == Code::TryAgain && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(50));
                // An agent that ended before it answered may have done part of the work.
                if error.is_cut_off {
                    remove_link(&interface)?;
                }
            }
            result => break result?.ok_or_else(|| Code::Io.because("the agent's answer is empty"))?,
        }
    };
    Ok(output::result(version, configuration.prev_result.as_ref(), &interface.name, &path, &attached))
}

fn delete(configuration: &Configuration) -> Result<(), Error> {
    let interface = input::interface()?;
    match ask(configuration, &Request::Detach(interface.clone()), None) {
        // The agent frees the address when it finds the link gone.
        Err(error) if matches!(error.code, Code::TryAgain | Code::Io) => remove_link(&interface),
        result => result.map(drop),
    }
}

fn check(configuration: &Configuration) -> Result<(), Error> {
    let request = Request::Check(input::interface()?);
    let attached = ask(configuration, &request, Some(&input::namespace()?.1))?;
    let Some(expected) = configuration.prev_result.as_ref().map(output::addresses) else { return Ok(()) };
    match attached.iter().flat_map(|attached| &attached.addresses).find(|(own, _)| !expected.contains(own)) {
        Some((own, _)) => {
            Err(Code::Refused.because(format!("the container's address {own} is not in prevResult")))
        }
        None => Ok(()),
    }
}

fn remove_link(interface: &crate::Interface) -> Result<(), Error> {
    let name = link::host_link(&interface.id());
    let removed = Routing::open().and_then(|mut host| host.delete_link(&name));
    removed.map_err(|error| Code::Io.because(format!("cannot remove link {name}: {error}")))
}

fn ask(
    configuration: &Configuration,
    request: &Request,
    namespace: Option<&File>,
) -> Result<Option<Attached>, Error> {
    let path = &configuration.socket;
    let reply: Reply = socket::call(path, request, namespace.map(File::as_fd)).map_err(|error| {
        let code = if socket::is_down(&error) { Code::TryAgain } else { Code::Io };
        let never_reached =
            matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused);
        let message = format!("the Selvedge agent does not answer at {}: {error}", path.display());
        Error { code, message, is_cut_off: !never_reached }
    })?;
    Ok(reply?)
}
