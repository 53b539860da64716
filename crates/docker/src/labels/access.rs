//! Reads whom a container's labels allow, and which services the container counts among in other allow lists.
//!
//! These labels can only restrict the container that has them, so they apply even if they come from its image, if the
//! container is a one-off, or if its other labels are invalid.

use selvedge_model::{AllowLists, AllowedPeer, PeerName, ServiceName, limits, words::quoted};

use super::{
    HARMLESS_KEYS, Labels, PREFIX, compose, parse_list, resembled_key, selvedge_labels, service_name,
};

pub(super) const KEYS: [&str; 2] = ["allow-from", "allow-to"];
/// The value that allows nobody. A blank value is more likely an unset variable.
const NOBODY: &str = "none";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    /// The services that the labels name, and the container's Compose service. Sorted.
    pub services: Vec<ServiceName>,
    pub allowed: AllowLists,
    /// Why `allowed` is closed in a direction in which the labels may have meant something else.
    pub error: Option<String>,
}

pub fn access(labels: &Labels, image: &Labels) -> Access {
    let compose = compose(labels, image);
    let project = compose.as_ref().map(|compose| compose.project.as_str());
    let own = selvedge_labels(labels, image);

    let mut names = Vec::from_iter(compose.as_ref().and_then(|compose| compose.service).map(String::from));
    for (_, value) in own.iter().filter(|(key, _)| is_near(key, "service")) {
        names.extend(parse_list::<String>(value).unwrap_or_default());
    }
    let mut services =
        Vec::from_iter(names.iter().filter_map(|name| service_name(&name.to_lowercase(), project).ok()));
    services.sort();
    services.dedup();

    let mut error = None;
    let [from, to] = KEYS.map(|key| {
        let key = format!("{PREFIX}{key}");
        let peers = parse_peers(labels.get(&key)?, project).unwrap_or_else(|reason| {
            error = Some(format!("label {key:?}: {reason}; until it is corrected, it allows nobody"));
            Vec::new()
        });
        Some(peers)
    });
    let mut allowed = AllowLists { from, to };

    let unknown = own.iter().find(|(key, _)| is_unrecognizable(key)).map(|(key, _)| format!("{PREFIX}{key}"));
    let misspelt = labels.keys().find(|key| is_misspelt_list(key, !own.is_empty())).cloned();
    if let Some(key) = misspelt.or(unknown) {
        allowed = AllowLists { from: Some(Vec::new()), to: Some(Vec::new()) };
        error = Some(format!(
            "label {}: there is no such label; it may mean \"selvedge.allow-from\" or \"selvedge.allow-to\", \
             so the container is closed in both directions",
            quoted(&key)
        ));
    }
    Access { services, allowed, error }
}

fn parse_peers(text: &str, project: Option<&str>) -> Result<Vec<AllowedPeer>, String> {
    match text.trim() {
        "" => return Err(format!("it is empty; remove it to allow all, or write {NOBODY:?}")),
        NOBODY => return Ok(Vec::new()),
        _ => {}
    }
    let mut peers: Vec<AllowedPeer> = parse_list(text)?;
    let limit = limits::ALLOWED_PEERS_PER_LABEL;
    if peers.len() > limit {
        return Err(format!("it has {} items, and the limit is {limit}; use a services file", peers.len()));
    }
    for peer in &mut peers {
        if let PeerName::Service(name) = &mut peer.name {
            *name = service_name(name.as_str(), project)?;
        }
        // The list is stored as text, and a name without its final dot may read as something else.
        if peer.to_string().parse().as_ref() != Ok(peer) {
            return Err(format!("peer {} is ambiguous", quoted(&peer.to_string())));
        }
    }
    Ok(peers)
}

fn is_near(key: &str, known: &str) -> bool {
    key.len() <= 64 && strsim::damerau_levenshtein(&key.to_lowercase(), known) <= 2
}

