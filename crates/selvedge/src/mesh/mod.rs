//! `selvedge mesh`.

mod grid;
mod html;
mod summary;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use selvedge_api::{
    client,
    mesh::{Mesh, gather},
};
use selvedge_model::words::counted;
use serde::Serialize;

use self::grid::{Cell, Grid};
use crate::{
    local_agent::AgentArgs,
    output::{Format, OutputArgs, Verdict, WithVerdict, labelled, milliseconds, printable},
};

/// The largest grid that fits in 80 columns.
const MAX_GRID_NODES: usize = 10;
const NAME_WIDTH: usize = 16;
const MAX_SHOWN: usize = 30;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if all nodes reach each other, 1 if a pair fails, 2 if the result is unknown."
)]
pub struct Args {
    /// Also write an HTML report with a heat map
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    agent: AgentArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    faults: &'a [String],
    #[serde(flatten)]
    mesh: &'a Mesh,
}

pub fn run(args: Args) -> Result<Verdict> {
    let members = args
        .agent
        .ask(client::members)?
        .context("this node has no part in an overlay; see `selvedge status`")?;
    let (progress, total) = (args.output.progress(), members.iter().count());
    let mut mesh = crate::process::block_on(async { Ok(gather(members, progress.of_nodes(total)).await) })?;
    drop(progress);
    if args.output.output == Format::Text {
        mesh.show_by(&args.agent.ask(client::status)?.hostnames());
    }
    let grid = Grid::new(&mesh);
    let faults = summary::faults(&grid);
    let verdict = match () {
        () if !faults.is_empty() => Verdict::Faulty,
        () if mesh.nodes.iter().any(|row| row.error.is_some())
            || grid.pairs().any(|(from, to)| grid.cell(from, to) == Cell::Unknown) =>
        {
            Verdict::Unknown
        }
        () => Verdict::Healthy,
    };
    args.output.show(&WithVerdict { verdict, report: &Report { faults: &faults, mesh: &mesh } }, || {
        Ok(text(&grid, &faults))
    })?;
    if let Some(path) = args.html {
        fs::write(&path, html::render(&grid, &faults))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(verdict)
}

fn text(grid: &Grid<'_>, faults: &[String]) -> String {
    let (mut text, encryption) = (String::new(), summary::encryption(grid));
    if grid.size() <= MAX_GRID_NODES {
        text += &table(grid, "from ↓ to →, in ms", |from, to| round_trip(grid.cell(from, to)));
        text.extend(
            encryption
                .is_some()
                .then(|| table(grid, "handshake, s ago", |from, to| handshake(grid, from, to))),
        );
    }
    text += &labelled("Nodes", summary::overview(grid));
    text.extend(encryption.map(|summary| labelled("WireGuard", summary)));
    text.extend(faults.iter().take(MAX_SHOWN).map(|fault| labelled("Problem", fault)));
    if faults.len() > MAX_SHOWN {
        text += &labelled(
            "Problem",
            format!(
                "and {}; use -o json or --html to list them all",
                counted(faults.len() - MAX_SHOWN, "other")
            ),
        );
    }
    text += &labelled("Result", summary::result(grid, faults));
    text + &String::from_iter(summary::unchecked(grid).iter().map(|what| labelled("Unchecked", what)))
}

fn round_trip(cell: Cell) -> String {
    match cell {
        Cell::Same => "·".into(),
        Cell::Unknown => "?".into(),
        Cell::Works(time) => milliseconds(time.into()),
        Cell::SmallOnly => "MTU".into(),
        Cell::Fails => "FAIL".into(),
    }
}

fn handshake(grid: &Grid<'_>, from: usize, to: usize) -> String {
    match grid.mesh.nodes[from]
        .paths
        .iter()
        .find(|path| path.to.as_str() == grid.name(to))
        .map(|path| path.encryption)
    {
        None => round_trip(grid.cell(from, to)),
        Some(pair) if !pair.encrypted => "off".into(),
        Some(pair) => pair.handshake_seconds.map_or("never".into(), |seconds| seconds.to_string()),
    }
}

fn table(grid: &Grid<'_>, title: &str, cell: impl Fn(usize, usize) -> String) -> String {
    let columns = String::from_iter((1..=grid.size()).map(|number| format!("{number:>6}")));
    let mut table = format!("{:1$}{columns}\n", title, NAME_WIDTH + 3);
    for from in 0..grid.size() {
        // Long names are cut at the start, because the names in a cluster mostly differ at the end.
        let name = Vec::from_iter(printable(grid.name(from)).chars());
        let name = match name.len().checked_sub(NAME_WIDTH + 1) {
            Some(over) => String::from_iter(['…'].iter().chain(&name[over + 2..])),
            None => String::from_iter(name),
        };
        table += &format!(
            "{:2} {name:NAME_WIDTH$}{}\n",
            from + 1,
            String::from_iter((0..grid.size()).map(|to| format!("{:>6}", cell(from, to))))
        );
    }
    table + "\n"
}

#[cfg(test)]
mod tests {
    use selvedge_api::mesh::{Path, Row};
    use selvedge_model::NodeName;

    use super::*;

    /// Paths for which `cell` gives `Unknown` are left out.
    fn mesh(size: usize, cell: impl Fn(usize, usize) -> Cell) -> Mesh {
        let name = |number| NodeName::new(format!("n{number:03}"));
        let path = |from, to| {
            let (time, full_size) = match cell(from, to) {
                Cell::Works(time) => (Some(time), Some(true)),
                Cell::SmallOnly => (Some(100), Some(false)),
                _ => (None, None),
            };
            Path {
                to: name(to),
                address: [10, 32, 0, 1].into(),
                round_trip_microseconds: time,
                mtu: 1450,
                full_size,
                encryption: Default::default(),
            }
        };
        let row = |from| {
            let paths = Vec::from_iter(
                (0..size)
                    .filter(|&to| to != from && cell(from, to) != Cell::Unknown)
                    .map(|to| path(from, to)),
            );
            Row { node: name(from), error: paths.is_empty().then(|| "the agent is down".into()), paths }
        };
        Mesh { nodes: (0..size).map(row).collect(), unchecked: Vec::new() }
    }

    fn output(mesh: &Mesh) -> String {
        let grid = Grid::new(mesh);
        text(&grid, &summary::faults(&grid))
    }

    fn with_faults(from: usize, to: usize) -> Cell {
        match (from, to) {
            (400, _) => Cell::Unknown,
            (_, 400) | (17, 333) | (5, 6) | (6, 5) => Cell::Fails,
            (250, _) | (_, 250) => Cell::SmallOnly,
            _ if from / 200 == to / 200 => Cell::Works(150 + (from * 7 + to * 13) as u32 % 200),
            _ => Cell::Works(900 * (from / 200).abs_diff(to / 200).pow(3) as u32 + (from * to) as u32 % 300),
        }
    }

    #[test]
    fn a_large_cluster_is_summarised_by_its_faults() {
        let mesh = mesh(600, with_faults);
        let faults = [
            "no node reaches n400",
            "n250 loses full-size packets with every node that it reaches",
            "n005 ↔ n006 fails",
            "n017 → n333 fails",
        ];
        assert_eq!(summary::faults(&Grid::new(&mesh)), faults);
        let output = output(&mesh);
        assert!(
            output.contains("every other pair that was measured works") && output.lines().count() < 12,
            "{output}"
        );
    }

    #[test]
    fn a_partition_is_one_fault() {
        let mesh = mesh(600, |from, to| if (from < 3) == (to < 3) { Cell::Works(100) } else { Cell::Fails });
        assert_eq!(
            summary::faults(&Grid::new(&mesh)),
            ["n000, n001, n002 are cut off from the other 597 nodes"]
        );
    }

    #[test]
    fn the_largest_grid_fits_in_80_columns() {
        let mut mesh = mesh(MAX_GRID_NODES, |from, _| Cell::Works(3 * 5_u32.pow(from as u32)));
        mesh.nodes[9].node = NodeName::new("z".repeat(60));
        let output = output(&mesh);
        assert!(output.lines().all(|line| line.chars().count() <= 80), "{output}");
    }

    /// Set `SELVEDGE_TEST_PAGE=FILE` to save the page for inspection.
    #[test]
    fn node_names_are_escaped_in_html() {
        let mut mesh = mesh(600, with_faults);
        mesh.nodes[599].node = NodeName::new("z</text><script>\"&");
        let grid = Grid::new(&mesh);
        let html = html::render(&grid, &summary::faults(&grid));
        assert!(html.contains("z&lt;/text&gt;&lt;script&gt;&quot;&amp;") && !html.contains("<script"));
        if let Some(path) = std::env::var_os("SELVEDGE_TEST_PAGE") {
            fs::write(path, &html).unwrap();
        }
    }
}
