//! The `selvedge` command, which is also the plugin for CNI and for netavark.

mod agent;
mod apply;
mod barrier;
mod connection;
mod delete;
mod doctor;
mod drain;
mod flows;
mod get;
mod kubernetes;
mod lab;
mod local_agent;
mod manual;
mod mesh;
mod output;
mod pause;
mod process;
mod progress;
mod rotate_key;
mod server;
mod services_file;
mod settings;
mod status;
mod store;
mod swarm;
mod token;
mod trace;
mod uninstall;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use selvedge_workloads::{cni, netavark};

use crate::{output::Verdict, settings::with_variables};

/// A container cluster network: overlay, addresses, services and the ingress mesh.
///
/// To try it without root and without changing this machine's network: selvedge lab up -f FILE
#[derive(Parser)]
#[command(name = "selvedge", version, max_term_width = 110)]
enum Command {
    /// Run the cluster's server and print the join command
    Server(server::Args),
    /// Run this node's agent
    Agent(Box<agent::Args>),
    /// Create or update services from a file
    Apply(apply::Args),
    /// List services, nodes, workloads, policies or networks
    Get(get::Args),
    /// Delete services or nodes
    Delete(delete::Args),
    /// Stop sending new connections to a workload, or to all workloads of a node
    Drain(drain::Args),
    /// Show the status and problems of this node and its cluster
    Status(status::Args),
    /// Check overlay connectivity between all nodes
    Mesh(mesh::Args),
    /// Show recent connections, and what happened to them
    Flows(flows::Args),
    /// Trace a connection from this node to a service, and show where it fails
    Trace(trace::Args),
    /// Check this node, with or without Selvedge, or the saved output of other tools for network problems
    Doctor(doctor::Args),
    /// Pause the automatic repair of this node's rules and routes
    Pause(pause::Args),
    /// Replace this node's WireGuard key
    RotateKey(rotate_key::Args),
    /// Print the join token, and renew it if it has expired
    Token(token::Args),
    /// Revoke admin.json and the join token, and generate new ones
    RotateAdmin(token::RotateAdminArgs),
    /// Back up a running cluster's state to a file
    Backup(store::BackupArgs),
    /// Restore a backup into a server's store, which may be a file or etcd
    Restore(store::RestoreArgs),
    /// Run a cluster in network namespaces on this machine
    Lab(lab::Args),
    /// Remove everything that the agent installed on this node, and disconnect its workloads
    Uninstall(uninstall::Args),
    /// Keep a Swarm node's restricted ports closed while its agent cannot start; the systemd unit runs this
    EnforceRestrictions(swarm::EnforceArgs),
    /// Exit with 0 if the --ready-file exists; a probe for pods without a shell
    Ready(kubernetes::ReadyArgs),
    /// Print a shell completion script
    Completions(manual::CompletionsArgs),
    /// Write a man page for each command
    ManPages(manual::PagesArgs),
}

fn main() -> ExitCode {
    process::exit_on_panic();
    if cni::is_called() {
        return cni::main();
    }
    if netavark::is_called() {
        return netavark::main();
    }
    let matches = with_variables(Command::command()).get_matches();
    let failure = |error: anyhow::Error, code: ExitCode| {
        // A broken pipe, as in `selvedge get services | head`, needs no error message.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("error: {error:#}");
        }
        code
    };
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let is_diagnostic = matches!(command, Command::Mesh(_) | Command::Trace(_) | Command::Doctor(_));
    run(command, &matches).unwrap_or_else(|error| {
        failure(error, if is_diagnostic { Verdict::Unknown.into() } else { ExitCode::FAILURE })
    })
}

fn run(command: Command, matches: &ArgMatches) -> Result<ExitCode> {
    if matches!(command, Command::Server(_) | Command::Agent(_)) {
        settings::refuse_unknown_variables(&Command::command())?;
    }
    let done = match command {
        Command::Mesh(args) => return mesh::run(args).map(Into::into),
        Command::Trace(args) => return trace::run(args).map(Into::into),
        Command::Doctor(args) => return doctor::run(args).map(Into::into),
        Command::Server(args) => server::run(args),
        Command::Agent(args) => agent::run(*args, settings::in_effect(&Command::command(), matches)),
        Command::Apply(args) => process::block_on(apply::run(args)),
        Command::Get(args) => process::block_on(get::run(args)),
        Command::Flows(args) => process::block_on(flows::run(args)),
        Command::Delete(args) => process::block_on(delete::run(args)),
        Command::Token(args) => process::block_on(token::run(args)),
        Command::RotateAdmin(args) => process::block_on(token::rotate_admin(args)),
        Command::Backup(args) => process::block_on(store::backup(args)),
        Command::Restore(args) => store::restore(args),
        Command::RotateKey(args) => process::block_on(rotate_key::run(args)),
        Command::Pause(args) => pause::run(args),
        Command::Drain(args) => process::block_on(drain::run(args)),
        Command::Status(args) => process::block_on(status::run(args)),
        Command::Lab(args) => lab::run(args),
        Command::Uninstall(args) => uninstall::run(args),
        Command::EnforceRestrictions(args) => swarm::enforce_restrictions(args),
        Command::Ready(args) => kubernetes::ready(&args),
        Command::Completions(args) => manual::completions(args, Command::command()),
        Command::ManPages(args) => manual::pages(args, with_variables(Command::command())),
    };
    done.map(|()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        with_variables(Command::command()).debug_assert();
    }
}
