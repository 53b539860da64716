//! `selvedge apply`.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    path::PathBuf,
};

use anyhow::{Result, anyhow, bail};
use selvedge_model::{Part, ServiceName, ServiceSpec};
use selvedge_protocol::{
    Client, Error,
    call::{Applied, Apply, ApplyAndPrune, ApplyWithAllowLists, Outcome, Refusal},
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
    /// Services files in YAML or JSON, or - for standard input. Several are applied as one
    #[arg(short, long = "file", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// Also delete every other service that came from a services file. Services that labels declare are kept
    #[arg(long)]
    prune: bool,
    /// Change nothing if --prune would delete more services than this [default: as many as it keeps]
    #[arg(long, value_name = "COUNT", requires = "prune")]
    max_prune: Option<usize>,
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
    warnings: &'a [String],
}

#[derive(Serialize)]
struct PrunedRow<'a> {
    name: &'a ServiceName,
    /// Whether the service goes on as containers' labels declare it.
    left_to_labels: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    difference: Option<String>,
    warnings: &'a [String],
}

pub async fn run(args: Args) -> Result<()> {
    let files = read_files(&args)?;
    let client = args.connection.connect().await?;
    let applied = send(&client, &files, &args).await?;
    let services = || files.iter().flat_map(|file| &file.services);
    let warn = |name: &ServiceName, warnings: &[String]| {
        for what in warnings {
            eprintln!("warning: service {:?} {what}", name.as_str());
        }
    };

    let mut rows = Vec::new();
    for ((name, spec), service) in services().zip(&applied.services) {
        warn(name, &service.warnings);
        let differs = args.dry_run && service.outcome != Outcome::Unchanged;
        let after = || ServiceSpec { addresses: service.addresses.clone(), ..spec.clone() };
        let difference = differs.then(|| difference(service.before.as_ref(), Some(&after()))).transpose()?;
        let (addresses, warnings) = (&service.addresses, &service.warnings);
        rows.push(Row { name, outcome: service.outcome, addresses, difference, warnings });
    }
    let mut pruned = Vec::new();
    for service in &applied.pruned {
        warn(&service.name, &service.warnings);
        pruned.push(PrunedRow {
            name: &service.name,
            left_to_labels: service.is_left_to_labels,
            difference: args.dry_run.then(|| difference(service.before.as_ref(), None)).transpose()?,
            warnings: &service.warnings,
        });
    }
    let revision = applied.position.revision;
    let data = json!({ "dry_run": args.dry_run, "revision": revision, "services": rows, "pruned": pruned });
    args.output.show(&data, || Ok(text(&rows, &pruned, args.dry_run)))?;

    if args.dry_run {
        return Ok(());
    }
    let names: HashSet<_> =
        rows.iter().map(|row| row.name).chain(pruned.iter().map(|row| row.name)).collect();
    if !args.wait.wait && services().any(|(_, spec)| spec.publishes()) {
        // Only the nodes know whether their firewalls close a port.
        barrier::warn_of_problems(&client, applied.position, |name| names.contains(name)).await;
    }
    args.wait.wait(&args.connection, client, applied.position, |name| names.contains(name)).await
}

fn read_files(args: &Args) -> Result<Vec<ServicesFile>> {
    let files = args.files.iter().map(|path| ServicesFile::read(path)).collect::<Result<Vec<_>>>()?;
    let mut first_files = HashMap::new();
    for file in &files {
        if args.prune && args.max_prune.is_none() && file.services.is_empty() {
            bail!(
                "{} has no services, so it may be incomplete; to prune anyway, pass --max-prune",
                file.name
            );
        }
        for (name, _) in &file.services {
            if let Some(first) = first_files.insert(name, &file.name) {
                return Err(file.error_at(name, Part::Whole, &format!("it is also declared in {first}")));
            }
        }
    }
    Ok(files)
}

/// Uses the oldest call that can express the request, so that an older server refuses exactly what it cannot do.
async fn send(client: &Client, files: &[ServicesFile], args: &Args) -> Result<Applied> {
    let services = Vec::from_iter(files.iter().flat_map(|file| &file.services).cloned());
    let has_allow_list = services.iter().any(|(_, spec)| spec.has_allow_list());
    let apply = Apply { services, dry_run: args.dry_run };
    let result = if args.prune {
        client.call(ApplyAndPrune { apply, limit: args.max_prune }).await
    } else if has_allow_list {
        client.call(ApplyWithAllowLists(apply)).await
    } else {
        client.call(apply).await
    };
    result.map_err(|error| match &error {
        Error::Refused(Refusal::Denied(reason)) if reason.contains("variant `apply_and_prune`") => {
            anyhow!("nothing was changed: the server is too old for --prune; upgrade it")
        }
        Error::Refused(Refusal::Denied(reason)) if reason.contains("variant `apply_with_allow_lists`") => {
            anyhow!("the server is too old for allow_from and allow_to; upgrade it, and then the nodes")
        }
        Error::Refused(Refusal::Service { service, part, message }) => {
            match files.iter().find(|file| file.declares(service)) {
                Some(file) => file.error_at(service, *part, message),
                None => error.into(),
            }
        }
        _ => error.into(),
    })
}

fn text(rows: &[Row<'_>], pruned: &[PrunedRow<'_>], dry_run: bool) -> String {
    let would = if dry_run { "would be " } else { "" };
    let line = |name: &ServiceName, what: String, difference: &Option<String>| {
        format!("service {name} {what}\n{}", difference.as_deref().unwrap_or_default())
    };
    let applied = rows.iter().map(|row| {
        let what = match row.outcome {
            Outcome::Created => format!("{would}created, at {}", output::list(row.addresses)),
            Outcome::Changed => format!("{would}changed"),
            Outcome::Unchanged => "unchanged".into(),
        };
        line(row.name, what, &row.difference)
    });
    let deleted = pruned.iter().map(|row| {
        let what = if row.left_to_labels { "left to the labels that declare it" } else { "deleted" };
        line(row.name, format!("{would}{what}"), &row.difference)
    });
    let text: String = applied.chain(deleted).collect();
    if text.is_empty() { "the file has no services".into() } else { text }
}

fn difference(before: Option<&ServiceSpec>, after: Option<&ServiceSpec>) -> Result<String> {
    let [before, after] = [before, after].map(|spec| spec.map(serde_saphyr::to_string).transpose());
    let (before, after) = (before?.unwrap_or_default(), after?.unwrap_or_default());
    // After the timeout the diff is still correct, but may not be minimal.
    let lines =
        similar::TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(&before, &after);
    Ok(lines.unified_diff().to_string())
}
