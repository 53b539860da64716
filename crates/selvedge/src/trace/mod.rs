//! `selvedge trace`.

mod fast_path;
mod follow;
mod names;

use anyhow::Result;
use selvedge_api::{Hostnames, client};
use selvedge_model::{Frontend, words::counted};

use self::{
    follow::{Attempt, BackendPath, Trace, trace},
    names::{Destination, Names},
};
use crate::{
    local_agent::AgentArgs,
    output::{self, OutputArgs, Verdict, WithVerdict, milliseconds},
};

/// The most backends to print, for those in rotation and those out of it separately. JSON lists them all.
const MAX_SHOWN: usize = 12;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if no problem was found, 1 if the path is broken, 2 if the result is unknown."
)]
pub struct Args {
    /// A service, a workload or an address, such as web:80, shop/db:5432 or [fd00::2]:53/udp
    #[arg(value_name = "HOST:PORT[/PROTOCOL]")]
    to: Destination,
    /// The client: a workload, such as shop/web-0, or an address [default: this node]
    #[arg(long, value_name = "HOST")]
    from: Option<String>,
    /// Also open a TCP connection from this node to the address, and to up to 32 backends
    #[arg(long)]
    connect: bool,
    #[command(flatten)]
    agent: AgentArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(Args { to, from, connect, agent, output }: Args) -> Result<Verdict> {
    let status = &agent.ask(client::status)?;
    let names = Names { agent: &agent, status };
    let (address, from) = names.resolve(&to, from.as_deref().map(str::trim))?;
    let mut report = trace(&agent, status, (address, to.protocol), from, connect)?;
    names.name_backends(&mut report)?;
    let report = &report;
    let verdict = if report.breaks.is_empty() { Verdict::Healthy } else { Verdict::Faulty };
    output.show(&WithVerdict { verdict, report }, || Ok(text(report, &status.hostnames()))).map(|()| verdict)
}

fn text(trace: &Trace, hostnames: &Hostnames) -> String {
    let labelled = |label: &str, text: String| output::labelled(label, hostnames.show(&text));
    let Trace { node, to, protocol, client, .. } = trace;
    let client =
        if client.is_own { format!("this node ({})", client.address) } else { client.address.to_string() };
    let mut text = labelled("Trace", format!("{to}/{protocol} on {node}, from {client}"));
    if let Some(owner) = &trace.owner {
        let frontend = match (Frontend {
            address: owner.frontend.ip(),
            protocol: *protocol,
            port: owner.frontend.port(),
        }) {
            frontend if frontend.port == 0 => format!("every port of {}", frontend.address),
            frontend if frontend.is_any_address() => format!("{frontend} at any address of the node"),
            frontend => frontend.to_string(),
        };
        let inside =
            trace.namespace.iter().map(|path| format!(", in {}", path.display())).collect::<String>();
        text += &labelled("Frontend", format!("{frontend}, of {}{inside}", owner.service.described()));
        text.extend(
            owner.affinity_seconds.map(|seconds| labelled("", format!("session affinity: {seconds} s"))),
        );
    }
    let total = trace.backends.iter().map(|path| u32::from(path.backend.shares)).sum();
    for (label, in_rotation) in [("Backend", true), ("Excluded", false)] {
        let mut paths =
            Vec::from_iter(trace.backends.iter().filter(|path| (path.backend.shares > 0) == in_rotation));
        paths.sort_by_key(|path| matches!(path.connection, None | Some(Attempt::Connected { .. })));
        text.extend(
            paths
                .iter()
                .take(MAX_SHOWN)
                .flat_map(|path| backend_lines(label, path, total))
                .map(|(label, line)| labelled(label, line)),
        );
        text.extend(
            paths.get(MAX_SHOWN..).filter(|rest| !rest.is_empty()).map(|rest| {
                labelled(label, format!("and {} more; use -o json to list them all", rest.len()))
            }),
        );
    }
    text.extend(trace.policy.iter().map(|decision| labelled("Policy", decision.to_string())));
    text.extend(trace.table.iter().map(|table| labelled("Kernel", format!("checked against table {table}"))));
    text.extend(trace.fast_path.iter().map(|fast_path| match &fast_path.reason {
        None => labelled("Fast path", "used once the connection is established".into()),
        Some(reason) => labelled("Fast path", format!("not used: {reason}")),
    }));
    text.extend(trace.connection.iter().map(|attempt| labelled("Connection", outcome(attempt))));
    text.extend(trace.problems.iter().map(|problem| labelled("Problem", problem.clone())));
    text.extend(trace.breaks.iter().take(MAX_SHOWN).map(|reason| labelled("Error", reason.clone())));
    match trace.breaks.len() {
        0 if trace.connection.is_some() => text + &labelled("Result", "reachable".into()),
        0 => {
            text + &labelled(
                "Result",
                "no problems found on this node; use --connect to test end to end".into(),
            )
        }
        all if all > MAX_SHOWN => {
            text + &labelled("Error", format!("and {}", counted(all - MAX_SHOWN, "more error")))
        }
        _ => text,
    }
}

fn backend_lines<'a>(
    label: &'a str,
    BackendPath { backend, route, source, connection }: &BackendPath,
    total: u32,
) -> Vec<(&'a str, String)> {
    let address = if backend.address.port() == 0 {
        backend.address.ip().to_string()
    } else {
        backend.address.to_string()
    };
    let identity =
        [Some(address), backend.name.clone(), backend.node.as_ref().map(|node| format!("on {node}"))];
    let share = (backend.shares > 0).then(|| format!("weight {}/{total}", backend.shares));
    let state = [Some(backend.state.to_string()), share, backend.reason.clone()];
    let path =
        [route.clone(), source.map(|source| format!("source {source}")), connection.as_ref().map(outcome)];
    let [identity, state, path] = [(identity, " "), (state, ", "), (path, "; ")]
        .map(|(parts, separator)| Vec::from_iter(parts.into_iter().flatten()).join(separator));
    let details = Some(path)
        .filter(|path| !path.is_empty())
        .into_iter()
        .chain(backend.policy.iter().map(ToString::to_string));
    [(label, format!("{identity}: {state}"))].into_iter().chain(details.map(|line| ("", line))).collect()
}

fn outcome(attempt: &Attempt) -> String {
    match attempt {
        Attempt::Connected { microseconds } => format!("connected in {} ms", milliseconds(*microseconds)),
        Attempt::Refused => "refused".into(),
        Attempt::Silent => "timed out".into(),
        Attempt::Failed { why } => why.clone(),
    }
}
