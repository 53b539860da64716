//! Measures the single-node figures of `docs/performance.md`: Selvedge alone, and compared with kube-proxy, flannel's
//! layout and the `bridge` plugin. Times are measured from outside, and figures that are compared come from the same
//! run.
//!
//! `cargo bench --bench figures -- PART…` runs only those parts. A whole run also draws the manual's chart.

mod chart;
mod cni;
mod encryption;
mod farm;
mod floor;
mod flow_log;
mod kubernetes;
mod load;
mod paths;
mod policy;
mod proxies;
mod report;
mod standalone;
mod traffic;
mod usage;

use std::{env, fs};

use anyhow::{Result, ensure};
use selvedge_beds::kubernetes::control_plane::repository;
use selvedge_lab::{Lab, Layout, Sandbox};
use selvedge_model::Family::V4;

use crate::{farm::Farm, kubernetes::Kubernetes, report::Report, standalone::Standalone};

type Part<Bed> = (&'static str, fn(&mut Bed, &mut Report) -> Result<()>);

const STANDALONE: [Part<Standalone>; 8] = [
    ("encryption", encryption::compare),
    ("flow-log", flow_log::compare),
    ("backends", Standalone::by_backends),
    ("repairs", Standalone::repairs),
    ("flows", load::flows),
    ("first-packet", Standalone::first_packet),
    ("churn", load::churn),
    ("services", Standalone::by_services),
];
/// The order matters, because each part adds objects to the API server.
const KUBERNETES: [Part<Kubernetes>; 5] = [
    ("paths", paths::compare),
    ("policy", policy::scale),
    ("wide", proxies::wide),
    ("many", proxies::many),
    ("large", proxies::large),
];

fn main() -> Result<()> {
    let named: Vec<_> = env::args().skip(1).filter(|word| word != "--bench").collect();
    let known: Vec<_> =
        STANDALONE.iter().map(|part| part.0).chain(KUBERNETES.iter().map(|part| part.0)).collect();
    for name in &named {
        ensure!(known.contains(&name.as_str()), "there is no part {name:?}; there are {}", known.join(", "));
    }
    let is_wanted = |name: &str| named.is_empty() || named.iter().any(|wanted| wanted == name);
    let path = format!("{}/kubernetes/bin:{}", env!("CARGO_TARGET_TMPDIR"), env::var("PATH")?);
    // SAFETY: the process has one thread.
    unsafe { env::set_var("PATH", path) };

    let directory = tempfile::tempdir()?;
    let program = env!("CARGO_BIN_EXE_selvedge").as_ref();
    let mut lab = Lab::new(Sandbox::enter()?, Layout(directory.path().into()), program, &[V4])?;
    let farm = Farm::new(&mut lab)?;
    let mut report = Report::default();

    for (_, part) in STANDALONE.iter().filter(|part| is_wanted(part.0)) {
        let mut bed = Standalone::new(lab, farm.clone())?;
        part(&mut bed, &mut report)?;
        lab = bed.stop()?;
    }
    if KUBERNETES.iter().any(|part| is_wanted(part.0)) {
        let mut bed = Kubernetes::new(lab, farm)?;
        for (_, part) in KUBERNETES.iter().filter(|part| is_wanted(part.0)) {
            part(&mut bed, &mut report)?;
        }
    }
    report.print_targets();
    if named.is_empty() {
        fs::write(repository().join("docs/performance.svg"), chart::draw(&report.comparisons))?;
    }
    Ok(())
}
