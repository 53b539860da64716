//! Parses a services file. It keeps line numbers, so that an error from the server can point at its line.

mod lists;

use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::{self, Read},
    net::IpAddr,
    path::Path,
};

use anyhow::{Context, Error, Result, anyhow, ensure};

use selvedge_model::{
    Affinity, AllowedPeer, Check, ClientIp, FixedBackend, Locality, Part, PortMapping, ServiceName,
    ServiceSpec, Subnet, check_name, limits,
    words::{abridged, quoted},
};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor},
};
use serde_saphyr::Spanned;

use self::lists::{Item, List};

pub struct ServicesFile {
    pub name: String,
    /// In the order of the file.
    pub services: Vec<(ServiceName, ServiceSpec)>,
    lines: HashMap<ServiceName, Lines>,
}

struct Lines {
    name: u64,
    addresses: Vec<u64>,
    ports: Vec<u64>,
    backends: Vec<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(deserialize_with = "in_order")]
    services: Vec<Entry>,
}

type Entry = (Spanned<String>, Option<ServiceEntry>);

/// A [`ServiceSpec`] as written in a file: it has line numbers, and unknown keys are rejected.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ServiceEntry {
    addresses: List<IpAddr>,
    ports: List<PortMapping>,
    backends: Option<List<FixedBackend>>,
    inside: Locality,
    outside: Locality,
    #[serde(deserialize_with = "source_ranges")]
    source_ranges: Option<Vec<Subnet>>,
    #[serde(deserialize_with = "allow_from")]
    allow_from: Option<Vec<AllowedPeer>>,
    #[serde(deserialize_with = "allow_to")]
    allow_to: Option<Vec<AllowedPeer>>,
    affinity: Option<Affinity>,
    check: Option<Check>,
    take_over_host_ports: bool,
    client_ip: ClientIp,
    /// Added by `selvedge get`.
    #[serde(rename = "status")]
    _status: Option<Status>,
}

/// The `status` that `selvedge get` prints is ignored. It is the last key, so a restriction appended with too much
/// indentation would land here and silently have no effect.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(rename = "source_ranges", deserialize_with = "misplaced")]
    _source_ranges: (),
    #[serde(rename = "allow_from", alias = "allow_to", deserialize_with = "misplaced_allow_list")]
    _allow_list: (),
}

impl ServicesFile {
    /// The path `-` means standard input.
    pub fn read(path: &Path) -> Result<Self> {
        let (name, bytes) = read_bytes(path)?;
        Self::parse(name, &bytes)
    }

    pub fn parse(name: String, bytes: &[u8]) -> Result<Self> {
        // Files that were joined with `cat` have a byte-order mark at the start of each part.
        let text = selvedge_files::decode_text(&name, bytes)?.replace("\n\u{feff}", "\n");
        lists::start_file();
        let documents: Vec<Document> = serde_saphyr::from_multiple_with_options(&text, options())
            .map_err(|error| explain(&name, &text, &error))?;
        ensure!(!documents.is_empty(), "{name}:1: the file is empty; it should begin with \"services:\"");

        let mut file = Self { name, services: Vec::new(), lines: HashMap::new() };
        for (name, entry) in documents.into_iter().flat_map(|document| document.services) {
            let (spec, lines) = entry.unwrap_or_default().split(name.referenced.line());
            let at = format!("{}:{}", file.name, lines.name);
            check_name("service", &name.value).with_context(|| at.clone())?;
            let name = ServiceName::new(name.value);
            if let Some(first) = file.lines.insert(name.clone(), lines) {
                return Err(anyhow!(
                    "{at}: service {:?} is declared twice, first on line {}",
                    name.as_str(),
                    first.name
                ));
            }
            file.services.push((name, spec));
        }
        Ok(file)
    }

    pub fn declares(&self, service: &ServiceName) -> bool {
        self.lines.contains_key(service)
    }

    /// Builds an error that points at the line of one `part` of a service.
    pub fn error_at(&self, service: &ServiceName, part: Part, message: &str) -> Error {
        let line = self.lines.get(service).map_or(&1, |lines| {
            let of_part = match part {
                Part::Whole => None,
                Part::Address(index) => lines.addresses.get(index),
                Part::Port(index) => lines.ports.get(index),
                Part::Backend(index) => lines.backends.get(index),
            };
            of_part.unwrap_or(&lines.name)
        });
        anyhow!("{}:{line}: service {:?}: {message}", self.name, service.as_str())
    }
}

impl ServiceEntry {
    fn split(self, line: u64) -> (ServiceSpec, Lines) {
        let Self { inside, outside, source_ranges, affinity, take_over_host_ports, client_ip, .. } = self;
        let (addresses, ports, backends) = (self.addresses, self.ports, self.backends.unwrap_or_default());
        let lines =
            Lines { name: line, addresses: addresses.lines, ports: ports.lines, backends: backends.lines };
        let (addresses, ports, backends) = (addresses.values, ports.values, backends.values);
        (
            ServiceSpec {
                addresses,
                ports,
                backends,
                inside,
                outside,
                source_ranges,
                allow_from: self.allow_from,
                allow_to: self.allow_to,
                affinity,
                check: self.check,
                take_over_host_ports,
                client_ip,
            },
            lines,
        )
    }
}

