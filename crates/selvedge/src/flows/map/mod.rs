//! Renders flows as a self-contained page. It has no script: a party is selected by being the target of a link.

mod graph;
#[cfg(test)]
mod tests;

use selvedge_api::flows::{Flow, Outcome};
use selvedge_model::{Timestamp, words::counted};

use self::graph::{Edge, Graph};
use super::time;
use crate::output::{escaped, printable};

/// In pixels.
const ROW: usize = 28;
const BOX_HEIGHT: usize = 20;
const GAP: usize = 64;
/// At least the width of a character of the monospaced font.
const CHARACTER: usize = 8;
/// A longer name loses its middle, except in its tooltip and its table.
const LABEL_CHARS: usize = 32;

pub fn render(flows: &[Flow], since: Timestamp, warnings: &[String]) -> String {
    let graph = Graph::new(flows);
    let is_denied = |(_, edge): &(_, &Edge)| class(edge.worst()) == "denied";
    let denials = String::from_iter(
        graph.edges.iter().filter(is_denied).flat_map(|(&ends, edge)| rows(&graph, ends, edge, true)),
    );
    let denials = if denials.is_empty() {
        "<p>Nothing was denied.</p>".into()
    } else {
        format!("<h2>Denied</h2><div class=\"denials\"><table>{HEADING}{denials}</table></div>")
    };
    let selections = String::from_iter((0..graph.parties.len()).map(|party| {
        format!("svg:has(#p{party}:target) .n{party}{{opacity:1}} body:has(#p{party}:target) #d{party}{{display:block}}\n")
    }));
    format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Selvedge flows</title>
<style>{}{selections}</style>
<h1>Who talks to whom</h1>
<p>{} and {}, since {}. Clients are on the left. Select a box to see only its connections.</p>
<ul class="warnings">{}</ul>
{denials}
<p class="key"><span><i class="forwarded"></i>forwarded</span><span><i class="refused"></i>refused</span><span><i class="denied"></i>denied</span></p>
{}
{}
</html>
"#,
        include_str!("style.css"),
        counted(graph.parties.len(), "end"),
        counted(graph.edges.len(), "pair"),
        time(since),
        String::from_iter(warnings.iter().map(|warning| format!("<li>{}</li>", text(warning)))),
        drawing(&graph),
        details(&graph),
    )
}

const HEADING: &str = "<tr><th>client<th>destination<th>port<th>count<th>outcome";

fn text(text: &str) -> String {
    escaped(&printable(text))
}

fn class(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Forwarded => "forwarded",
        Outcome::Refused => "refused",
        Outcome::Denied | Outcome::WouldBeDenied => "denied",
    }
}

fn rows(
    graph: &Graph,
    (from, to): (usize, usize),
    edge: &Edge,
    only_denials: bool,
) -> impl Iterator<Item = String> {
    let [from, to] =
        [from, to].map(|party| format!(r##"<a href="#p{party}">{}</a>"##, text(&graph.parties[party])));
    let shown = edge.0.iter().filter(move |((outcome, ..), _)| !only_denials || class(*outcome) == "denied");
    shown.map(move |((outcome, words, port), count)| {
        format!(
            r#"<tr class="{}"><td>{from}<td>{to}<td>{}<td>{count}<td>{}"#,
            class(*outcome),
            text(port),
            text(words)
        )
    })
}

/// A panel for each party.
fn details(graph: &Graph) -> String {
    let mut tables = vec![String::new(); graph.parties.len()];
    for (&(from, to), edge) in &graph.edges {
        for party in [Some(from), (from != to).then_some(to)].into_iter().flatten() {
            tables[party].extend(rows(graph, (from, to), edge, false));
        }
    }
    let panel = |(party, rows): (usize, String)| {
        let name = text(&graph.parties[party]);
        format!(
            r##"<section id="d{party}"><a class="close" href="#none">Close</a><h2>{name}</h2><table>{HEADING}{rows}</table></section>"##
        )
    };
    tables.into_iter().enumerate().map(panel).collect()
}

fn label(name: &str) -> String {
    match Vec::from_iter(name.chars()) {
        long if long.len() > LABEL_CHARS => long[..LABEL_CHARS / 2]
            .iter()
            .chain(&['…'])
            .chain(&long[long.len() + 1 - LABEL_CHARS / 2..])
            .collect(),
        _ => name.into(),
    }
}

#[derive(Clone, Copy, Default)]
struct Place {
    left: usize,
    right: usize,
    middle: usize,
}

fn drawing(graph: &Graph) -> String {
    let columns = graph.columns();
    let height = ROW * columns.iter().map(Vec::len).max().unwrap_or(0);
    let (mut places, mut left) = (vec![Place::default(); graph.parties.len()], GAP / 2);
    for column in &columns {
        let widest =
            column.iter().map(|&party| label(&graph.parties[party]).chars().count()).max().unwrap_or(0);
        let (right, top) = (left + CHARACTER * (widest + 1), (height - ROW * column.len()) / 2);
        for (row, &party) in column.iter().enumerate() {
            places[party] = Place { left, right, middle: top + ROW * row + ROW / 2 };
        }
        left = right + GAP;
    }

    let mut svg = format!(
        r#"<svg width="{left}" height="{height}" aria-label="map"><marker id="arrow" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="7" markerHeight="7" markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L6 3L0 6z"/></marker>"#
    );
    // The classes of each box: the parties whose selection keeps it visible, and whether it has a denial.
    let mut classes = Vec::from_iter((0..places.len()).map(|party| format!("n{party}")));
    let mut edges = Vec::from_iter(graph.edges.iter().map(|(&ends, edge)| (edge.worst(), ends)));
    // Denials are drawn last, on top of the rest.
    edges.sort();
    for (worst, (from, to)) in edges {
        let (Place { right: x, middle: y, .. }, Place { left: to_x, middle: to_y, .. }) =
            (places[from], places[to]);
        let (bend, class) = (GAP * 3 / 4, class(worst));
        let (out, back) = (x + bend, to_x.saturating_sub(bend));
        svg += &format!(
            r#"<path class="{class} n{from} n{to}" d="M{x} {y}C{out} {y} {back} {to_y} {to_x} {to_y}"/>"#
        );
        classes[from] += &format!(" n{to}");
        classes[to] += &format!(" n{from} {class}");
    }
    for (party, (Place { left, right, middle }, class)) in places.into_iter().zip(classes).enumerate() {
        let name = &graph.parties[party];
        svg += &format!(
            r##"<a id="p{party}" href="#p{party}" class="{class}"><title>{}</title><rect x="{left}" y="{}" width="{}" height="{BOX_HEIGHT}" rx="4"/><text x="{}" y="{}">{}</text></a>"##,
            text(name),
            middle - BOX_HEIGHT / 2,
            right - left,
            left + CHARACTER / 2,
            middle + 4,
            text(&label(name)),
        );
    }
    svg + "</svg>"
}
