//! What a container's labels ask for.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use selvedge_model::{
    Locality, PortMapping, ServiceName, ServiceSpec, Subnet, Weight, check_name, words::quoted,
};

pub type Labels = BTreeMap<String, String>;

const PREFIX: &str = "selvedge.";
const KEYS: &str =
    "service, weight, ports, address, check, affinity, inside, outside, source-ranges and client-ip";
/// A fault in one of these cannot be a restriction that was lost.
const HARMLESS_KEYS: [&str; 8] =
    ["service", "weight", "address", "check", "affinity", "inside", "outside", "client-ip"];
const SOURCE_RANGES: &str = "selvedge.source-ranges";
const COMPOSE: &str = "com.docker.compose.";
/// In the list of one label. Every node is sent every declaration.
const MOST_ITEMS: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    /// Sorted.
    pub services: Vec<ServiceName>,
    pub weight: Weight,
    /// Of its one service.
    pub spec: Option<ServiceSpec>,
}

/// What Compose made a container for.
pub struct Compose<'a> {
    pub project: String,
    service: Option<&'a str>,
    /// By `compose run`.
    is_one_off: bool,
}

/// Docker does not tell a container's labels from those of its image. One that has the image's value is the image's.
fn own<'a>(labels: &'a Labels, image: &Labels, prefix: &str) -> Vec<(&'a str, &'a str)> {
    let own = labels.iter().filter(|&(key, value)| image.get(key) != Some(value));
    own.filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value.trim()))).collect()
}

/// An image that Compose built names the project too, but has no hash or number of a container.
pub fn compose<'a>(labels: &'a Labels, image: &Labels) -> Option<Compose<'a>> {
    let get = |key: &str| labels.get(&format!("{COMPOSE}{key}")).map(String::as_str);
    let project = get("project").filter(|_| !own(labels, image, COMPOSE).is_empty())?.to_lowercase();
    Some(Compose { project, service: get("service"), is_one_off: get("oneoff") == Some("True") })
}

/// For a container whose image is not known.
pub fn compose_alone(labels: &Labels) -> Option<Compose<'_>> {
    compose(labels, &Labels::new()).filter(|_| labels.contains_key(&format!("{COMPOSE}config-hash")))
}

pub fn matters(key: &str) -> bool {
    key.starts_with(PREFIX) || key.starts_with(COMPOSE) || intended_key(key).is_some()
}

pub fn mention_us(labels: &Labels) -> bool {
    labels.keys().any(|key| key.starts_with(PREFIX))
}

/// The restricting label that a key without our prefix is a misspelling of, such as `selvage.source_ranges`.
fn intended_key(key: &str) -> Option<&'static str> {
    if key.starts_with(PREFIX) || key.len() > 64 {
        return None;
    }
    let letters: String = key.to_lowercase().chars().filter(char::is_ascii_alphabetic).collect();
    let is_near = |word: &str, edits: usize| {
        letters.ends_with(word) || strsim::damerau_levenshtein(&letters, word) <= edits
    };
    if is_near("selvedgesourceranges", 3) || letters == "sourceranges" {
        Some(SOURCE_RANGES)
    } else {
        is_near("selvedgeports", 2).then_some("selvedge.ports")
    }
}

/// The first of the container's own keys that is misspelt, and what was meant.
fn misspelt<'a>(labels: &'a Labels, image: &Labels) -> Option<(&'a str, &'static str)> {
    own(labels, image, "").into_iter().find_map(|(key, _)| Some((key, intended_key(key)?)))
}

/// Our labels without their prefix. A container that declares ports keeps its source ranges even if its image has the same:
/// to ignore them would open those ports.
fn ours<'a>(labels: &'a Labels, image: &Labels) -> Vec<(&'a str, &'a str)> {
    let mut ours = own(labels, image, PREFIX);
    if let Some(ranges) = labels.get(SOURCE_RANGES).filter(|&ranges| image.get(SOURCE_RANGES) == Some(ranges))
        && ours.iter().any(|&(key, _)| key == "ports")
    {
        ours.push(("source-ranges", ranges.trim()));
    }
    ours
}

