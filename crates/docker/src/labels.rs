//! Parses a container's `selvedge.*` labels.

mod access;

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use selvedge_model::{
    Locality, PortMapping, ServiceName, ServiceSpec, Subnet, Weight, check_name, words::quoted,
};

pub use self::access::{Access, access};

pub type Labels = BTreeMap<String, String>;

const PREFIX: &str = "selvedge.";
const KEYS: &str = "service, weight, ports, address, check, affinity, inside, outside, source-ranges, \
     allow-from, allow-to and client-ip";
/// Labels that restrict no access, so an error in one of them is no reason to close the service.
const HARMLESS_KEYS: [&str; 8] =
    ["service", "weight", "address", "check", "affinity", "inside", "outside", "client-ip"];
const SOURCE_RANGES: &str = "selvedge.source-ranges";
const PORTS: &str = "selvedge.ports";
const COMPOSE: &str = "com.docker.compose.";
/// The limit on the items in one label's list. It is needed because every declaration is sent to every node.
const MAX_ITEMS: usize = 4096;

/// The services that a container's labels make it a backend of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    /// Sorted.
    pub services: Vec<ServiceName>,
    pub weight: Weight,
    /// The service that the labels declare. If this is set, `services` has exactly one entry.
    pub spec: Option<ServiceSpec>,
}

/// The Compose project and service that a container belongs to.
pub struct Compose<'a> {
    pub project: String,
    service: Option<&'a str>,
    /// Whether `compose run` created the container.
    is_one_off: bool,
}

/// Returns the container's own labels that start with `prefix`, without the prefix. Docker merges the image's labels
/// into the container's, so a label with the same value as in the image is treated as inherited.
fn own<'a>(labels: &'a Labels, image: &Labels, prefix: &str) -> Vec<(&'a str, &'a str)> {
    let own = labels.iter().filter(|&(key, value)| image.get(key) != Some(value));
    own.filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value.trim()))).collect()
}

/// An image that Compose built also carries the project label, so a container belongs to a project only if it has a
/// Compose label of its own, such as the config hash or the container number.
pub fn compose<'a>(labels: &'a Labels, image: &Labels) -> Option<Compose<'a>> {
    let get = |key: &str| labels.get(&format!("{COMPOSE}{key}")).map(String::as_str);
    let project = get("project").filter(|_| !own(labels, image, COMPOSE).is_empty())?.to_lowercase();
    Some(Compose { project, service: get("service"), is_one_off: get("oneoff") == Some("True") })
}

/// Like [`compose`], for a container whose image labels are unknown.
pub fn compose_without_image(labels: &Labels) -> Option<Compose<'_>> {
    compose(labels, &Labels::new()).filter(|_| labels.contains_key(&format!("{COMPOSE}config-hash")))
}

pub fn is_relevant(key: &str) -> bool {
    key.starts_with(PREFIX) || key.starts_with(COMPOSE) || intended_key(key).is_some()
}

pub fn has_selvedge_label(labels: &Labels) -> bool {
    labels.keys().any(|key| key.starts_with(PREFIX))
}

/// If `key` lacks the prefix but looks like a misspelt access restriction, such as `selvage.source_ranges`, returns the
/// label that was probably meant.
fn intended_key(key: &str) -> Option<&'static str> {
    if key.starts_with(PREFIX) { None } else { resembled_key(key) }
}

/// The restricting label that `key` is or resembles, if any.
fn resembled_key(key: &str) -> Option<&'static str> {
    if key.len() > 64 {
        return None;
    }
    let letters: String = key.to_lowercase().chars().filter(char::is_ascii_alphabetic).collect();
    let is_near = |word: &str, edits: usize| {
        letters.ends_with(word) || strsim::damerau_levenshtein(&letters, word) <= edits
    };
    if is_near("selvedgesourceranges", 3) || letters == "sourceranges" {
        Some(SOURCE_RANGES)
    } else {
        is_near("selvedgeports", 2).then_some(PORTS)
    }
}

