//! Parses a service's `selvedge.*` labels, and merges them with the cluster's defaults.
//!
//! Swarm accepts any label, so Selvedge cannot reject an invalid one. If an invalid label may have been meant to
//! restrict access, the service's ports are closed instead.

use selvedge_model::{Affinity, ClientIp, Family, Invalid, Locality, Subnet, common_ranges, words::quoted};
use strsim::damerau_levenshtein as edit_distance;

use crate::{objects::Labels, records::ServiceRecord, restriction::Access};

const PREFIX: &str = "selvedge.";
const PUBLISH_ADDRESS: &str = "publish-address";
const SOURCE_RANGES: &str = "source-ranges";
const RESTRICTING: [&str; 2] = [PUBLISH_ADDRESS, SOURCE_RANGES];
/// The labels that do not restrict access. The first four apply to Swarm, and the rest only to plain Docker hosts.
const HARMLESS: [&str; 7] = ["client-ip", "affinity", "inside", "outside", "service", "weight", "check"];
const KNOWN_LABELS_HINT: &str =
    "the labels are selvedge.publish-address, .source-ranges, .client-ip, .affinity, .inside and .outside";
/// The largest edit distance at which a name is still treated as a misspelling of a Selvedge label.
const MAX_TYPOS: usize = 2;

/// Keeps the `selvedge.*` labels, and those that look like a restriction with a misspelt prefix.
pub fn selvedge_labels(mut labels: Labels) -> Labels {
    let resembles = |name: &str, label: &str| {
        let full = format!("{PREFIX}{label}");
        name == label || name.ends_with(&full) || is_near(name, &full)
    };
    labels.retain(|name, _| {
        let name = name.trim().to_lowercase();
        name.starts_with(PREFIX) || RESTRICTING.iter().any(|label| resembles(&name, label))
    });
    labels
}

fn is_near(name: &str, known: &str) -> bool {
    name.len().abs_diff(known.len()) <= MAX_TYPOS && edit_distance(name, known) <= MAX_TYPOS
}

fn is_harmless(name: &str) -> bool {
    let name = name.to_lowercase();
    name.strip_prefix(PREFIX).is_some_and(|name| HARMLESS.iter().any(|known| is_near(name, known)))
}

#[derive(Default)]
pub struct ServiceOptions {
    pub preserves: bool,
    /// The restrictions on the service's ingress ports.
    pub access: Access,
    /// The restrictions on the service's host-mode ports. The cluster's defaults do not apply to them.
    pub host_access: Access,
    pub affinity: Option<Affinity>,
    /// The traffic policy of the service's virtual addresses.
    pub inside: Locality,
    /// The traffic policy of the service's published ports.
    pub outside: Locality,
    /// One message for each label that has no effect, or that closes the ports.
    pub errors: Vec<String>,
    /// One message for each container label that is honoured, but should be a service label.
    pub warnings: Vec<String>,
}

impl ServiceOptions {
    pub fn new(defaults: &Labels, service: &ServiceRecord) -> Self {
        let mut options = Self::default();
        // If the service's own value for a non-restricting label is invalid, the cluster's default still applies.
        let inherited =
            defaults.iter().filter(|(name, _)| is_harmless(name) || !service.labels.contains_key(*name));
        let cluster_access = options.read(inherited, " of the cluster's settings");
        let own = options.read(&service.labels, "");

        let (harmless, others): (Vec<_>, Vec<_>) =
            service.container_labels.iter().partition(|(name, _)| is_harmless(name));
        let advice =
            "is a container label; move it to the service's, which are under deploy.labels in a stack file";
        options
            .errors
            .extend(harmless.iter().map(|(name, _)| format!("{} has no effect: it {advice}", quoted(name))));
        options.warnings.extend(others.iter().map(|(name, _)| format!("{} {advice}", quoted(name))));
        let misplaced = options.read(others, " of its containers");

        options.host_access = stricter(own, misplaced);
        options.access = stricter(options.host_access.clone(), cluster_access);
        options
    }

    /// Applies the non-restricting labels to `self`, and returns the restrictions. `origin` describes the labels' origin
    /// in messages.
    fn read<'a>(
        &mut self,
        labels: impl IntoIterator<Item = (&'a String, &'a String)>,
        origin: &str,
    ) -> Access {
        let mut access = Access::default();
        for (name, value) in labels {
            let Err(reason) = self.set(&mut access, name, value.trim()) else { continue };
            let name = quoted(name);
            let name = name.trim_matches('"');
            if is_harmless(name) {
                self.errors.push(format!("label {name}{origin} is ignored: {reason}"));
            } else {
                self.errors
                    .push(format!("its ports are closed until label {name}{origin} is corrected: {reason}"));
                access.is_closed = true;
            }
        }
        access
    }

    fn set(&mut self, access: &mut Access, name: &str, value: &str) -> Result<(), Invalid> {
        let is = |word: &str| value.eq_ignore_ascii_case(word);
        let locality = || match (is("local"), is("cluster")) {
            (true, _) => Ok(Locality::Local),
            (_, true) => Ok(Locality::Cluster),
            _ => Err(Invalid(format!("{} is neither local nor cluster", quoted(value)))),
        };
        match name.strip_prefix(PREFIX).unwrap_or_default() {
            PUBLISH_ADDRESS | SOURCE_RANGES if is("all") => {}
            PUBLISH_ADDRESS => {
                let ranges = ranges(value)?;
                if ranges.iter().any(|range| range.family() != Family::V4) {
                    return Err(Invalid("Swarm's tasks are published only on IPv4".into()));
                }
                access.addresses = Some(ranges);
            }
            SOURCE_RANGES => access.sources = Some(ranges(value)?),
            "client-ip" => self.preserves = value.parse::<ClientIp>()? == ClientIp::Preserve,
            "affinity" if is("none") => self.affinity = None,
            "affinity" => self.affinity = Some(value.parse()?),
            "inside" => self.inside = locality()?,
            "outside" => self.outside = locality()?,
            _ => return Err(Invalid(KNOWN_LABELS_HINT.into())),
        }
        Ok(())
    }
}