/// None if they ask for nothing. One fault voids them all, and only their [`restrictions`] remain.
pub fn role(labels: &Labels, image: &Labels) -> Result<Option<Role>, String> {
    let (own, compose) = (ours(labels, image), compose(labels, image));
    if own.is_empty() || compose.as_ref().is_some_and(|compose| compose.is_one_off) {
        return Ok(None);
    }
    if let Some((key, intended)) = misspelt(labels, image) {
        return Err(format!("label {}: there is no such label; did you mean {intended:?}?", quoted(key)));
    }
    let (mut names, mut weight, mut spec) = (Vec::new(), Weight::default(), ServiceSpec::default());
    for (key, value) in own {
        let read = match key {
            "service" => list::<String>(value).map(|it| names = it),
            "weight" => one(value).map(|it| weight = it),
            "ports" => list(value).map(|it| spec.ports = it),
            "address" => list(value).map(|it| spec.addresses = it),
            "check" => one(value).map(|it| spec.check = Some(it)),
            "affinity" => one(value).map(|it| spec.affinity = Some(it)),
            "inside" => locality(value).map(|it| spec.inside = it),
            "outside" => locality(value).map(|it| spec.outside = it),
            "source-ranges" => list(value).map(|it| spec.source_ranges = Some(it)),
            "client-ip" => one(value).map(|it| spec.client_ip = it),
            _ => Err(format!("there is no such label; there are {KEYS}")),
        };
        read.map_err(|why| format!("label {}: {why}", quoted(&format!("{PREFIX}{key}"))))?;
    }
    if names.is_empty() {
        let implied = compose.as_ref().and_then(|compose| compose.service);
        names.push(implied.ok_or("it has no label \"selvedge.service\"")?.to_lowercase());
    }
    let project = compose.as_ref().map(|compose| compose.project.as_str());
    let mut services = names.iter().map(|name| service_name(name, project)).collect::<Result<Vec<_>, _>>()?;
    services.sort();
    services.dedup();
    match Some(spec).filter(|spec| *spec != ServiceSpec::default()) {
        Some(spec) if spec.ports.is_empty() => {
            Err("its labels declare a service, and need \"selvedge.ports\" for that".into())
        }
        Some(_) if services.len() > 1 => {
            Err("its labels declare a service, so they can name only one".into())
        }
        spec => Ok(Some(Role { services, weight, spec })),
    }
}

/// What is left of labels that have a fault, for each service that they name. Other containers may publish that service's
/// ports, and these must not stay open to clients that the labels were meant to keep out. Where it cannot be told who
/// that was, nobody is let in.
pub fn restrictions(labels: &Labels, image: &Labels) -> Vec<(ServiceName, ServiceSpec)> {
    let (own, compose) = (ours(labels, image), compose(labels, image));
    if compose.as_ref().is_some_and(|compose| compose.is_one_off) {
        return Vec::new();
    }
    let (mut must_close, mut ranges, mut names) = (misspelt(labels, image).is_some(), None, None);
    for (key, value) in own {
        match key {
            "service" => names = list::<String>(value).ok(),
            "source-ranges" => ranges = Some(list::<Subnet>(value).unwrap_or_default()),
            "ports" => {
                let is_bound = |port: &PortMapping| port.published.is_some_and(|at| at.address.is_some());
                must_close |= list(value).map_or(true, |ports| ports.iter().any(is_bound));
            }
            _ => must_close |= !HARMLESS_KEYS.contains(&key),
        }
    }
    let Some(ranges) = (if must_close { Some(Vec::new()) } else { ranges }) else { return Vec::new() };
    let names = names.or_else(|| Some(vec![compose.as_ref()?.service?.to_owned()])).unwrap_or_default();
    let project = compose.as_ref().map(|compose| compose.project.as_str());
    // Each service gets a copy of the ranges, so a list of services must not multiply a list of ranges.
    let ranges = if names.len() * ranges.len() > MOST_ITEMS { Vec::new() } else { ranges };
    let services = names.iter().filter_map(|name| service_name(&name.to_lowercase(), project).ok());
    services.map(|service| (service, ServiceSpec::only_restricting(ranges.clone()))).collect()
}

/// As in DNS, a name with no dot is relative.
fn service_name(name: &str, project: Option<&str>) -> Result<ServiceName, String> {
    let name = match project {
        Some(project) if !name.contains('.') => format!("{name}.{project}"),
        _ => name.strip_suffix('.').unwrap_or(name).into(),
    };
    check_name("service", &name).map(|()| ServiceName::new(name.as_str())).map_err(|why| why.0)
}

fn one<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|why: T::Err| why.to_string())
}

fn list<T: FromStr<Err: Display>>(text: &str) -> Result<Vec<T>, String> {
    let items: Vec<_> =
        text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty()).collect();
    match items.len() {
        0 => Err("it is empty".into()),
        1..=MOST_ITEMS => items.into_iter().map(one).collect(),
        count => Err(format!("it has {count} items, and the limit is {MOST_ITEMS}; use a services file")),
    }
}

