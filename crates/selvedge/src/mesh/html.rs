//! Renders a mesh as a self-contained HTML page, with no script and no external resource.

use std::{collections::BTreeMap, time::SystemTime};

use super::{
    grid::{Cell, Grid},
    summary,
};
use crate::output::{escaped, milliseconds};

/// The width of the heat map, and of the margin for node names, in pixels.
const SIDE: usize = 1200;
const MARGIN: usize = 170;
const LARGEST_CELL: usize = 52;
/// The height of a line of text, in pixels.
const LINE_HEIGHT: usize = 15;
const NAME_LEN: usize = 24;
/// Above this number of failing pairs, the heat map shows them clearly without rings.
const MAX_RINGS: usize = 300;

/// The upper bound of each colour's round-trip time, in microseconds.
const SHADES: [(u32, &str); 7] = [
    (250, "#e3eef9"),
    (500, "#c6dbef"),
    (1000, "#9ecae1"),
    (2000, "#6baed6"),
    (5000, "#4292c6"),
    (20_000, "#2166a8"),
    (u32::MAX, "#08306b"),
];
const FAULTS: [(Cell, &str, &str); 3] = [
    (Cell::Fails, "#d7191c", "fails"),
    (Cell::SmallOnly, "#f9a825", "loses full-size packets"),
    (Cell::Unknown, "#9e9e9e", "not measured"),
];

