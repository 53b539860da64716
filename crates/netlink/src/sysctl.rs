//! The settings under `/proc/sys/net`, which belong to the calling thread's network namespace.
//!
//! Names are paths, such as `ipv4/ip_forward`, because an interface's name may contain a dot.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
};

fn named<T>(name: &str, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("/proc/sys/net/{name}: {error}")))
}

pub fn get(name: &str) -> io::Result<i64> {
    let text = fs::read_to_string(format!("/proc/sys/net/{name}"));
    named(name, text.and_then(|text| text.trim().parse().map_err(io::Error::other)))
}

/// Reads one sysctl repeatedly. The file stays open, because opening it costs far more than reading it.
#[derive(Debug)]
pub struct Reader {
    name: String,
    file: Option<File>,
}

impl Reader {
    pub fn new(name: String) -> Self {
        Self { name, file: None }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The present value, or None while there is no such sysctl.
    pub fn read(&mut self) -> Option<i64> {
        let read = |file: &File| {
            let mut text = [0; 32];
            let len = file.read_at(&mut text, 0).ok()?;
            str::from_utf8(&text[..len]).ok()?.trim().parse().ok()
        };
        // A link's sysctl file becomes invalid when the link is deleted, even if a new link takes the name, so it is
        // reopened.
        self.file.as_ref().and_then(read).or_else(|| {
            self.file = File::open(format!("/proc/sys/net/{}", self.name)).ok();
            self.file.as_ref().and_then(read)
        })
    }
}

pub fn set(name: &str, value: i64) -> io::Result<()> {
    named(name, fs::write(format!("/proc/sys/net/{name}"), value.to_string()))
}

pub fn is_writable(name: &str) -> bool {
    fs::metadata(format!("/proc/sys/net/{name}")).is_ok_and(|file| !file.permissions().readonly())
}

/// Lets a link have IPv6 addresses on a host that has switched them off by default.
pub fn enable_ipv6(link: &str) -> io::Result<()> {
    let name = format!("ipv6/conf/{link}/disable_ipv6");
    if get(&name)? == 0 { Ok(()) } else { set(&name, 0) }
}