/// Whether a key with the prefix is neither a known one nor a misspelling of one.
fn is_unrecognizable(key: &str) -> bool {
    !KEYS.contains(&key)
        && !HARMLESS_KEYS.iter().any(|known| is_near(key, known))
        && resembled_key(&format!("{PREFIX}{key}")).is_none()
}

/// Without the prefix, a key may be another program's, so it counts only beside other `selvedge.*` labels.
fn is_misspelt_list(key: &str, has_own_labels: bool) -> bool {
    if key.len() > 64 || key.strip_prefix(PREFIX).is_some_and(|key| KEYS.contains(&key)) {
        return false;
    }
    let letters: String = key.to_lowercase().chars().filter(char::is_ascii_alphabetic).collect();
    ["allowfrom", "allowto"].into_iter().any(|word| {
        let full = format!("selvedge{word}");
        letters.ends_with(&full)
            || strsim::damerau_levenshtein(&letters, &full) <= 3
            || (has_own_labels && letters == word)
    })
}

#[cfg(test)]
mod tests {
    use selvedge_model::words::some;

    use super::{
        super::{restrictions, role, tests::labels},
        *,
    };

    /// `SERVICES from LIST to LIST`, where `*` is no restriction.
    fn shown(own: &str, image: &str) -> String {
        let Access { services, allowed, .. } = access(&labels(&format!("{image};{own}")), &labels(image));
        let [from, to] = [allowed.from, allowed.to].map(|list| list.map_or("*".into(), some));
        format!("{} from [{from}] to [{to}]", some(services))
    }

    #[test]
    fn names_are_relative_to_the_project() {
        assert_eq!(
            shown("c.project=shop;c.service=db;s.allow-from=web:5432, edge.,project:ops;s.allow-to=none", ""),
            "db.shop from [web.shop:5432, edge, project:ops] to []"
        );
    }

    #[test]
    fn a_list_holds_wherever_it_comes_from() {
        assert_eq!(shown("", "s.allow-to=none"), " from [*] to []");
        assert_eq!(shown("s.service=db;s.weight=x;s.allow-from=web", ""), "db from [web] to [*]");
        assert_eq!(
            shown("c.project=shop;c.service=web;c.oneoff=True;s.allow-to=db", ""),
            "web.shop from [*] to [db.shop]"
        );
        assert_eq!(shown("", "s.service=web;s.nonsense=1"), " from [*] to [*]");
    }

    #[test]
    fn a_mistake_closes_the_container_and_is_reported() {
        let too_long = format!("s.allow-to={}", "a,".repeat(257));
        for (text, expected) in [
            ("s.allow-from=", "from [] to [*]"),
            ("s.allow-from=web,10.0.0.0/33", "from [] to [*]"),
            ("s.allow-to=project.:80", "from [*] to []"),
            (&too_long, "from [*] to []"),
            ("s.allow_from=web", "from [] to []"),
            ("selvege.allow-to=web", "from [] to []"),
            ("io.selvedge.allow-from=web", "from [] to []"),
            ("s.weight=1;allow-from=web", "from [] to []"),
            ("s.egress=none", "from [] to []"),
            ("s.wieght=2", "from [*] to [*]"),
            ("s.source-range=10.0.0.0/8", "from [*] to [*]"),
        ] {
            assert_eq!(shown(text, "").trim(), expected, "{text}");
            assert!(role(&labels(text), &Labels::new()).is_err(), "{text}");
        }
        assert_eq!(shown("s.servce=DB", ""), "db from [*] to [*]");
        assert_eq!(shown("allow-from=x;service.allow-to=y", ""), " from [*] to [*]");
    }

    #[test]
    fn a_list_needs_no_service_and_leaves_other_containers_alone() {
        assert_eq!(role(&labels("s.allow-to=none"), &Labels::new()), Ok(None));
        assert_eq!(restrictions(&labels("s.service=db;s.allow-from=Web"), &Labels::new()), []);
    }
}
