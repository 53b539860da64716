//! A service's health check, as people write it: `tcp[:PORT]` or `http[:PORT][/PATH]`, and then any settings.

use std::{fmt, num::NonZeroU16, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer};
use serde_with::SerializeDisplay;

use crate::{Invalid, words::quoted, written};

const USUAL: Check = Check {
    port: None,
    path: None,
    interval: Duration::from_secs(1),
    timeout: Duration::from_secs(2),
    failures: 2,
};

#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct Check {
    /// None for the service's first TCP port.
    pub port: Option<NonZeroU16>,
    /// What is asked for over HTTP, in visible ASCII. None if it is enough to connect.
    pub path: Option<String>,
    pub interval: Duration,
    pub timeout: Duration,
    /// How many in a row take a backend out.
    pub failures: u8,
}

impl Check {
    fn parse(text: &str) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let first = words.next().unwrap_or_default();
        let (head, path) = first.split_at(first.find('/').unwrap_or(first.len()));
        let (kind, port) = head.split_once(':').unwrap_or((head, ""));
        let path = match (kind.to_ascii_lowercase().as_str(), path) {
            ("tcp", "") => None,
            ("http", "") => Some("/".into()),
            ("http", path) if !path.starts_with("//") => Some(path.to_owned()),
            _ => return Err("write tcp, tcp:5432, http or http:8080/healthz".into()),
        };
        if path.iter().flat_map(|path| path.chars()).any(|c| !c.is_ascii_graphic()) {
            return Err("percent-encode what is not ASCII in its path".into());
        }
        let port = (!port.is_empty()).then(|| port.parse()).transpose();
        let mut check = Self { port: port.map_err(|_| "its port is not from 1 to 65535")?, path, ..USUAL };
        for word in words {
            match word.split_once('=') {
                Some(("interval", value)) => check.interval = time(value)?,
                Some(("timeout", value)) => check.timeout = time(value)?,
                Some(("failures", value)) => {
                    let count = value.parse().ok().filter(|&count| count > 0);
                    check.failures = count.ok_or("failures must be from 1 to 255")?;
                }
                _ => {
                    return Err(format!(
                        "{} is none of interval=TIME, timeout=TIME and failures=COUNT",
                        quoted(word)
                    ));
                }
            }
        }
        Ok(check)
    }
}

fn time(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let time = humantime::parse_duration(text).ok().filter(|time| allowed.contains(time));
    time.ok_or_else(|| format!("{} is not a time from 100ms to 1h", quoted(text)))
}

impl FromStr for Check {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text).map_err(|why| Invalid(format!("check {}: {why}", quoted(text))))
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.path.is_some() { "http" } else { "tcp" })?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))?;
        f.write_str(self.path.as_deref().unwrap_or_default())?;
        for (name, time, usual) in
            [("interval", self.interval, USUAL.interval), ("timeout", self.timeout, USUAL.timeout)]
        {
            if time != usual {
                write!(f, " {name}={}", humantime::format_duration(time).to_string().replace(' ', ""))?;
            }
        }
        if self.failures == USUAL.failures { Ok(()) } else { write!(f, " failures={}", self.failures) }
    }
}

impl<'de> Deserialize<'de> for Check {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        written::parsed(deserializer, "a check such as \"tcp\" or \"http:8080/healthz\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_is_read_back() {
        for (written, shown) in [
            ("TCP", "tcp"),
            (" tcp:5432  failures=2", "tcp:5432"),
            ("http", "http/"),
            ("http:/up?a=b:c", "http/up?a=b:c"),
            (
                "http:81/up interval=90s timeout=1500ms failures=1",
                "http:81/up interval=1m30s timeout=1s500ms failures=1",
            ),
        ] {
            let check: Check = written.parse().unwrap();
            assert_eq!(check.to_string(), shown);
            assert_eq!(shown.parse(), Ok(check));
        }
    }

    #[test]
    fn a_fault_is_named() {
        for (written, why) in [
            ("", "write tcp"),
            ("tcp/up", "write tcp"),
            ("http://localhost/up", "write tcp"),
            ("tcp:0", "its port"),
            ("http/\u{7f}", "percent-encode"),
            ("tcp interval=1ms", "from 100ms"),
            ("tcp failures=0", "from 1 to 255"),
            ("tcp retries=3", "is none of"),
        ] {
            assert!(written.parse::<Check>().is_err_and(|error| error.0.contains(why)), "{written}");
        }
    }
}
