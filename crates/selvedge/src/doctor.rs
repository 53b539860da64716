//! `selvedge doctor`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use selvedge_doctor::{Evidence, Finding, Report, Text, Unread, examine, live, saved};
use selvedge_model::{Subnet, words::counted};

use crate::output::{
    OutputArgs, Verdict, WithVerdict, labelled, list, page_width, paragraph, print, printable,
};

const MAX_SHOWN: usize = 25;
const TOOLS: &str = "iptables, nft, ipvsadm, ip, arp, bridge fdb, docker network inspect, docker service ls or ps, or ovs-ofctl";
const LIVE: &str = "On a live node";

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if no problem was found, 1 if there are findings, 2 if the result is unknown."
)]
pub struct Args {
    /// Saved or pasted output of iptables, nft, ipvsadm, ip, arp, bridge, docker and ovs-ofctl; - for standard input.
    /// Each directory is one node [default: check this node]
    #[arg(value_name = "FILE|DIR")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
    /// Save the collected data, without secrets, in this new directory, to compare nodes later; - for standard output
    #[arg(long, value_name = "DIR", conflicts_with = "paths", help_heading = LIVE)]
    save: Option<PathBuf>,
    /// Address ranges of a cluster that this node has not joined yet
    #[arg(long, value_delimiter = ',', help_heading = LIVE)]
    range: Vec<Subnet>,
    /// How long to monitor the xtables lock, if it exists
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = humantime::parse_duration, help_heading = LIVE)]
    watch: Duration,
    /// Directory of the agent's socket
    #[arg(long, default_value = selvedge_files::RUN_DIR, value_name = "DIR", help_heading = LIVE)]
    run_dir: PathBuf,
    /// Path of dockerd's socket
    #[arg(long, default_value = "/var/run/docker.sock", value_name = "FILE", help_heading = LIVE)]
    docker_socket: PathBuf,
    /// dockerd's --exec-root
    #[arg(long, default_value = crate::swarm::EXEC_ROOT, value_name = "DIR", help_heading = LIVE)]
    docker_exec_root: PathBuf,
}

pub fn run(
    Args { paths, output, save, range: ranges, watch, run_dir, docker_socket, docker_exec_root }: Args,
) -> Result<Verdict> {
    let (report, texts) = if paths.is_empty() {
        let (progress, options) =
            (output.progress(), live::Options { run_dir, docker_socket, docker_exec_root, ranges, watch });
        live::examine_node(&options, |rule| progress.set([format!("checking {}", rule.words())]))?
    } else {
        let texts = Vec::from_iter(
            paths.iter().map(|path| Text::read(path)).collect::<Result<Vec<_>>>()?.into_iter().flatten(),
        );
        let mut report = examine(&texts);
        if report.read.is_empty() {
            report.notes.push(format!("the input should be the output of {TOOLS}"));
        }
        (report, texts)
    };
    let verdict = match () {
        () if !report.findings.is_empty() => Verdict::Faulty,
        () if report.checked.is_empty() || !report.skipped.is_empty() => Verdict::Unknown,
        () => Verdict::Healthy,
    };
    if save.as_ref().is_some_and(|path| path == "-") {
        eprint!("{}", text(&report, verdict));
        return print(saved::to_bundle(&report, &texts)?).map(|()| verdict);
    }
    output.show(&WithVerdict { verdict, report: &report }, || Ok(text(&report, verdict)))?;
    save.map_or(Ok(()), |directory| saved::to_directory(&directory, &report, &texts)).map(|()| verdict)
}

fn text(report: &Report, verdict: Verdict) -> String {
    let mut text = String::from_iter(report.findings.iter().take(MAX_SHOWN).map(finding));
    if !report.read.is_empty() {
        text += &labelled("Read", list(report.read.iter().map(|(kind, &number)| counted(number, kind))));
    }
    for Unread { file, count: number, lines } in report.unread.iter().take(MAX_SHOWN) {
        let runs = lines
            .iter()
            .map(|&(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") });
        let more = if lines.iter().map(|(first, last)| last - first + 1).sum::<usize>() < *number {
            ", …"
        } else {
            ""
        };
        text += &labelled(
            "Unparsed",
            format!("{} of {file} not understood: {}{more}", counted(*number, "line"), list(runs)),
        );
    }
    if !report.checked.is_empty() {
        text +=
            &labelled("Checked", Vec::from_iter(report.checked.keys().map(|rule| rule.words())).join("; "));
    }
    text.extend(report.skipped.iter().map(|what| labelled("Unchecked", what)));
    text.extend(report.notes.iter().map(|note| labelled("Note", note)));
    text + &labelled(
        "Result",
        match (verdict, report.findings.len()) {
            (Verdict::Healthy, _) => "healthy: no problems found".into(),
            (Verdict::Unknown, _) if !report.skipped.is_empty() => {
                "unknown: some checks could not run".into()
            }
            (Verdict::Unknown, _) => "unknown: no check applies to this input alone".into(),
            (Verdict::Faulty, all @ ..=MAX_SHOWN) => counted(all, "finding"),
            (Verdict::Faulty, all) => format!("{all} findings; use -o json to list them all"),
        },
    )
}

/// Commands are not wrapped, so that they can be copied.
fn finding(Finding { summary, evidence, effect, fix, .. }: &Finding) -> String {
    let evidence = evidence.iter().enumerate().map(|(index, Evidence { file, line, text })| {
        let line = line.map_or(String::new(), |line| format!(":{line}"));
        labelled(if index == 0 { "  Evidence" } else { "" }, format!("{file}{line}"))
            + &paragraph("", 14, text, page_width())
    });
    let fix = fix.iter().enumerate().map(|(index, line)| {
        let label = if index == 0 { "  Fix" } else { "" };
        line.strip_prefix("# ")
            .map_or_else(|| format!("{label:12}{}\n", printable(line)), |advice| labelled(label, advice))
    });
    [
        labelled("Finding", summary),
        evidence.collect(),
        labelled("  Impact", effect),
        fix.collect(),
        "\n".into(),
    ]
    .concat()
}