fn locality(text: &str) -> Result<Locality, String> {
    match text.to_lowercase().as_str() {
        "cluster" => Ok(Locality::Cluster),
        "local" => Ok(Locality::Local),
        _ => Err(format!("{} is neither cluster nor local", quoted(text))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(text: &str) -> Labels {
        let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
        pairs.map(|(key, value)| (key.replace("s.", PREFIX).replace("c.", COMPOSE), value.into())).collect()
    }

    fn services(own: &str, image: &str) -> String {
        let role = role(&labels(&format!("{image};{own}")), &labels(image)).unwrap().unwrap_or_default();
        Vec::from_iter(role.services.iter().map(ServiceName::as_str)).join(" ")
    }

    #[test]
    fn a_name_with_no_dot_belongs_to_its_project() {
        assert_eq!(services("s.service=web, admin,web", ""), "admin web");
        assert_eq!(services("s.service=web,edge.,db.blog;c.project=shop", ""), "db.blog edge web.shop");
        assert_eq!(services("s.ports=80;c.project=shop;c.service=Web", ""), "web.shop");
        assert_eq!(services("s.ports=80;c.project=shop;c.service=web;c.oneoff=True", ""), "");
    }

    #[test]
    fn what_the_image_says_counts_for_nothing() {
        assert_eq!(services("", "s.service=web;s.ports=443:80;s.nonsense=1"), "");
        assert_eq!(services("s.service=own", "s.service=web;c.project=built"), "own");
        assert_eq!(services("s.service=own;c.config-hash=1", "c.project=built"), "own.built");
        let role = role(&labels("s.service=own;s.ports=443:80"), &labels("s.ports=443:80"));
        assert_eq!(role.unwrap().unwrap().spec, None);
    }

    #[test]
    fn source_ranges_hold_although_the_image_has_them_too() {
        let image = "s.source-ranges=10.0.0.0/8";
        let spec =
            |own: &str| role(&labels(&format!("{image};{own}")), &labels(image)).unwrap().unwrap().spec;
        assert_eq!(spec("s.service=web;s.ports=80:80").unwrap().source_ranges.unwrap().len(), 1);
        assert_eq!(spec("s.service=web"), None);
    }

    #[test]
    fn labels_with_a_fault_still_keep_out_whom_they_were_meant_to() {
        for (text, expected) in [
            ("s.service=web;s.ports=80:80;s.source-ranges=10.0.0.0/33", "web []"),
            ("s.service=web;s.ports=80:80;s.source-ranges=", "web []"),
            ("s.service=web;s.ports=80:80;s.source_ranges=10.0.0.0/8", "web []"),
            ("s.service=web;s.ports=80:80;selvege.source-ranges=10.0.0.0/8", "web []"),
            ("s.service=web;s.ports=80:80;io.selvedge.source-ranges=10.0.0.0/8", "web []"),
            ("s.service=web;s.ports=127.0.0:80:80", "web []"),
            ("s.service=web;s.ports=:80:80", "web []"),
            ("s.service=web;s.ports=127.0.0.1:80:80;s.weight=x", "web []"),
            ("s.service=web;s.ports=80:80;s.source-ranges=10.0.0.0/8;s.weight=x", "web [10.0.0.0/8]"),
            ("s.service=A,b;s.source-ranges=10.0.0.0/8", "a [10.0.0.0/8] b [10.0.0.0/8]"),
            ("s.source-range=10.0.0.0/8;c.project=shop;c.service=web", "web.shop []"),
            ("s.service=web;s.ports=80:80;s.weight=x", ""),
        ] {
            assert!(role(&labels(text), &Labels::new()).is_err(), "{text}");
            let show = |(name, spec): (ServiceName, ServiceSpec)| {
                assert!(spec.is_only_restricting());
                format!("{name} [{}]", selvedge_model::words::some(spec.source_ranges.unwrap()))
            };
            let shown = Vec::from_iter(restrictions(&labels(text), &Labels::new()).into_iter().map(show));
            assert_eq!(shown.join(" "), expected, "{text}");
        }
    }

    #[test]
    fn other_programs_labels_are_not_taken_for_misspellings() {
        for key in
            ["service.ports", "service.source-ranges", "selvedge-demo", "traefik.http.routers.selvedge.rule"]
        {
            assert_eq!(intended_key(key), None, "{key}");
        }
    }

    #[test]
    fn a_fault_is_named() {
        for (text, words) in [
            ("s.service=web;s.port=80", "\"selvedge.port\": there is no such label"),
            ("s.service=web;s.ports=80:", "\"selvedge.ports\": port \"80:\""),
            ("s.service=web;s.ports=80;s.source-ranges= ", "it is empty"),
            ("s.service=web;s.check=tcp:80", "need \"selvedge.ports\""),
            ("s.service=a,b;s.ports=80", "only one"),
            ("s.service=Web", "lower-case"),
            (
                "s.service=web;s.ports=80:80;Selvage_source_range=::/0",
                "did you mean \"selvedge.source-ranges\"",
            ),
            ("s.ports=80", "no label \"selvedge.service\""),
        ] {
            let why = role(&labels(text), &Labels::new()).unwrap_err();
            assert!(why.contains(words), "{text}: {why}");
        }
    }
}
