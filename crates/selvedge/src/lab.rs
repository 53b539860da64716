//! `selvedge lab`: the flags and the output. [`selvedge_lab::background`] does the work.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use clap::ValueEnum;
use selvedge_lab::background::{
    self, LabDirectory, MAX_SERVICES, REQUESTS, Supervisor, Table, Topology, Tour,
};
use selvedge_model::words::counted;
use selvedge_protocol::{Error, call::Refusal};

use crate::{
    agent::Routing,
    output::{print, table},
    server::Families,
    services_file::{self, ServicesFile},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Directory for the lab's files [default: selvedge-lab-UID in the temporary directory]
    #[arg(long, global = true, value_name = "DIR")]
    lab_dir: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start a server, nodes and an external client, add workloads to each service, and test every service
    Up {
        /// Services file, or - for standard input
        #[arg(short, long)]
        file: Option<PathBuf>,
        #[command(flatten)]
        topology: TopologyArgs,
    },
    /// Run a command on a node, the client, the server or a workload
    Exec {
        #[arg(value_name = "NODE")]
        host: String,
        /// Command to run [default: a shell]
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Stop the lab and everything that runs in it, and remove its files
    Down,
    #[command(hide = true)]
    Supervise { options: String },
}

#[derive(clap::Args, serde::Serialize, serde::Deserialize)]
struct TopologyArgs {
    /// Number of nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=30))]
    nodes: u16,
    /// IP families of workloads and services
    #[arg(long, value_enum, default_value = "ipv4", value_name = "FAMILY", ignore_case = true)]
    ip_family: Families,
    /// How packets are sent between nodes
    #[arg(long, value_enum, default_value = "vxlan", ignore_case = true)]
    routing: Routing,
}

/// What `lab up` passes to the hidden `lab supervise`, as JSON.
#[derive(serde::Serialize, serde::Deserialize)]
struct SupervisorOptions {
    topology: TopologyArgs,
    file_name: String,
    /// How the user invoked `selvedge lab`, for the suggested commands.
    invocation: String,
}

pub fn run(args: Args) -> Result<()> {
    let invocation = invocation(args.lab_dir.as_deref());
    let directory = LabDirectory::at(args.lab_dir)?;
    match args.action {
        Action::Up { file, topology } => up(&directory, file, topology, invocation),
        Action::Exec { host, command } => background::exec(&directory, &host, &command),
        Action::Down => print(if directory.tear_down()? { "the lab is down" } else { "no lab is up" }),
        Action::Supervise { options } => supervise(&directory, &serde_json::from_str(&options)?),
    }
}

fn up(
    directory: &LabDirectory,
    file: Option<PathBuf>,
    topology: TopologyArgs,
    invocation: String,
) -> Result<()> {
    let (file_name, content) = match file {
        Some(path) => services_file::read_bytes(&path)?,
        None => (String::new(), b"services: {}".into()),
    };
    ServicesFile::parse(file_name.clone(), &content)?;
    let options = serde_json::to_string(&SupervisorOptions { topology, file_name, invocation })?;
    let mut supervisor = Command::new(std::env::current_exe()?);
    supervisor.args(["lab", "supervise", &options, "--lab-dir"]).arg(directory.path());
    background::up(directory, &content, supervisor)
}

/// Uses `argv[0]` as it is, because `cargo run` passes a relative path that works from the user's directory.
fn invocation(lab_dir: Option<&Path>) -> String {
    let mut words = vec![std::env::args().next().unwrap_or_else(|| "selvedge".into()), "lab".into()];
    if let Some(directory) = lab_dir {
        words.extend(["--lab-dir".into(), directory.display().to_string()]);
    }
    shlex::try_join(words.iter().map(String::as_str)).expect("an argument has no NUL")
}

/// Returns only if the lab fails to start.
fn supervise(directory: &LabDirectory, options: &SupervisorOptions) -> Result<()> {
    let file = ServicesFile::parse(options.file_name.clone(), &fs::read(directory.services_file())?)?;
    let TopologyArgs { nodes, ip_family, routing } = options.topology;
    let topology = Topology {
        nodes,
        families: &ip_family.list(),
        server_flags: &["--ip-family", &flag_value(ip_family)],
        agent_flags: &["--routing", &flag_value(routing)],
    };
    let supervisor = Supervisor::start(directory, &topology, &file.services).map_err(|error| match error
        .downcast_ref()
    {
        Some(Error::Refused(Refusal::Service { service, part, message })) => {
            file.error_at(service, *part, message)
        }
        _ => error,
    })?;

    print(format!("The lab is up: a server, {} and an external client.", counted(nodes.into(), "node")))?;
    print_tour(supervisor.tour(), &options.invocation)?;
    if file.services.len() > MAX_SERVICES {
        print(format!("\nOnly the first {MAX_SERVICES} services were given workloads and tested."))?;
    }
    supervisor.detach()
}

fn flag_value(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn print_tour(tour: &Tour, invocation: &str) -> Result<()> {
    let Table { heading, rows } = tour.hosts();
    print(format!("\n{}", table(heading, rows)))?;
    let Table { heading, rows } = tour.test_services();
    if !rows.is_empty() {
        print(format!(
            "\nBackends that responded to {REQUESTS} requests via each node:\n\n{}",
            table(heading, rows)
        ))?;
    }
    let suggestions = tour.suggestions();
    let width = suggestions.iter().map(|(command, _)| command.len()).max().unwrap_or(0);
    let line = |(command, comment)| format!("  {invocation} {command:width$}  # {comment}\n");
    print(format!("\nTry next:\n\n{}", String::from_iter(suggestions.into_iter().map(line))))
}
