//! A service's health check, in the syntax that users write: `tcp[:PORT]` or `http[:PORT][/PATH]`, followed by any
//! settings.

use std::{fmt, num::NonZeroU16, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer};
use serde_with::SerializeDisplay;

use crate::{Invalid, user_input, words::quoted};

const DEFAULT: Check = Check {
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
    /// The HTTP path to request, in visible ASCII. None for a check that only opens a TCP connection.
    pub path: Option<String>,
    pub interval: Duration,
    pub timeout: Duration,
    /// The number of consecutive failures that take a backend out of rotation.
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
        let mut check = Self { port: port.map_err(|_| "its port is not from 1 to 65535")?, path, ..DEFAULT };
        for word in words {
            match word.split_once('=') {
                Some(("interval", value)) => check.interval = duration(value)?,
                Some(("timeout", value)) => check.timeout = duration(value)?,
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

fn duration(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let duration = humantime::parse_duration(text).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or_else(|| format!("{} is not a time from 100ms to 1h", quoted(text)))
}

impl FromStr for Check {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text).map_err(|reason| Invalid(format!("check {}: {reason}", quoted(text))))
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.path.is_some() { "http" } else { "tcp" })?;
        if let Some(port) = self.port {
            write!(f, ":{port}")?;
        }
        f.write_str(self.path.as_deref().unwrap_or_default())?;
        for (name, duration, default) in
            [("interval", self.interval, DEFAULT.interval), ("timeout", self.timeout, DEFAULT.timeout)]
        {
            if duration != default {
                write!(f, " {name}={}", humantime::format_duration(duration).to_string().replace(' ', ""))?;
            }
        }
        if self.failures == DEFAULT.failures { Ok(()) } else { write!(f, " failures={}", self.failures) }
    }
}

impl<'de> Deserialize<'de> for Check {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        user_input::parsed(deserializer, "a check such as \"tcp\" or \"http:8080/healthz\"")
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
    fn an_invalid_check_says_why() {
        for (written, reason) in [
            ("", "write tcp"),
            ("tcp/up", "write tcp"),
            ("http://localhost/up", "write tcp"),
            ("tcp:0", "its port"),
            ("http/\u{7f}", "percent-encode"),
            ("tcp interval=1ms", "from 100ms"),
            ("tcp failures=0", "from 1 to 255"),
            ("tcp retries=3", "is none of"),
        ] {
            assert!(written.parse::<Check>().is_err_and(|error| error.0.contains(reason)), "{written}");
        }
    }
}
