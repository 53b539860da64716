//! Draws the comparisons as bars on a logarithmic scale.

use crate::report::{Comparison, figure};

const WIDTH: f64 = 860.0;
/// The x coordinate at which the bars begin, for a ratio of 1.
const AXIS: f64 = 400.0;
const DECADE: f64 = 120.0;
const TOP: f64 = 56.0;
const ROW: f64 = 24.0;

/// Returns an SVG document.
pub fn draw(comparisons: &[Comparison]) -> String {
    let x = |ratio: f64| AXIS + DECADE * ratio.clamp(0.9, 2500.0).log10();
    let bottom = TOP + ROW * comparisons.len() as f64;
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}" font-family="sans-serif" font-size="13">"#,
            bottom + 30.0
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        r#"<text x="12" y="22" font-weight="bold">Selvedge's advantage over the best alternative (higher is better)</text>"#.into(),
        r#"<text x="12" y="40">A black mark is the target. An orange bar falls short of it.</text>"#.into(),
    ];
    for ratio in [1.0, 10.0, 100.0, 1000.0] {
        let x = x(ratio);
        parts.push(format!(r#"<path d="M{x} {TOP}V{bottom}" stroke="lightgray"/>"#));
        parts.push(format!(r#"<text x="{x}" y="{}" text-anchor="middle">{ratio}×</text>"#, bottom + 18.0));
    }
    for (row, Comparison { work, ratio, target }) in comparisons.iter().enumerate() {
        let y = TOP + ROW * (row as f64 + 0.5);
        let (end, mark) = (x(*ratio), x(*target));
        let colour = if ratio >= target { "steelblue" } else { "darkorange" };
        let line = y + 4.0;
        parts.extend([
            format!(r#"<text x="{}" y="{line}" text-anchor="end">{work}</text>"#, AXIS - 12.0),
            format!(r#"<path d="M{AXIS} {y}H{end:.1}" stroke="{colour}" stroke-width="14"/>"#),
            format!(r#"<path d="M{mark:.1} {}v20" stroke="black" stroke-width="2"/>"#, y - 10.0),
            format!(r#"<text x="{:.1}" y="{line}">{}×</text>"#, end.max(mark) + 6.0, figure(*ratio)),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}
