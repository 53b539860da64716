//! Tests with real daemons and real packets. Each runs in a sandbox of its own, which this program enters by
//! starting itself again.
//!
//! `cargo test --test cluster -- NAME…` runs some of them. Those under `long`, `stock_kernel` and `upgrade` are
//! left to `scripts/test --full`.

mod allow_lists;
mod backend_coverage;
mod backups;
mod bed;
mod chaos;
mod client_address;
mod cni;
mod cni_chain;
mod core_guarantees;
mod corruption;
mod credentials;
mod declarations;
mod diagnosis;
mod docker;
mod drains;
mod egress;
mod encryption;
mod etcd;
mod exposure;
mod fair_shares;
mod fast_path;
mod filters;
mod flow_log;
mod flows;
mod healing;
mod host;
mod input_firewall;
mod kernel_errors;
mod kubernetes;
mod lab;
mod leftovers;
mod load;
mod long;
mod membership;
mod names;
mod networks;
mod overlay;
mod own_ports;
mod ownership;
mod package;
mod packet;
mod peers;
mod released_formats;
mod restarts;
mod server_access;
mod services;
mod services_files;
mod source_ranges;
mod spoofing;
mod stock_kernel;
mod swarm;
mod underlay;
mod upgrade;
mod whole_machine;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use libtest_mimic::{Completion, Failed, Trial};
use selvedge_lab::{Layout, Sandbox};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_selvedge");

/// Passed in place of a test's name, to check only that a sandbox can be created.
const SANDBOX_CHECK: &str = "sandbox-check";

/// The environment that a test runs in.
pub struct TestEnv {
    pub sandbox: Sandbox,
    pub layout: Layout,
    /// Whether a [`Bed`](bed::Bed)'s store is in etcd instead of a file.
    pub has_etcd: bool,
}

pub struct Test {
    name: String,
    /// The external programs that the test needs.
    needs: &'static [&'static str],
    run: Box<dyn Fn(TestEnv) -> Result<()> + Send>,
}

/// Test functions, each with the programs that it needs in brackets.
#[macro_export]
macro_rules! list {
    (with $needs:expr; $($test:ident),* $(,)?) => {
        vec![$($crate::Test::new(module_path!(), stringify!($test), $needs, $test)),*]
    };
    ($($test:ident $([$($need:literal),*])?),* $(,)?) => {
        vec![$($crate::Test::new(module_path!(), stringify!($test), &[$($($need),*)?], $test)),*]
    };
}

impl Test {
    pub fn new(
        module: &str,
        name: &str,
        needs: &'static [&'static str],
        run: impl Fn(TestEnv) -> Result<()> + Send + 'static,
    ) -> Self {
        Self {
            name: format!("{}::{name}", module.trim_start_matches("cluster::")),
            needs,
            run: Box::new(run),
        }
    }
}

fn all() -> impl Iterator<Item = Test> {
    [
        core_guarantees::tests(),
        overlay::tests(),
        underlay::tests(),
        egress::tests(),
        own_ports::tests(),
        encryption::tests(),
        spoofing::tests(),
        services::tests(),
        client_address::tests(),
        flows::tests(),
        flow_log::tests(),
        fast_path::tests(),
        host::tests(),
        healing::tests(),
        peers::tests(),
        chaos::tests(),
        kernel_errors::tests(),
        cni::tests(),
        cni_chain::tests(),
        membership::tests(),
        restarts::tests(),
        services_files::tests(),
        server_access::tests(),
        backups::tests(),
        credentials::tests(),
        corruption::tests(),
        declarations::tests(),
        fair_shares::tests(),
        input_firewall::tests(),
        ownership::tests(),
        exposure::tests(),
        leftovers::tests(),
        source_ranges::tests(),
        allow_lists::tests(),
        networks::tests(),
        released_formats::tests(),
        upgrade::tests(),
        package::tests(),
        etcd::tests(),
        names::tests(),
        drains::tests(),
        diagnosis::tests(),
        docker::tests(),
        kubernetes::tests(),
        swarm::tests(),
        long::tests(),
        stock_kernel::tests(),
        whole_machine::tests(),
    ]
    .into_iter()
    .flatten()
}

