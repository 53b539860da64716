//! What a service asks for by its labels, or gets from the cluster's.
//!
//! Swarm stores any label, so a mistake cannot be refused. One that may have been meant to restrict access closes the
//! service's ports instead.

use selvedge_model::{Affinity, ClientIp, Family, Invalid, Locality, Subnet, common_ranges, words::quoted};
use strsim::damerau_levenshtein as edit_distance;

use crate::{objects::Labels, records::ServiceRecord, restriction::Access};

const PREFIX: &str = "selvedge.";
const PUBLISH_ADDRESS: &str = "publish-address";
const SOURCE_RANGES: &str = "source-ranges";
const RESTRICTING: [&str; 2] = [PUBLISH_ADDRESS, SOURCE_RANGES];
/// The labels that restrict nothing: those for Swarm, and then some for plain Docker hosts.
const HARMLESS: [&str; 7] = ["client-ip", "affinity", "inside", "outside", "service", "weight", "check"];
const KNOWN: &str =
    "the labels are selvedge.publish-address, .source-ranges, .client-ip, .affinity, .inside and .outside";
/// How many letters may be wrong in a name that is still taken for one of ours.
const TYPOS: usize = 2;

/// Also those that look like a restriction with a mistake in its prefix.
pub fn ours(mut labels: Labels) -> Labels {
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
    name.len().abs_diff(known.len()) <= TYPOS && edit_distance(name, known) <= TYPOS
}

fn is_harmless(name: &str) -> bool {
    let name = name.to_lowercase();
    name.strip_prefix(PREFIX).is_some_and(|name| HARMLESS.iter().any(|known| is_near(name, known)))
}

#[derive(Default)]
pub struct Wishes {
    pub preserves: bool,
    /// For its ingress ports.
    pub access: Access,
    /// For its host-mode ports, which the cluster's defaults leave alone.
    pub host_access: Access,
    pub affinity: Option<Affinity>,
    /// For its virtual addresses.
    pub inside: Locality,
    /// For its published ports.
    pub outside: Locality,
    /// What is wrong with each label that has no effect, or closes the ports.
    pub errors: Vec<String>,
    /// For each label that is honoured in the wrong place.
    pub warnings: Vec<String>,
}

impl Wishes {
    pub fn new(defaults: &Labels, service: &ServiceRecord) -> Self {
        let mut wishes = Self::default();
        // A setting of its own that cannot be read leaves the cluster's in force.
        let inherited =
            defaults.iter().filter(|(name, _)| is_harmless(name) || !service.labels.contains_key(*name));
        let of_cluster = wishes.read(inherited, " of the cluster's settings");
        let own = wishes.read(&service.labels, "");

        let (harmless, others): (Vec<_>, Vec<_>) =
            service.container_labels.iter().partition(|(name, _)| is_harmless(name));
        let advice =
            "is a container label; move it to the service's, which are under deploy.labels in a stack file";
        wishes
            .errors
            .extend(harmless.iter().map(|(name, _)| format!("{} has no effect: it {advice}", quoted(name))));
        wishes.warnings.extend(others.iter().map(|(name, _)| format!("{} {advice}", quoted(name))));
        let misplaced = wishes.read(others, " of its containers");

        wishes.host_access = stricter(own, misplaced);
        wishes.access = stricter(wishes.host_access.clone(), of_cluster);
        wishes
    }

    /// Takes the settings, and returns the restrictions.
    fn read<'a>(
        &mut self,
        labels: impl IntoIterator<Item = (&'a String, &'a String)>,
        place: &str,
    ) -> Access {
        let mut access = Access::default();
        for (name, value) in labels {
            let Err(why) = self.set(&mut access, name, value.trim()) else { continue };
            let name = quoted(name);
            let name = name.trim_matches('"');
            if is_harmless(name) {
                self.errors.push(format!("label {name}{place} is ignored: {why}"));
            } else {
                self.errors
                    .push(format!("its ports are closed until label {name}{place} is corrected: {why}"));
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
            _ => return Err(Invalid(KNOWN.into())),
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

/// What both allow.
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

    /// Each is `NAME=VALUE` pairs between semicolons.
    fn wishes(defaults: &str, own: &str, of_containers: &str) -> Wishes {
        let labels = |text: &str| {
            let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
            ours(pairs.map(|(name, value)| (name.into(), value.into())).collect())
        };
        let (name, created, ports, host_ports, addresses) = Default::default();
        let (container_labels, defaults) = (labels(of_containers), labels(defaults));
        Wishes::new(
            &defaults,
            &ServiceRecord {
                name,
                created,
                labels: labels(own),
                container_labels,
                ports,
                host_ports,
                addresses,
            },
        )
    }

    #[test]
    fn a_service_overrides_the_cluster_and_a_bad_label_spoils_no_other() {
        let defaults = "selvedge.client-ip=preserve;selvedge.affinity=1h;selvedge.outside=local;selvedge.source-ranges=x";
        let wishes = wishes(
            defaults,
            "selvedge.affinity=None;selvedge.inside=near;selvedge.clientip=x;selvedge.source-ranges=all",
            "",
        );
        assert!(wishes.preserves && wishes.affinity.is_none() && wishes.outside == Locality::Local);
        assert_eq!((wishes.errors.len(), wishes.access), (2, Access::default()));
    }

    #[test]
    fn a_mistake_that_may_be_a_restriction_closes_the_ports_wherever_it_stands() {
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
            for wishes in [wishes(label, "", ""), wishes("", label, ""), wishes("", "", label)] {
                assert!(wishes.access.is_closed && wishes.errors.len() == 1, "{label}");
            }
        }
        let others = wishes("", "traefik.http.routers.selvedge.rule=x;address=y", "selvedge.weight=3");
        assert_eq!((others.errors.len(), others.access), (1, Access::default()));
    }

    #[test]
    fn a_container_label_can_only_tighten() {
        let sources = |own, misplaced| {
            let wishes = wishes("selvedge.source-ranges=192.0.2.0/24", own, misplaced);
            Vec::from_iter(wishes.access.sources.unwrap().iter().map(Subnet::to_string))
        };
        assert_eq!(sources("", "selvedge.source-ranges=all"), ["192.0.2.0/24"]);
        assert_eq!(sources("", "selvedge.source-ranges=192.0.2.0/25, 10.0.0.0/8"), ["192.0.2.0/25"]);
        assert_eq!(
            sources("selvedge.source-ranges=10.0.0.0/8", "selvedge.source-ranges=10.1.0.0/16"),
            ["10.1.0.0/16"]
        );
    }
}