fn ranges(text: &str) -> Result<Vec<Subnet>, Invalid> {
    let items =
        text.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|item| !item.is_empty());
    let ranges: Vec<_> = items.map(str::parse).collect::<Result<_, _>>()?;
    if ranges.is_empty() {
        return Err(Invalid("it is blank; give addresses or ranges, or `all`".into()));
    }
    Ok(ranges)
}

/// Returns the access that both arguments allow.
fn stricter(one: Access, other: Access) -> Access {
    let common = |one: Option<Vec<Subnet>>, other: Option<Vec<Subnet>>| match (one, other) {
        (Some(one), Some(other)) => Some(common_ranges(&one, &other)),
        (one, other) => one.or(other),
    };
    Access {
        addresses: common(one.addresses, other.addresses),
        sources: common(one.sources, other.sources),
        is_closed: one.is_closed || other.is_closed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each argument is a list of `NAME=VALUE` pairs, separated by semicolons.
    fn options(defaults: &str, own: &str, on_containers: &str) -> ServiceOptions {
        let labels = |text: &str| {
            let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
            selvedge_labels(pairs.map(|(name, value)| (name.into(), value.into())).collect())
        };
        let service = ServiceRecord {
            name: String::new(),
            created: Default::default(),
            labels: labels(own),
            container_labels: labels(on_containers),
            ports: Vec::new(),
            host_ports: Vec::new(),
            addresses: Vec::new(),
        };
        ServiceOptions::new(&labels(defaults), &service)
    }

    #[test]
    fn a_service_overrides_the_cluster_and_an_invalid_label_affects_no_other() {
        let defaults = "selvedge.client-ip=preserve;selvedge.affinity=1h;selvedge.outside=local;selvedge.source-ranges=x";
        let options = options(
            defaults,
            "selvedge.affinity=None;selvedge.inside=near;selvedge.clientip=x;selvedge.source-ranges=all",
            "",
        );
        assert!(options.preserves && options.affinity.is_none() && options.outside == Locality::Local);
        assert_eq!((options.errors.len(), options.access), (2, Access::default()));
    }

    #[test]
    fn an_invalid_label_that_may_be_a_restriction_closes_the_ports_wherever_it_is_set() {
        for label in [
            "selvedge.publish-address=127.0.0.l",
            "selvedge.publish-address=",
            "selvedge.publish-address=::1",
            "selvedge.source-ranges= , ",
            "selvedge.source-ranges=192.0.2.0/24,192.0.2.300",
            "selvedge.publish-adress=127.0.0.1",
            "selvedge.source_ranges=192.0.2.0/24",
            "selvedge.allow=192.0.2.0/24",
            "selvege.publish-address=127.0.0.1",
            "Selvedge.Source-Ranges=192.0.2.0/24",
            "selvedge/source-ranges=192.0.2.0/24",
            "io.selvedge.source-ranges=192.0.2.0/24",
            "publish-address=127.0.0.1",
        ] {
            for options in [options(label, "", ""), options("", label, ""), options("", "", label)] {
                assert!(options.access.is_closed && options.errors.len() == 1, "{label}");
            }
        }
        let others = options("", "traefik.http.routers.selvedge.rule=x;address=y", "selvedge.weight=3");
        assert_eq!((others.errors.len(), others.access), (1, Access::default()));
    }

    #[test]
    fn a_container_label_can_only_tighten() {
        let sources = |own, misplaced| {
            let options = options("selvedge.source-ranges=192.0.2.0/24", own, misplaced);
            Vec::from_iter(options.access.sources.unwrap().iter().map(Subnet::to_string))
        };
        assert_eq!(sources("", "selvedge.source-ranges=all"), ["192.0.2.0/24"]);
        assert_eq!(sources("", "selvedge.source-ranges=192.0.2.0/25, 10.0.0.0/8"), ["192.0.2.0/25"]);
        assert_eq!(
            sources("selvedge.source-ranges=10.0.0.0/8", "selvedge.source-ranges=10.1.0.0/16"),
            ["10.1.0.0/16"]
        );
    }
}
