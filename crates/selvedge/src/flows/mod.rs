//! `selvedge flows`.

mod filter;
mod gather;
mod map;
mod merge;
mod suggest;
mod text;

use std::{collections::HashMap, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use selvedge_api::flows::{Flow, Outcome};
use selvedge_model::{Timestamp, words::counted};
use serde::Serialize;

use self::{
    filter::Filter,
    gather::{Gathered, Gatherer},
    merge::{Addresses, MAX_REMEMBERED},
};
use crate::{
    connection::ConnectionArgs,
    local_agent::AgentArgs,
    output::{self, Format, OutputArgs, printable},
    progress::Progress,
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Ask every node, and not only this one
    #[arg(long)]
    cluster: bool,
    /// Keep printing new connections. With -o json, each is one line
    #[arg(short, long, conflicts_with_all = ["html", "suggest_policy"])]
    follow: bool,
    /// Show only this many of the most recent flows [default: 50 as text, and otherwise all]
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["html", "suggest_policy"])]
    last: Option<usize>,
    /// Write a map of who talks to whom, as one page; - for standard output
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print the policy that allows what all nodes have seen, for the workloads that --namespace and --workload select
    #[arg(long, conflicts_with_all = ["html", "service", "port", "denied"])]
    suggest_policy: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    agent: AgentArgs,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    flows: &'a [Flow],
    warnings: &'a [String],
}

pub async fn run(args: Args) -> Result<()> {
    let mut gatherer = Gatherer::new(&args.agent, args.cluster || args.suggest_policy)?;
    gatherer.needs_groups = args.suggest_policy || args.html.is_some() || args.filter.needs_groups();
    let Gathered { mut flows, warnings, since } = gatherer.gather(args.output.progress()).await?;
    warn(&warnings);
    if args.suggest_policy {
        flows.retain(|flow| args.filter.is_recent(flow));
        return output::print(suggest::policy(&args, &gatherer, &flows, since, warnings).await?);
    }
    flows.retain(|flow| args.filter.matches(flow));
    let hostnames = &gatherer.hostnames;
    if let Some(path) = &args.html {
        let page = map::render(&flows, since, &warnings);
        return match path.to_str() {
            Some("-") => output::print(page),
            _ => fs::write(path, page).with_context(|| format!("cannot write {}", path.display())),
        };
    }
    let last = args.last.unwrap_or(if args.output.output == Format::Text { 50 } else { usize::MAX });
    let (older, shown) = flows.split_at(flows.len().saturating_sub(last));
    if !args.follow {
        if !older.is_empty() && args.last.is_none() {
            eprintln!("note: {} left out; use --last or a filter", counted(older.len(), "older flow"));
        }
        return args
            .output
            .show(&Report { flows: shown, warnings: &warnings }, || Ok(text::table(shown, hostnames)));
    }
    shown.iter().try_for_each(|flow| print_line(&args, &gatherer, flow))?;
    follow(&args, gatherer, flows, warnings).await
}

/// Prints each flow again when it has new connections, with the number of those as its count.
async fn follow(
    args: &Args,
    mut gatherer: Gatherer<'_>,
    known: Vec<Flow>,
    mut warned: Vec<String>,
) -> Result<()> {
    let mut counts = HashMap::new();
    increases(known, &mut counts);
    loop {
        tokio::time::sleep(FOLLOW_INTERVAL).await;
        let Gathered { mut flows, warnings, .. } = gatherer.gather(Progress::default()).await?;
        warn(warnings.iter().filter(|warning| !warned.contains(warning)));
        warned = warnings;
        flows.retain(|flow| args.filter.matches(flow));
        increases(flows, &mut counts).iter().try_for_each(|flow| print_line(args, &gatherer, flow))?;
    }
}

/// Counts by addresses and outcome, which do not depend on how many of a connection's nodes have reported it so far.
fn increases(flows: Vec<Flow>, counts: &mut HashMap<(Addresses, Outcome), u64>) -> Vec<Flow> {
    if counts.len() > MAX_REMEMBERED {
        counts.clear();
    }
    let mut totals = HashMap::<_, Flow>::new();
    for flow in flows {
        let key = (merge::addresses(&flow), flow.connection.outcome);
        let count = flow.count + totals.get(&key).map_or(0, |earlier| earlier.count);
        totals.insert(key, Flow { count, ..flow });
    }
    let increase = |(key, flow): (_, Flow)| {
        let count = flow.count.saturating_sub(counts.insert(key, flow.count).unwrap_or(0));
        (count > 0).then_some(Flow { count, ..flow })
    };
    let mut increases = Vec::from_iter(totals.into_iter().filter_map(increase));
    increases.sort_by_key(|flow| flow.last);
    increases
}

fn print_line(args: &Args, gatherer: &Gatherer<'_>, flow: &Flow) -> Result<()> {
    output::print(match args.output.output {
        Format::Text => text::line(flow, &gatherer.hostnames),
        Format::Json => serde_json::to_string(flow)?,
        Format::Yaml => format!("---\n{}", serde_saphyr::to_string(flow)?),
    })
}

fn warn<'a>(warnings: impl IntoIterator<Item = &'a String>) {
    for warning in warnings {
        eprintln!("warning: {}", printable(warning));
    }
}

/// `2026-01-31T12:00:00Z`
fn time(Timestamp(milliseconds): Timestamp) -> String {
    const YEAR_9999: u64 = 253_370_764_800_000;
    humantime::format_rfc3339_seconds(
        std::time::UNIX_EPOCH + Duration::from_millis(milliseconds.min(YEAR_9999)),
    )
    .to_string()
}
