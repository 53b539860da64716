//! Reads the host's resolvers and search domains, and notices when they change.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// The same limit as in the C library.
pub const MAX_RESOLVERS: usize = 3;

#[derive(Debug)]
pub struct Settings {
    pub resolvers: Vec<SocketAddr>,
    /// In lower case, with no dot at the end.
    pub domains: Vec<String>,
}

pub struct ResolvConf {
    path: PathBuf,
    last: Mutex<(Instant, Arc<Settings>)>,
}

impl ResolvConf {
    pub fn new(path: PathBuf) -> Self {
        let settings = parse(&fs::read(&path).unwrap_or_default());
        Self { path, last: Mutex::new((Instant::now(), settings.into())) }
    }

    pub fn settings(&self) -> Arc<Settings> {
        let (read_at, settings) = &mut *self.last.lock().expect("a panic ends the process");
        if read_at.elapsed() > RELOAD_INTERVAL {
            *read_at = Instant::now();
            match fs::read(&self.path) {
                Ok(bytes) => *settings = parse(&bytes).into(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => *settings = parse(b"").into(),
                // Other errors, such as running out of file descriptors, do not mean that the settings have changed.
                Err(_) => {}
            }
        }
        settings.clone()
    }
}

fn parse(bytes: &[u8]) -> Settings {
    let mut resolvers = Vec::new();
    let mut domains = Vec::new();
    for line in String::from_utf8_lossy(bytes).lines() {
        let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
        match words.next() {
            Some("nameserver") => resolvers.extend(words.next().and_then(resolver)),
            Some("search" | "domain") => {
                domains.extend(words.map(|word| word.trim_end_matches('.').to_lowercase()))
            }
            _ => {}
        }
    }
    resolvers.truncate(MAX_RESOLVERS);
    if resolvers.is_empty() {
        resolvers.push((Ipv4Addr::LOCALHOST, 53).into());
    }
    Settings { resolvers, domains }
}

fn resolver(address: &str) -> Option<SocketAddr> {
    // The C library is used to resolve an interface name after '%'. Checking for an IP address first keeps it from
    // looking up a host name.
    address.split('%').next()?.parse::<IpAddr>().ok()?;
    (address, 53).to_socket_addrs().ok()?.next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolvers_are_read_as_the_c_library_reads_them() {
        let list = |text: &str| {
            Vec::from_iter(parse(text.as_bytes()).resolvers.iter().map(SocketAddr::to_string)).join(" ")
        };
        let text = "# nameserver 192.0.2.9\r\nnameserver\t127.0.0.53 # stub\r\nnameserver example.org\nnameserver fe80::1%lo\n";
        assert_eq!(list(text), "127.0.0.53:53 [fe80::1%1]:53");
        assert_eq!(list("search example.org"), "127.0.0.1:53");
        assert_eq!(parse(b"search Example.org. office # lab").domains, ["example.org", "office"]);
    }
}