const HEAD: &str = r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Selvedge mesh</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; margin: 24px; color: #1a1a1a; background: #fff }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 17px; margin: 20px 0 6px } p, ul { margin: 6px 0 }
.faults { color: #a50f15; max-height: 18em; overflow: auto } .key span { white-space: nowrap; margin-right: 14px }
.key i { display: inline-block; width: 13px; height: 13px; margin-right: 5px; vertical-align: -1px }
svg { font-size: 11px } path { shape-rendering: crispEdges } .bad { fill: #a50f15; font-weight: bold }
.row { fill: transparent } .row:hover { stroke: #000 } circle { fill: transparent; stroke-width: 2 }
td, th { padding: 1px 18px 1px 0; text-align: right } td:first-child, th:first-child { text-align: left }
</style>
"#;

pub fn render(grid: &Grid<'_>, faults: &[String]) -> String {
    let items =
        |items: &[String]| String::from_iter(items.iter().map(|item| format!("<li>{}</li>", escaped(item))));
    let shades = SHADES.map(|(most, colour)| match most {
        u32::MAX => (colour, "slower".to_owned()),
        _ => (colour, format!("≤ {} ms", f64::from(most) / 1e3)),
    });
    let key = shades.into_iter().chain(FAULTS.map(|(_, colour, what)| (colour, what.into())));
    let key = String::from_iter(
        key.map(|(colour, what)| format!(r#"<span><i style="background:{colour}"></i>{what}</span> "#)),
    );
    let rows = (0..grid.size()).map(|from| {
        let [median, slowest] = row_times(grid, from);
        let count = |cell| (0..grid.size()).filter(|&to| grid.cell(from, to) == cell).count();
        format!(
            "<tr><td>{}<td>{median}<td>{slowest}<td>{}<td>{}",
            escaped(grid.name(from)),
            count(Cell::Fails),
            count(Cell::SmallOnly)
        )
    });
    format!(
        "{HEAD}<h1>Node connectivity</h1><p>{}: {}.</p>\n<ul class=\"faults\">{}</ul><p>Result: {}.</p>\n\
         <h2>Round trips from each row to each column</h2><p class=\"key\">{key}</p>\n{}\n<h2>Not checked</h2><ul>{}</ul>\n\
         <h2>By node</h2><table><tr><th>from<th>median, ms<th>slowest, ms<th>failing<th>losing full-size packets{}</table></html>\n",
        humantime::format_rfc3339_seconds(SystemTime::now()),
        escaped(
            &(summary::overview(grid)
                + &summary::encryption(grid).map_or(String::new(), |text| format!("; WireGuard {text}")))
        ),
        items(faults),
        summary::result(grid, faults),
        map(grid),
        items(&summary::unchecked(grid)),
        String::from_iter(rows),
    )
}

/// The median and the maximum round-trip time from one node.
fn row_times(grid: &Grid<'_>, from: usize) -> [String; 2] {
    let times = grid.times((0..grid.size()).map(|to| (from, to)));
    [times.get(times.len() / 2), times.last()]
        .map(|time| time.map_or("-".into(), |&time| milliseconds(time.into())))
}

fn map(grid: &Grid<'_>) -> String {
    let step = (SIDE / grid.size()).clamp(1, LARGEST_CELL);
    let side = step * grid.size();
    let middle = |number: usize| step * number + step / 2;
    let whole = MARGIN + side + 2 * LINE_HEIGHT;
    let mut svg = format!(
        r#"<svg role="img" aria-label="heat map" width="{whole}" height="{whole}" viewBox="-{MARGIN} -{MARGIN} {whole} {whole}">"#
    );
    svg += &format!(r#"<g transform="scale({step}) translate(0 .5)">{}</g>"#, cells(grid));
    for from in 0..grid.size() {
        let [median, slowest] = row_times(grid, from);
        let name = escaped(grid.name(from));
        let title = format!("from {name}: median {median} ms, slowest {slowest} ms");
        svg += &format!(
            r#"<rect class="row" y="{}" width="{side}" height="{step}"><title>{title}</title></rect>"#,
            step * from
        );
    }

    // A whole row or column of faults is easy to see. A single failing cell is circled.
    let is_bad = |&(from, to): &(usize, usize)| grid.cell(from, to) >= Cell::SmallOnly;
    let mut counts = vec![0; grid.size()];
    for (from, to) in grid.pairs().filter(is_bad) {
        counts[from] += 1;
        counts[to] += 1;
    }
    let fails_with_most = |node: usize| 2 * counts[node] > grid.size();
    let singles = Vec::from_iter(
        grid.pairs().filter(is_bad).filter(|&(from, to)| !fails_with_most(from) && !fails_with_most(to)),
    );
    for &(from, to) in singles.iter().filter(|_| step < LINE_HEIGHT && singles.len() <= MAX_RINGS) {
        let cell = grid.cell(from, to);
        let title = escaped(&format!("{} → {}", grid.name(from), grid.name(to)));
        svg += &format!(
            r#"<circle cx="{}" cy="{}" r="9" stroke="{}"><title>{title}</title></circle>"#,
            middle(to),
            middle(from),
            colour(cell).unwrap_or_default()
        );
    }
    for (from, to) in grid.pairs().filter(|_| step == LARGEST_CELL) {
        let (text, is_dark) = match grid.cell(from, to) {
            Cell::Works(time) => (milliseconds(time.into()), time > 2000),
            Cell::Fails => ("fails".into(), true),
            Cell::SmallOnly => ("MTU".into(), false),
            Cell::Same | Cell::Unknown => continue,
        };
        svg += &format!(
            r#"<text x="{}" y="{}" text-anchor="middle" fill="{}">{text}</text>"#,
            middle(to),
            middle(from) + 4,
            if is_dark { "white" } else { "black" }
        );
    }

    let is_faulty = |node: usize| {
        fails_with_most(node)
            || singles.len() <= MAX_RINGS && singles.iter().any(|&(from, to)| from == node || to == node)
    };
    for node in labelled_nodes(grid.size(), LINE_HEIGHT.div_ceil(step), is_faulty) {
        let name = Vec::from_iter(grid.name(node).chars());
        let name = escaped(&String::from_iter(&name[name.len().saturating_sub(NAME_LEN)..]));
        let class = if is_faulty(node) { "bad" } else { "" };
        let at = middle(node) + 4;
        svg += &format!(r#"<text class="{class}" x="-6" y="{at}" text-anchor="end">{name}</text>"#);
        svg += &format!(r#"<text class="{class}" transform="rotate(-90)" x="6" y="{at}">{name}</text>"#);
    }
    svg + "</svg>"
}

/// One SVG path for each colour, with a stroke for each run of equal cells.
fn cells(grid: &Grid<'_>) -> String {
    let mut paths = BTreeMap::<_, String>::new();
    for from in 0..grid.size() {
        let row = Vec::from_iter((0..grid.size()).map(|to| colour(grid.cell(from, to))));
        let mut start = 0;
        for run in row.chunk_by(|one, other| one == other) {
            if let Some(colour) = run[0] {
                *paths.entry(colour).or_default() += &format!("M{start} {from}h{}", run.len());
            }
            start += run.len();
        }
    }
    paths.into_iter().map(|(colour, strokes)| format!(r#"<path stroke="{colour}" d="{strokes}"/>"#)).collect()
}

fn colour(cell: Cell) -> Option<&'static str> {
    match cell {
        Cell::Works(time) => SHADES.iter().find(|shade| time <= shade.0).map(|shade| shade.1),
        _ => FAULTS.iter().find(|fault| fault.0 == cell).map(|fault| fault.1),
    }
}

/// Chooses the nodes that get a label. Labels are at least `apart` rows apart, and faulty nodes take precedence.
fn labelled_nodes(size: usize, apart: usize, is_faulty: impl Fn(usize) -> bool) -> Vec<usize> {
    let mut named = Vec::new();
    for node in (0..size).filter(|&node| is_faulty(node)).chain((0..size).step_by(if apart > 1 {
        2 * apart
    } else {
        1
    })) {
        if named.iter().all(|&other| node.abs_diff(other) >= apart) {
            named.push(node);
        }
    }
    named
}