fn main() -> Result<()> {
    if let [_, flag, name, directory] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--in-sandbox"
    {
        // If the runner is killed, so is the test, and with it everything that the test started.
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        let env = TestEnv {
            sandbox: Sandbox::enter()?,
            layout: Layout(directory.into()),
            has_etcd: name.starts_with(etcd::RERUN_PREFIX),
        };
        if name == SANDBOX_CHECK {
            return Ok(());
        }
        let test =
            all().find(|test| test.name == *name).with_context(|| format!("no test is named {name:?}"))?;
        return (test.run)(env);
    }
    let sandboxed = all().map(|Test { name, needs, .. }| {
        let only_in_full =
            ["long::", "stock_kernel::", "upgrade::"].iter().any(|prefix| name.starts_with(prefix));
        trial(name.clone(), needs, move || in_sandbox(&name)).with_ignored_flag(only_in_full)
    });
    let (arguments, trials) = filters::select(sandboxed.chain(lab::trials()).collect())?;
    libtest_mimic::run(&arguments, trials).exit()
}

/// A test that cannot run fails in CI, and elsewhere is skipped with the reason.
fn trial(
    name: impl Into<String>,
    needs: &'static [&'static str],
    run: impl FnOnce() -> Result<(), Failed> + Send + 'static,
) -> Trial {
    Trial::ignorable_test(name, move || match skip_reason(needs) {
        Some(error) if env::var_os("CI").is_some() => Err(format!("it cannot run: {error}").into()),
        Some(error) => Ok(Completion::ignored_with(error)),
        None => run().map(|()| Completion::Completed),
    })
}

/// Where programs are looked for: also where `scripts/test` installs them.
fn search_path() -> String {
    let usual = env::var("PATH").unwrap_or_default();
    let installed = env!("CARGO_TARGET_TMPDIR");
    format!("{installed}/kubernetes/bin:{usual}:/usr/sbin:/sbin:{installed}/podman/bin:{installed}/helm/bin")
}

/// Why a test cannot run here, if it cannot. Each need is a program, an absolute path, or `root`.
fn skip_reason(needs: &[&str]) -> Option<String> {
    let path = search_path();
    let is_missing = |need: &&&str| match **need {
        "root" => !rustix::process::geteuid().is_root(),
        need => !env::split_paths(&path).any(|directory| directory.join(need).exists()),
    };
    let missing = needs.iter().find(is_missing).map(|need| format!("it needs {need}"));
    missing.or_else(|| {
        in_sandbox(SANDBOX_CHECK).err().map(|error| error.message().unwrap_or_default().replace('\n', " "))
    })
}

fn in_sandbox(name: &str) -> Result<(), Failed> {
    let directory = tempfile::tempdir()?;
    let output = Command::new(env::current_exe()?)
        .args(["--in-sandbox", name])
        .arg(directory.path())
        .env("RUST_BACKTRACE", "0")
        .env("PATH", search_path())
        .output()?;
    if output.status.success() {
        return Ok(());
    }
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    // The error comes last, where it survives a log that keeps only its end.
    Err(format!("{}{out}{err}", logs(directory.path())).into())
}

/// The last lines of the daemons' logs.
fn logs(directory: &Path) -> String {
    let entries =
        |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = entries(&directory.join("hosts")).take(6).flat_map(|host| entries(&host)).collect::<Vec<_>>();
    let tail = |file: &PathBuf| {
        let log = fs::read_to_string(file).ok().filter(|_| file.to_string_lossy().ends_with("log"))?;
        let lines: Vec<_> = log.lines().collect();
        let name = file.strip_prefix(directory.join("hosts")).ok()?.display();
        Some(format!("--- {name}\n{}\n\n", lines[lines.len().saturating_sub(12)..].join("\n")))
    };
    files.iter().filter_map(tail).collect()
}
