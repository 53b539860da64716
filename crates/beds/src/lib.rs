//! Real container runtimes on the hosts of a [lab](selvedge_lab), for tests and benchmarks. None of it is shipped.

mod etcd;
pub mod kubernetes;
mod machine;
mod node;
pub mod standalone;
pub mod swarm;

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use selvedge_lab::{Host, Layout, Namespace};

pub use crate::{etcd::Etcd, machine::Machine, node::Node};

/// The timeout of a request that should succeed. It is long because the machine may be emulated.
pub const IO_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the status code and the body.
pub fn http_get(from: &Namespace, to: impl Into<SocketAddr>, path: &str) -> io::Result<(u16, String)> {
    let to = to.into();
    let mut stream = from.enter(|| TcpStream::connect_timeout(&to, IO_TIMEOUT))?;
    stream.set_read_timeout(Some(IO_TIMEOUT))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let parse = || Some((text.split(' ').nth(1)?.parse().ok()?, text.split_once("\r\n\r\n")?.1.to_owned()));
    parse().ok_or_else(|| io::Error::other(format!("invalid HTTP response {text:?}")))
}

/// Runs a shell command that must succeed, and returns its standard output.
pub fn shell(within: &Namespace, line: &str) -> anyhow::Result<String> {
    let mut shell = Layout("/nonexistent".into()).command("", "sh");
    within.run(shell.args(["-ec", line]), b"").with_context(|| line.to_owned())
}

/// Builds the root filesystem of a test image, and returns the archive's path. `flag` is passed to `image.sh`.
fn image(host: &Host, flag: &str) -> anyhow::Result<PathBuf> {
    let archive = host.path("image.tar");
    host.namespace.run(host.command("bash").arg(script("image.sh")).arg(&archive).arg(flag), b"")?;
    Ok(archive)
}

fn script(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(path)
}
