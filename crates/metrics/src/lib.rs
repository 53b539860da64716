//! Prometheus' text format, and the port that serves it. Each scrape builds a new page from state that the daemon
//! already has.

mod http;

use std::{fmt::Display, time::Duration};

use prometheus::{
    CounterVec, GaugeVec, Histogram, HistogramOpts, Opts, Registry, TextEncoder, core::Collector,
};

pub use crate::http::serve;

const PREFIX: &str = "selvedge";
const CONSTANT: &str = "names and help texts are constants";

/// A histogram of durations, with buckets from a quarter of a millisecond to a minute.
#[derive(Clone)]
pub struct Timer(Histogram);

impl Timer {
    pub fn new(name: &str, help: &str) -> Self {
        let buckets = prometheus::exponential_buckets(0.000_25, 4.0, 10).expect(CONSTANT);
        Self(
            Histogram::with_opts(HistogramOpts::new(name, help).namespace(PREFIX).buckets(buckets))
                .expect(CONSTANT),
        )
    }

    pub fn observe(&self, time: Duration) {
        self.0.observe(time.as_secs_f64());
    }
}

#[derive(Default)]
pub struct Page(Registry);

impl Page {
    pub fn value(self, name: &str, help: &str, value: f64) -> Self {
        self.family(name, help, &[], [(Vec::new(), value)])
    }

    /// Adds a metric that has one sample for each value of `label`.
    pub fn by(
        self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (impl Display, f64)>,
    ) -> Self {
        self.family(
            name,
            help,
            &[label],
            values.into_iter().map(|(label, value)| (vec![label.to_string()], value)),
        )
    }

    pub fn timer(self, timer: &Timer) -> Self {
        self.with(timer.0.clone())
    }

    pub fn finish(self) -> String {
        TextEncoder::new().encode_to_string(&self.0.gather()).expect(CONSTANT)
    }

    /// A metric whose name ends in `_total` is a counter. Any other is a gauge.
    fn family(
        self,
        name: &str,
        help: &str,
        labels: &[&str],
        values: impl IntoIterator<Item = (Vec<String>, f64)>,
    ) -> Self {
        let options = Opts::new(name, help).namespace(PREFIX);
        let values = values.into_iter();
        if name.ends_with("_total") {
            let counters = CounterVec::new(options, labels).expect(CONSTANT);
            for (labels, value) in values {
                counters.with_label_values(&labels).inc_by(value);
            }
            self.with(counters)
        } else {
            let gauges = GaugeVec::new(options, labels).expect(CONSTANT);
            for (labels, value) in values {
                gauges.with_label_values(&labels).set(value);
            }
            self.with(gauges)
        }
    }

    fn with(self, collector: impl Collector + 'static) -> Self {
        self.0.register(Box::new(collector)).expect(CONSTANT);
        self
    }
}