/// Returns the first misspelt key among the container's own labels, with the label that was probably meant.
fn misspelt<'a>(labels: &'a Labels, image: &Labels) -> Option<(&'a str, &'static str)> {
    own(labels, &ignored(labels, image), "").into_iter().find_map(|(key, _)| Some((key, intended_key(key)?)))
}

/// Whether a list of ports may have been meant to publish a port at only one address.
fn may_bind_address(ports: &str) -> bool {
    let is_bound = |port: &PortMapping| port.published.is_some_and(|published| published.address.is_some());
    parse_list(ports).map_or(true, |ports| ports.iter().any(is_bound))
}

/// Returns the image's labels that the container does not inherit. The operator may have repeated a restriction that
/// the image also has, so a container with any `selvedge.*` label of its own keeps every label that may restrict.
fn ignored(labels: &Labels, image: &Labels) -> Labels {
    let mut ignored = image.clone();
    if !own(labels, image, PREFIX).is_empty() {
        ignored.retain(|key, value| match resembled_key(key) {
            Some(PORTS) => !may_bind_address(value),
            resembled => resembled.is_none(),
        });
    }
    ignored
}

/// Returns the `selvedge.*` labels that apply to the container, without the prefix.
fn selvedge_labels<'a>(labels: &'a Labels, image: &Labels) -> Vec<(&'a str, &'a str)> {
    own(labels, &ignored(labels, image), PREFIX)
}