/// Returns the file's name for error messages, and its content. The path `-` means standard input.
pub fn read_bytes(path: &Path) -> Result<(String, Vec<u8>)> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "<stdin>".into() } else { path.display().to_string() };
    let mut bytes = Vec::new();
    let mut read =
        |source: &mut dyn Read| source.take(limits::INPUT_BYTES as u64 + 1).read_to_end(&mut bytes);
    let read =
        if is_stdin { read(&mut io::stdin()) } else { File::open(path).and_then(|mut file| read(&mut file)) };
    read.with_context(|| format!("cannot read {name}"))?;
    let limit = limits::INPUT_BYTES >> 20;
    ensure!(
        bytes.len() <= limits::INPUT_BYTES,
        "{name} is over the limit of {limit} MiB; split it, and apply each part"
    );
    Ok((name, bytes))
}

/// serde-saphyr's default limits are too low for the largest valid file. Aliases may expand to the maximum number of
/// backends, written in their longest form. [`lists`] bounds how much of that is kept in memory.
fn options() -> serde_saphyr::Options {
    const MOST: usize = limits::INPUT_BYTES;
    serde_saphyr::options! {
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 12 * limits::BACKENDS },
        budget: serde_saphyr::budget! {
            max_events: MOST,
            max_nodes: MOST,
            max_documents: MOST,
            max_total_scalar_bytes: 2 * MOST,
            max_aliases: MOST,
            max_merge_keys: MOST,
            enforce_alias_anchor_ratio: false,
        },
    }
}

fn explain(file: &str, text: &str, error: &serde_saphyr::Error) -> Error {
    use serde_saphyr::{Error::*, MessageFormatter, UserMessageFormatter, budget::BudgetBreach};

    let cause = match error.original_error() {
        SerdeUnknownField { field, expected, .. } => unknown("key", field, expected),
        SerdeUnknownVariant { variant, .. } if variant == "~" => {
            "the value is empty; give one, or remove the key".into()
        }
        SerdeUnknownVariant { variant, expected, .. } => unknown("value", variant, expected),
        Unexpected { expected: "mapping start", .. } => {
            "expected keys with values here, as in \"web: {ports: [80]}\"".into()
        }
        Unexpected { expected: "sequence start", .. } => {
            "expected a list here; put even a single value in [ ]".into()
        }
        InvalidScalar { ty: "boolean", .. } => "expected true or false here".into(),
        Budget { breach: BudgetBreach::Depth { .. }, .. } => "the file is nested too deeply".into(),
        AliasReplayLimitExceeded { .. }
        | Budget { breach: BudgetBreach::RecordedAnchorEvents { .. }, .. } => {
            "the file's anchors and aliases expand beyond the size limit; split the file".into()
        }
        other => abridged(&UserMessageFormatter.format_message(other)),
    };
    let Some(line) = error.location().map(|location| location.line()) else {
        return anyhow!("{file}: {cause}");
    };
    // Text copied from a web page often has no-break spaces, which look like ordinary ones.
    let pasted =
        text.lines().take(line as usize).enumerate().filter(|(_, text)| text.contains('\u{a0}')).last();
    let hint = pasted.map(|(index, _)| format!(" (line {} has a no-break space)", index + 1));
    anyhow!("{file}:{line}: {cause}{}", hint.unwrap_or_default())
}

fn unknown(kind: &str, word: &str, known: &[&str]) -> String {
    let known: Vec<_> =
        known.iter().filter(|known| **known != "status" && !known.contains(char::is_uppercase)).collect();
    let start: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let similarity = |known: &str| strsim::jaro_winkler(&start, known);
    let nearest = known.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    let word = quoted(word);
    match nearest {
        Some(nearest) if similarity(nearest) > 0.75 => {
            format!("unknown {kind} {word}; did you mean {nearest:?}?")
        }
        Some(only) if known.len() == 1 => format!("unknown {kind} {word}; the only one here is {only:?}"),
        Some(nearest) => {
            format!("unknown {kind} {word}; the nearest is {nearest:?}, of {}", crate::output::list(&known))
        }
        None => format!("unknown {kind} {word}"),
    }
}

/// A list whose entries were all commented out must not open a service to everyone.
fn not_null<'de, D, T>(deserializer: D, key: &str, peers: &str) -> Result<Option<Vec<T>>, D::Error>
where
    D: Deserializer<'de>,
    T: Item + Deserialize<'de>,
{
    let empty = || {
        de::Error::custom(format!("{key} is empty; remove it to allow all {peers}, or write [] to deny all"))
    };
    Option::<List<T>>::deserialize(deserializer)?.ok_or_else(empty).map(|list| Some(list.values))
}

fn source_ranges<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Subnet>>, D::Error> {
    not_null(deserializer, "source_ranges", "clients")
}

fn allow_from<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<AllowedPeer>>, D::Error> {
    not_null(deserializer, "allow_from", "clients")
}

fn allow_to<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<AllowedPeer>>, D::Error> {
    not_null(deserializer, "allow_to", "destinations")
}

fn misplaced_allow_list<'de, D: Deserializer<'de>>(_: D) -> Result<(), D::Error> {
    Err(de::Error::custom("allow_from and allow_to have no effect under status; indent them as far as ports"))
}

fn misplaced<'de, D: Deserializer<'de>>(_: D) -> Result<(), D::Error> {
    Err(de::Error::custom("source_ranges has no effect under status; indent it as far as ports"))
}

fn in_order<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Entry>, D::Error> {
    struct Entries;

    impl<'de> Visitor<'de> for Entries {
        type Value = Vec<Entry>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a mapping from names to services")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut entries = Vec::new();
            while let Some(entry) = map.next_entry()? {
                lists::count(lists::Kind::Service)?;
                entries.push(entry);
            }
            Ok(entries)
        }
    }

    deserializer.deserialize_map(Entries)
}
