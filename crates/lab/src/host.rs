//! A machine of the lab: a network namespace with directories of its own.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io,
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::symlink,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, ensure};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use selvedge_model::Family;
use selvedge_netlink::{namespace, route::Routing};

use crate::{SERVER, Sandbox};

/// A network namespace. It exists until the last clone is dropped and the last process in it has exited.
#[derive(Clone, Debug)]
pub struct Namespace {
    file: Arc<File>,
    path: PathBuf,
}

impl Namespace {
    /// Creates a namespace whose loopback interface is up.
    pub fn new(sandbox: Sandbox) -> Result<Self> {
        let create = || -> Result<File> {
            // SAFETY: the file descriptor table is not unshared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            Routing::open()?.set_up(1)?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        };
        let file = thread::spawn(create)
            .join()
            .ok()
            .context("a thread panicked")?
            .context("cannot create a network namespace")?;
        let path = format!("/proc/{}/fd/{}", sandbox.pid(), file.as_raw_fd()).into();
        Ok(Self { file: Arc::new(file), path })
    }

    /// Opens a namespace that another program created.
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { file: Arc::new(file), path })
    }

    /// The path by which other processes can open the namespace.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Sockets that `work` opens and threads that it starts belong to this namespace.
    pub fn enter<T: Send, E: Send + From<io::Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send,
    ) -> Result<T, E> {
        namespace::within(self, work)?
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Child> {
        let program = command.get_program().display().to_string();
        self.enter(|| command.spawn()).with_context(|| format!("cannot start {program}"))
    }

    /// Runs a command to completion with `input` on its standard input. A failing exit status is not an error.
    pub fn output(&self, command: &mut Command, input: &[u8]) -> Result<Output> {
        let mut child =
            self.spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let stdin = child.stdin.take();
        thread::scope(|scope| {
            scope.spawn(|| stdin.map(|mut stdin| io::Write::write_all(&mut stdin, input)));
            Ok(child.wait_with_output()?)
        })
    }

    /// Runs a command and returns its standard output. A failing exit status is an error.
    pub fn run(&self, command: &mut Command, input: &[u8]) -> Result<String> {
        let Output { status, stdout, stderr } = self.output(command, input)?;
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        ensure!(
            status.success(),
            "{}",
            if stderr.is_empty() { format!("{status}: {stdout}") } else { stderr.trim_end().into() }
        );
        Ok(stdout)
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Environment variables that point a lab host's agent at the host's own directories, so that it does not touch the
/// machine's.
const DIRECTORIES: [(&str, &str); 4] = [
    ("SELVEDGE_STATE_DIR", "state"),
    ("SELVEDGE_RUN_DIR", "run"),
    ("SELVEDGE_CNI_CONF_DIR", "cni"),
    ("SELVEDGE_CNI_BIN_DIR", "bin"),
];
/// The same for the paths of container runtimes. A host that runs its own Docker or Podman unsets these and uses the
/// defaults.
pub const RUNTIME_PATHS: [(&str, &str); 5] = [
    ("SELVEDGE_DOCKER_SOCKET", "docker.sock"),
    ("SELVEDGE_DOCKER_PLUGIN_DIR", "docker"),
    ("SELVEDGE_PODMAN_SOCKET", "podman.sock"),
    ("SELVEDGE_NETAVARK_PLUGIN_DIR", "netavark"),
    ("SELVEDGE_RESOLV_CONF", "resolv.conf"),
];

/// Where a lab keeps its files.
#[derive(Clone, Debug)]
pub struct Layout(pub PathBuf);

impl Layout {
    /// This lab's `selvedge`.
    pub fn program(&self) -> PathBuf {
        self.0.join("bin/selvedge")
    }

    pub fn of_host(&self, host: &str, name: &str) -> PathBuf {
        self.0.join("hosts").join(host).join(name)
    }

    /// Builds a command whose environment points `selvedge` at the host's directories and the lab's server. Inherited
    /// Selvedge, CNI and proxy variables are removed.
    pub fn command(&self, host: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy().to_uppercase();
            if text.starts_with("SELVEDGE_") || text.starts_with("CNI_") || text.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        let inherited = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        let system = ["/usr/sbin", "/sbin"].map(PathBuf::from);
        let path = env::join_paths(
            [self.0.join("bin")].into_iter().chain(env::split_paths(&inherited)).chain(system),
        );
        command
            .env("PATH", path.unwrap_or(inherited))
            .env("SELVEDGE_LAB_DIR", &self.0)
            .env("SELVEDGE_NODE_NAME", host);
        command.env("SELVEDGE_CREDENTIALS", self.of_host(SERVER, "state/admin.json"));
        for (variable, name) in DIRECTORIES.into_iter().chain(RUNTIME_PATHS) {
            command.env(variable, self.of_host(host, name));
        }
        command
    }
}

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    /// The host's underlay addresses. The cluster uses the first.
    pub addresses: Vec<IpAddr>,
    pub namespace: Namespace,
    layout: Layout,
}

impl Host {
    pub(crate) fn new(
        name: &str,
        addresses: Vec<IpAddr>,
        namespace: Namespace,
        layout: Layout,
    ) -> Result<Self> {
        // The agent finds the CNI plugin already installed, so it does not copy the binary for every node.
        fs::create_dir_all(layout.of_host(name, "bin"))?;
        symlink(layout.program(), layout.of_host(name, "bin/selvedge"))?;
        Ok(Self { name: name.into(), addresses, namespace, layout })
    }

    pub fn address(&self, family: Family) -> Option<IpAddr> {
        family.pick(&self.addresses)
    }

    /// A path in the host's directory, such as `state`, `run`, `cni`, `bin`, `log` or `state/token`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.layout.of_host(&self.name, name)
    }

    /// This lab's `selvedge`.
    pub fn program(&self) -> PathBuf {
        self.layout.program()
    }

    /// Builds a command with this host's environment. Run it through this host's [`Namespace`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.layout.command(&self.name, program)
    }

    /// Runs `selvedge` on this host and returns its standard output.
    pub fn selvedge<S: AsRef<OsStr>>(
        &self,
        arguments: impl IntoIterator<Item = S>,
        input: &[u8],
    ) -> Result<String> {
        self.namespace.run(self.command(self.layout.program()).args(arguments), input)
    }
}
