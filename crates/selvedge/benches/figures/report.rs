//! Samples of measurements, and their comparison with the targets.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::Result;

/// A sorted, non-empty list of measurements. It prints as its median and quartiles.
#[derive(Clone)]
pub struct Sample(Vec<f64>);

impl FromIterator<f64> for Sample {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        assert!(!values.is_empty(), "nothing was measured");
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

/// A machine that is as slow as an emulated one takes fewer rounds.
const ROUNDS_TIME: Duration = Duration::from_secs(45);
const MIN_ROUNDS: usize = 3;

impl Sample {
    pub fn take(runs: usize, run: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        (0..runs).map(run).collect()
    }

    /// Takes one sample for each of `subjects`. Their runs are interleaved, so that all meet the same noise.
    pub fn take_in_turn<T>(
        rounds: usize,
        subjects: &[T],
        mut run: impl FnMut(&T) -> Result<f64>,
    ) -> Result<Vec<Self>> {
        let round = |_| subjects.iter().map(&mut run).collect::<Result<Vec<_>>>();
        let start = Instant::now();
        let has_time = |&number: &usize| number < MIN_ROUNDS || start.elapsed() < ROUNDS_TIME;
        let rounds = (0..rounds).take_while(has_time).map(round).collect::<Result<Vec<_>>>()?;
        Ok((0..subjects.len()).map(|subject| rounds.iter().map(|round| round[subject]).collect()).collect())
    }

    pub fn quantile(&self, share: f64) -> f64 {
        self.0[((self.0.len() as f64 * share) as usize).min(self.0.len() - 1)]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| figure(self.quantile(share)));
        if low == high { f.write_str(&median) } else { write!(f, "{median} ({low}–{high})") }
    }
}

/// Formats a value with about three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].into_iter().filter(|&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

/// Selvedge's cost for some work, compared with the lowest cost among the alternatives.
pub struct Comparison {
    pub work: String,
    /// How many times lower Selvedge's cost is.
    pub ratio: f64,
    pub target: f64,
}

#[derive(Default)]
pub struct Report {
    pub comparisons: Vec<Comparison>,
    /// Each limit's description, its measured value and its maximum.
    limits: Vec<(String, f64, f64)>,
}

impl Report {
    /// The first of `costs` is Selvedge's.
    pub fn compare(&mut self, work: &str, unit: &str, costs: &[Sample], target: f64) {
        let best = costs[1..].iter().map(Sample::median).fold(f64::INFINITY, f64::min);
        let ratio = best / costs[0].median();
        let cells: String = costs.iter().map(|cost| format!(" {cost} |")).collect();
        println!("| {work}, {unit} |{cells} {}× | {target}× |", figure(ratio));
        self.comparisons.push(Comparison { work: work.into(), ratio, target });
    }

    pub fn limit(&mut self, what: &str, value: f64, most: f64) {
        self.limits.push((what.into(), value, most));
    }

    pub fn print_targets(&self) {
        let verdict = |holds| if holds { "met" } else { "MISSED" };
        heading("Targets", &["work", "measured", "target", ""]);
        for Comparison { work, ratio, target } in &self.comparisons {
            println!("| {work} | {}× better | {target}× | {} |", figure(*ratio), verdict(ratio >= target));
        }
        for (what, value, most) in &self.limits {
            println!("| {what} | {} | at most {most} | {} |", figure(*value), verdict(value <= most));
        }
    }
}

/// Prints the heading of a Markdown table.
pub fn heading(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|---|{}", columns.join(" | "), "---:|".repeat(columns.len() - 1));
}