/// Returns None if the container's own labels put it in no service, or it is a one-off. One invalid label invalidates
/// them all, and then only their [`restrictions`] apply.
pub fn role(labels: &Labels, image: &Labels) -> Result<Option<Role>, String> {
    let own = selvedge_labels(labels, image);
    let compose = compose(labels, image);
    if let Some(error) = access(labels, image).error {
        return Err(error);
    }
    let only_restricts = compose.is_none() && own.iter().all(|(key, _)| access::KEYS.contains(key));
    if own.is_empty() || only_restricts || compose.as_ref().is_some_and(|compose| compose.is_one_off) {
        return Ok(None);
    }
    if let Some((key, intended)) = misspelt(labels, image) {
        return Err(format!("label {}: there is no such label; did you mean {intended:?}?", quoted(key)));
    }
    let mut names = Vec::new();
    let mut weight = Weight::default();
    let mut spec = ServiceSpec::default();
    for (key, value) in own {
        let read = match key {
            "service" => parse_list::<String>(value).map(|parsed| names = parsed),
            "weight" => parse_one(value).map(|parsed| weight = parsed),
            "ports" if labels.get(PORTS) == image.get(PORTS) => Err(
                "it has the same value as in the image, which may not publish ports, and ignoring it could lift \
                 a restriction; give the container a value that differs from the image's"
                    .into(),
            ),
            "ports" => parse_list(value).map(|ports| spec.ports = ports),
            "address" => parse_list(value).map(|addresses| spec.addresses = addresses),
            "check" => parse_one(value).map(|check| spec.check = Some(check)),
            "affinity" => parse_one(value).map(|affinity| spec.affinity = Some(affinity)),
            "inside" => locality(value).map(|inside| spec.inside = inside),
            "outside" => locality(value).map(|outside| spec.outside = outside),
            "source-ranges" => parse_list(value).map(|ranges| spec.source_ranges = Some(ranges)),
            "client-ip" => parse_one(value).map(|client_ip| spec.client_ip = client_ip),
            _ if access::KEYS.contains(&key) => Ok(()),
            _ => Err(format!("there is no such label; there are {KEYS}")),
        };
        read.map_err(|reason| format!("label {}: {reason}", quoted(&format!("{PREFIX}{key}"))))?;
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

/// Recovers the access restrictions from invalid labels, for each service that the labels name. Other containers may
/// publish that service's ports, which must not stay open to clients that these labels were meant to exclude. If the
/// intended restriction cannot be determined, every client is denied.
pub fn restrictions(labels: &Labels, image: &Labels) -> Vec<(ServiceName, ServiceSpec)> {
    let own = selvedge_labels(labels, image);
    let compose = compose(labels, image);
    if compose.as_ref().is_some_and(|compose| compose.is_one_off) {
        return Vec::new();
    }
    let mut must_close = misspelt(labels, image).is_some();
    let mut ranges = None;
    let mut names = None;
    for (key, value) in own {
        match key {
            "service" => names = parse_list::<String>(value).ok(),
            "source-ranges" => ranges = Some(parse_list::<Subnet>(value).unwrap_or_default()),
            "ports" => must_close |= may_bind_address(value),
            _ => must_close |= !HARMLESS_KEYS.contains(&key) && !access::KEYS.contains(&key),
        }
    }
    let Some(ranges) = (if must_close { Some(Vec::new()) } else { ranges }) else { return Vec::new() };
    let names = names.or_else(|| Some(vec![compose.as_ref()?.service?.to_owned()])).unwrap_or_default();
    let project = compose.as_ref().map(|compose| compose.project.as_str());
    // Each service gets a copy of the ranges, so a list of services must not multiply a list of ranges.
    let ranges = if names.len() * ranges.len() > MAX_ITEMS { Vec::new() } else { ranges };
    let services = names.iter().filter_map(|name| service_name(&name.to_lowercase(), project).ok());
    services.map(|service| (service, ServiceSpec::only_restricting(ranges.clone()))).collect()
}

/// As in DNS, a name without a dot is relative, here to the Compose project.
fn service_name(name: &str, project: Option<&str>) -> Result<ServiceName, String> {
    let name = match project {
        Some(project) if !name.contains('.') => format!("{name}.{project}"),
        _ => name.strip_suffix('.').unwrap_or(name).into(),
    };
    check_name("service", &name).map(|()| ServiceName::new(name.as_str())).map_err(|error| error.0)
}

fn parse_one<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

fn parse_list<T: FromStr<Err: Display>>(text: &str) -> Result<Vec<T>, String> {
    let items: Vec<_> =
        text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty()).collect();
    match items.len() {
        0 => Err("it is empty".into()),
        1..=MAX_ITEMS => items.into_iter().map(parse_one).collect(),
        count => Err(format!("it has {count} items, and the limit is {MAX_ITEMS}; use a services file")),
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

    pub(super) fn labels(text: &str) -> Labels {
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
    fn labels_inherited_from_the_image_are_ignored() {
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
    }

    #[test]
    fn a_container_never_joins_a_service_without_a_restriction_that_its_image_has_too() {
        for (image, expected) in [
            ("s.source-ranges=10.0.0.0/8", "10.0.0.0/8"),
            ("s.source_ranges=10.0.0.0/8", ""),
            ("selvege.source-ranges=10.0.0.0/8", ""),
            ("s.ports=127.0.0.1:80:80", ""),
            ("s.ports=127.0.0:80:80", ""),
        ] {
            let container = labels(&format!("{image};s.service=web"));
            let image = labels(image);
            assert!(role(&container, &image).is_err(), "{image:?}");
            let ranges = expected.split_whitespace().map(|range| range.parse().unwrap()).collect();
            let expected = (ServiceName::new("web"), ServiceSpec::only_restricting(ranges));
            assert_eq!(restrictions(&container, &image), [expected], "{image:?}");
            assert_eq!(role(&image, &image), Ok(None), "the image alone has no effect");
        }
    }

    #[test]
    fn invalid_labels_still_restrict_access() {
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
    fn an_error_names_the_invalid_label() {
        for (text, fragment) in [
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
            let reason = role(&labels(text), &Labels::new()).unwrap_err();
            assert!(reason.contains(fragment), "{text}: {reason}");
        }
    }
}
