//! `selvedge lab`, as the README shows it. The lab creates its own sandbox, so these tests run outside one.
//! `SELVEDGE_TEST_INSTALLED` names an installed binary to use instead of the program under test.

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use selvedge_lab::eventually;
use tempfile::TempDir;

use crate::{PROGRAM, bed::fails_with, trial};

const NOBODY: u32 = 65534;

pub fn trials() -> Vec<Trial> {
    let run = |test: fn() -> Result<()>| move || test().map_err(|error| format!("{error:#}").into());
    vec![
        trial(
            "lab::the_readmes_first_command_works_without_root_and_leaves_nothing",
            &["curl"],
            run(up_exec_down),
        ),
        trial("lab::a_lab_that_cannot_start_says_why_and_leaves_nothing", &[], run(failures)),
    ]
}

/// An unprivileged user, with a copy of the program and a temporary directory.
struct User(TempDir);

impl User {
    fn new() -> Result<Self> {
        let home = tempfile::tempdir()?;
        fs::set_permissions(&home, fs::Permissions::from_mode(0o777))?;
        // `cp` makes the copy, so that no other test's child process inherits the file open for writing.
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/shop.yaml");
        let program = env::var_os("SELVEDGE_TEST_INSTALLED").unwrap_or(PROGRAM.into());
        ensure!(Command::new("cp").arg(program).arg(example).arg(home.path()).status()?.success());
        Ok(Self(home))
    }

    fn run(&self, path: &str, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(self.0.path().join("selvedge"));
        command
            .arg("lab")
            .args(arguments)
            .current_dir(&self.0)
            .env_clear()
            .env("TMPDIR", self.0.path())
            .env("PATH", path);
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let output = command.output()?;
        ensure!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    fn lab(&self, line: &str) -> Result<String> {
        self.run("/usr/bin:/bin", &line.split(' ').collect::<Vec<_>>())
    }

    fn files(&self) -> Result<usize> {
        Ok(fs::read_dir(&self.0)?.count())
    }

    /// Counts the processes that run in the lab, or from this user's copy of the program.
    fn processes(&self) -> usize {
        let marker = self.0.path().to_string_lossy();
        let environments = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|process| fs::read(process.path().join("environ")).ok());
        environments.filter(|environment| String::from_utf8_lossy(environment).contains(&*marker)).count()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        _ = self.lab("down");
    }
}

fn machine() -> Result<String> {
    let links: Vec<_> = fs::read_to_string("/proc/net/dev")?
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.to_owned()))
        .collect();
    let files = [
        "/proc/net/route",
        "/proc/sys/net/ipv4/ip_forward",
        "/proc/sys/kernel/hostname",
        "/proc/self/mounts",
    ];
    Ok(files.iter().map(fs::read_to_string).collect::<Result<String, _>>()? + &links.concat())
}

fn up_exec_down() -> Result<()> {
    let user = User::new()?;
    let before = machine()?;
    let shown = user.run("/nonexistent", &["up", "-f", "shop.yaml"])?;
    for service in ["web", "cart", "catalog", "admin", "metrics"] {
        let rows: Vec<_> = shown.lines().filter(|line| line.starts_with(&format!("{service} "))).collect();
        ensure!(
            !rows.is_empty() && rows.iter().all(|row| row.matches(&format!("  {service}-")).count() == 3),
            "{shown}"
        );
    }
    let db_row = |from: &str| shown.lines().find(|line| line.starts_with("db ") && line.contains(from));
    ensure!(db_row(" catalog ").is_some_and(|row| row.matches("db-1, db-2").count() == 2), "{shown}");
    ensure!(db_row(" web ").is_some_and(|row| row.matches("(not allowed)").count() == 2), "{shown}");
    fails_with(user.lab("up -f shop.yaml"), "already up")?;

    let suggested = shown
        .lines()
        .filter_map(|line| line.split_once(" lab ")?.1.split_once("  #"))
        .map(|(line, _)| line.trim());
    let suggested: Vec<_> = suggested.filter(|line| line.contains(" -- ")).collect();
    assert_eq!(suggested.len(), 5, "{shown}");
    for line in suggested {
        user.lab(line).map(drop).context(line.to_owned())?;
    }
    assert!(user.lab("exec client -- curl -s node1:8000")?.starts_with("web-2 at "), "web-1 was drained");
    assert!(user.lab("exec web-1 -- curl -s 10.48.0.4")?.starts_with("catalog-"));
    assert!(
        !user.lab("exec client -- cat /proc/net/route")?.contains("eth0\t00000000"),
        "there is no route out"
    );
    fails_with(user.lab("exec node9 -- true"), "the lab has no \"node9\"")?;
    fails_with(user.lab("exec node1 -- false"), "exit status: 1")?;
    user.run("/usr/bin:/bin", &["exec", "node1", "--", "sh", "-c", "sleep 600 >/dev/null 2>&1 &"])?;
    assert_eq!(machine()?, before);

    assert!(user.processes() >= 6);
    user.lab("down")?;
    eventually(|| (user.processes() == 0).then_some(()).context("processes are left"))?;
    assert_eq!((user.files()?, machine()?), (2, before));
    fails_with(user.lab("exec node1 -- true"), "no lab is up")
}

fn failures() -> Result<()> {
    let user = User::new()?;
    fs::write(
        user.0.path().join("bad.yaml"),
        "services:\n  a: {ports: [\"80:80\"]}\n  b: {ports: [\"80:80\"]}\n",
    )?;
    fails_with(user.lab("up -f bad.yaml"), "bad.yaml:3: service \"b\": port 80/tcp is already published")?;
    fails_with(user.lab("up -f missing.yaml"), "cannot read missing.yaml")?;
    assert_eq!((user.files()?, user.processes()), (3, 0));

    // This runs inside a lab, where the test can forbid new namespaces without affecting anything else.
    user.lab("up --nodes 1")?;
    let script = "echo 0 >/proc/sys/user/max_net_namespaces; selvedge lab up --lab-dir inner";
    fails_with(
        user.run("/usr/bin:/bin", &["exec", "client", "--", "sh", "-c", script]),
        "sudo sysctl user.max_net_namespaces",
    )?;
    user.lab("down")?;
    assert_eq!((user.files()?, user.processes()), (3, 0));
    Ok(())
}
