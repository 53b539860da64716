//! Every `--some-flag` can also come from the variable `SELVEDGE_SOME_FLAG`.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
};

use anyhow::{Result, bail};
use clap::{ArgAction, ArgMatches, Command, builder::BoolishValueParser, parser::ValueSource};
use selvedge_api::{Setting, SettingSource};
use selvedge_model::words::quoted;

const PREFIX: &str = "SELVEDGE_";

fn variable(flag: &str) -> String {
    format!("{PREFIX}{}", flag.to_uppercase().replace('-', "_"))
}

/// The variables that begin like ours.
struct Environment(BTreeMap<String, String>);

impl Environment {
    fn read() -> Self {
        let variables = env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()));
        Self(variables.filter(|(name, _)| name.to_uppercase().starts_with(PREFIX)).collect())
    }

    /// Whether the kubelet has set this variable for a Service, such as `selvedge` or `selvedge-health`.
    fn is_service_link(&self, name: &str) -> bool {
        let services = self.0.keys().filter_map(|name| name.strip_suffix("_SERVICE_HOST"));
        services.filter_map(|service| name.strip_prefix(service)).any(|rest| match rest {
            "_SERVICE_HOST" => true,
            "_PORT" => self.0.get(name).is_some_and(|value| value.contains("://")),
            _ => {
                let is_number = |rest: &str| rest.starts_with(|first: char| first.is_ascii_digit());
                rest.starts_with("_SERVICE_PORT") || rest.strip_prefix("_PORT_").is_some_and(is_number)
            }
        })
    }

    fn check(&self, known: &BTreeSet<String>) -> Result<()> {
        let mut unknown = self.0.keys().filter(|name| !known.contains(*name) && !self.is_service_link(name));
        let Some(name) = unknown.next() else { return Ok(()) };
        let distance = |known: &&String| strsim::damerau_levenshtein(&name.to_uppercase(), known);
        let nearest = known.iter().min_by_key(distance).map_or("", String::as_str);
        bail!("unknown environment variable {}; did you mean {nearest}?", quoted(name))
    }
}

pub fn with_variables(command: Command) -> Command {
    bind(command, &Environment::read())
}

fn bind(command: Command, environment: &Environment) -> Command {
    command.mut_subcommands(|command| bind(command, environment)).mut_args(|arg| {
        let Some(name) = arg.get_long().map(variable) else { return arg };
        if environment.is_service_link(&name) {
            return arg;
        }
        let arg = arg.env(name).hide_env_values(true);
        if matches!(arg.get_action(), ArgAction::SetTrue) {
            arg.value_parser(BoolishValueParser::new())
        } else {
            arg
        }
    })
}

/// A misspelt variable would leave a daemon without a restriction that its operator believes it has. The variables of all
/// commands count as known, because commands may share their environment.
pub fn refuse_unknown_variables(command: &Command) -> Result<()> {
    Environment::read().check(&variables(command))
}

fn variables(command: &Command) -> BTreeSet<String> {
    let own = command.get_arguments().filter_map(|arg| arg.get_long()).map(variable);
    own.chain(command.get_subcommands().flat_map(variables)).collect()
}

/// Each flag of the subcommand that was called, if it has a value and is no secret.
pub fn in_effect(command: &Command, matches: &ArgMatches) -> BTreeMap<String, Setting> {
    let Some((name, matches)) = matches.subcommand() else { return BTreeMap::new() };
    let setting = |arg: &clap::Arg| {
        let (flag, id) = (arg.get_long().filter(|&flag| flag != "token")?, arg.get_id().as_str());
        let values = Vec::from_iter(matches.get_raw(id)?.map(|value| value.to_string_lossy()));
        let source = match matches.value_source(id)? {
            ValueSource::CommandLine => SettingSource::Flag,
            ValueSource::EnvVariable => SettingSource::Environment,
            _ => SettingSource::Default,
        };
        Some((flag.to_owned(), Setting { value: values.join(","), source }))
    };
    command.find_subcommand(name).into_iter().flat_map(Command::get_arguments).filter_map(setting).collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn environment(variables: &str) -> Environment {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Environment(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    fn check(text: &str) -> Result<(), String> {
        environment(text).check(&variables(&crate::Command::command())).map_err(|error| error.to_string())
    }

    #[test]
    fn an_unknown_variable_is_refused_with_the_nearest_name() {
        for (typed, meant) in [
            ("SELVEDGE_ENCRIPTION", "SELVEDGE_ENCRYPTION"),
            ("selvedge_encryption", "SELVEDGE_ENCRYPTION"),
            ("SELVEDGE_NODE_PORT_ADDRESSES", "SELVEDGE_NODEPORT_ADDRESSES"),
            ("SELVEDGE_VXLAN_PORT_", "SELVEDGE_VXLAN_PORT"),
        ] {
            let error = check(&format!("SELVEDGE_VXLAN_SERVICE_HOST=10.96.0.5 {typed}=x")).unwrap_err();
            assert!(error.contains(typed) && error.ends_with(&format!("did you mean {meant}?")), "{error}");
        }
        assert_eq!(check("SELVEDGE_SERVICE_RANGE=x SELVEDGE_CREDENTIALS=x"), Ok(()));
    }

    #[test]
    fn the_variables_for_a_service_are_not_settings() {
        for service in ["SELVEDGE", "SELVEDGE_HEALTH"] {
            let injected = "@_SERVICE_HOST=10.96.0.5 @_SERVICE_PORT=80 @_SERVICE_PORT_HTTP=80 @_PORT=tcp://10.96.0.5:80
                @_PORT_80_TCP=tcp://10.96.0.5:80 @_PORT_80_TCP_PROTO=tcp @_PORT_80_TCP_PORT=80 @_PORT_80_TCP_ADDR=10.96.0.5";
            let injected = injected.replace('@', service);
            assert_eq!(check(&injected), Ok(()));
            assert!(environment(&injected).is_service_link(&format!("{service}_PORT")));
        }
        let overridden = environment("SELVEDGE_HEALTH_SERVICE_HOST=10.96.0.5 SELVEDGE_HEALTH_PORT=10257");
        assert!(!overridden.is_service_link("SELVEDGE_HEALTH_PORT"));
    }
}
