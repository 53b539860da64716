//! `selvedge apply`.

use std::{collections::HashSet, net::IpAddr, path::PathBuf};

use anyhow::{Result, bail};
use selvedge_model::{ServiceName, ServiceSpec};
use selvedge_protocol::{
    Error,
    call::{AppliedService, Apply, ApplyWithAllowLists, Outcome, Refusal},
};
use serde::Serialize;
use serde_json::json;

use crate::{
    barrier::{self, WaitArgs},
    connection::ConnectionArgs,
    output::{self, OutputArgs},
    services_file::ServicesFile,
};

#[derive(clap::Args)]
pub struct Args {
    /// Services file in YAML or JSON, or - for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Print a diff without changing anything
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a ServiceName,
    outcome: Outcome,
    addresses: &'a [IpAddr],
    #[serde(skip_serializing_if = "Option::is_none")]
    difference: Option<String>,
}

pub async fn run(args: Args) -> Result<()> {
    let file = ServicesFile::read(&args.file)?;
    let client = args.connection.connect().await?;
    let call = Apply { services: file.services.clone(), dry_run: args.dry_run };
    let has_allow_list = file.services.iter().any(|(_, spec)| spec.has_allow_list());
    let result =
        if has_allow_list { client.call(ApplyWithAllowLists(call)).await } else { client.call(call).await };
    let applied = match result {
        Err(Error::Refused(Refusal::Denied(reason))) if reason.contains("`apply_with_allow_lists`") => {
            bail!("the server is too old for allow_from and allow_to; upgrade it, and then the nodes")
        }
        Err(Error::Refused(Refusal::Service { service, part, message })) => {
            return Err(file.error_at(&service, part, &message));
        }
        result => result?,
    };

    let mut rows = Vec::new();
    for ((name, spec), service) in file.services.iter().zip(&applied.services) {
        for what in &service.warnings {
            eprintln!("warning: service {:?} {what}", name.as_str());
        }
        let differs = args.dry_run && service.outcome != Outcome::Unchanged;
        let difference = differs.then(|| difference(spec, service)).transpose()?;
        rows.push(Row { name, outcome: service.outcome, addresses: &service.addresses, difference });
    }
    let data = json!({ "dry_run": args.dry_run, "revision": applied.position.revision, "services": rows });
    args.output.show(&data, || Ok(text(&rows, args.dry_run)))?;

    if args.dry_run {
        return Ok(());
    }
    let names: HashSet<_> = file.services.iter().map(|(name, _)| name).collect();
    let publishes = |spec: &ServiceSpec| spec.ports.iter().any(|port| port.published.is_some());
    if !args.wait.wait && file.services.iter().any(|(_, spec)| publishes(spec)) {
        // Only the nodes know whether their firewalls close a port.
        barrier::warn_of_problems(&client, applied.position, |name| names.contains(name)).await;
    }
    args.wait.wait(&args.connection, client, applied.position, |name| names.contains(name)).await
}

fn text(rows: &[Row<'_>], dry_run: bool) -> String {
    let would = if dry_run { "would be " } else { "" };
    let line = |Row { name, outcome, addresses, difference }: &Row<'_>| {
        let what = match outcome {
            Outcome::Created => format!("{would}created, at {}", output::list(*addresses)),
            Outcome::Changed => format!("{would}changed"),
            Outcome::Unchanged => "unchanged".into(),
        };
        format!("service {name} {what}\n{}", difference.as_deref().unwrap_or_default())
    };
    if rows.is_empty() { "the file has no services".into() } else { rows.iter().map(line).collect() }
}

fn difference(spec: &ServiceSpec, applied: &AppliedService) -> Result<String> {
    let before = applied.before.as_ref().map(serde_saphyr::to_string).transpose()?.unwrap_or_default();
    let after =
        serde_saphyr::to_string(&ServiceSpec { addresses: applied.addresses.clone(), ..spec.clone() })?;
    // After the timeout the diff is still correct, but may not be minimal.
    let lines =
        similar::TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(&before, &after);
    Ok(lines.unified_diff().to_string())
}
