use selvedge_model::{Membership, NetworkName, NodeName, ServiceName, ServiceSpec, WorkloadId};

use super::*;
use crate::directory::{Directory, Member};

/// Each container is `name[/project][:service]`, and the first has the address 10.32.0.1.
fn directory(containers: &[&str]) -> Directory {
    let mut directory = Directory::default();
    for (text, number) in containers.iter().zip(1..) {
        let (rest, service) = text.split_once(':').map_or((*text, None), |(rest, name)| (rest, Some(name)));
        let (name, project) = rest.split_once('/').map_or((rest, None), |(name, last)| (name, Some(last)));
        let workload = Workload {
            name: project.map_or(name.into(), |project| format!("{project}-{number}")),
            aliases: Vec::from_iter(project.map(|project| format!("{name}.{project}"))),
            project: project.map(Into::into),
            services: Vec::from_iter(service.map(ServiceName::new)),
            addresses: vec![address(number)],
            ..Workload::default()
        };
        let member = Member { workload, is_drained: false, is_awaited: false };
        directory.set_member(&NodeName::new("node"), &WorkloadId::new(number.to_string()), Some(member));
    }
    directory
}

fn address(number: u8) -> IpAddr {
    [10, 32, 0, number].into()
}

fn view<'a>(directory: &'a Directory, project: Option<&'a str>) -> View<'a> {
    View { directory, host_domains: &[], project, networks: None }
}

#[track_caller]
fn assert_finds(view: View<'_>, name: &str, numbers: &[u8]) {
    let found = match view.targets(name).next() {
        None => Vec::new(),
        Some(Target::Name(name)) => view.addresses(&name),
        Some(Target::Tasks(name)) => view.backends(&name).iter().map(|task| task.address).collect(),
    };
    assert_eq!(found, Vec::from_iter(numbers.iter().copied().map(address)), "{name}");
}

fn explanation(directory: &Directory, number: u8) -> String {
    view(directory, None).withheld(&directory.member_at(address(number)).unwrap().workload).concat()
}

#[test]
fn no_kind_of_container_name_hides_an_outside_one() {
    for name in ["example.com", "quay.io", "api.example.shop", "localhost", "nas.lan", "ip-10-32-0-9"] {
        for container in [name.to_owned(), format!("some:{name}"), format!("{name}/blog")] {
            let directory = directory(&[&container]);
            for project in [None, Some("blog")] {
                assert_finds(view(&directory, project), name, &[]);
                assert_finds(view(&directory, project), &format!("tasks.{name}"), &[]);
            }
            let is_harmless = container == "localhost/blog" || container == "ip-10-32-0-9/blog";
            assert!(is_harmless || explanation(&directory, 1).contains("could hide"), "{container}");
        }
    }
    assert_finds(view(&directory(&["com"]), None), "tasks.com", &[]);
}

#[test]
fn a_name_exists_while_the_client_can_resolve_one_beneath_it() {
    let mut directory = directory(&["db/shop", "api.v2/shop", "www.example.com"]);
    let exists = |directory: &Directory, project, name| view(directory, project).has_names_beneath(name);
    assert!(exists(&directory, None, "shop") && exists(&directory, Some("shop"), "v2.shop"));
    assert!(!exists(&directory, None, "v2.shop"), "api.v2.shop is withheld outside its project");
    assert!(exists(&directory, Some("shop"), "v2") && !exists(&directory, None, "v2"));
    assert!(!exists(&directory, None, "hop") && !exists(&directory, None, "example.com"));
    directory.retain(&Default::default(), |_, id| id.as_str() == "1");
    assert!(exists(&directory, None, "shop") && !exists(&directory, Some("shop"), "v2.shop"));
}

#[test]
fn only_the_administrator_can_give_a_service_an_outside_name() {
    let mut directory = Directory::default();
    let name = ServiceName::new("example.com");
    let spec = ServiceSpec { addresses: vec![address(80)], ..ServiceSpec::default() };
    for (by_labels, numbers, pointer) in [(true, &[][..], "ip-10-32-0-80"), (false, &[80], "example.com")] {
        directory.set_service(&name, Some(&spec), by_labels);
        assert_finds(view(&directory, None), "example.com", numbers);
        assert_eq!(view(&directory, None).name_at(address(80)).unwrap(), pointer);
    }
}

#[test]
fn a_project_named_like_a_top_level_domain_keeps_its_names_to_itself() {
    let directory = directory(&["example/com", "db/shop", "stranger:github.com", "web.v1.2"]);
    for project in [None, Some("shop")] {
        assert_finds(view(&directory, project), "example.com", &[]);
        assert_finds(view(&directory, project), "db.shop", &[2]);
        assert_finds(view(&directory, project), "tasks.db.shop", &[2]);
        assert_finds(view(&directory, project), "web.v1.2", &[4]);
    }
    for name in ["example", "example.com", "tasks.example"] {
        assert_finds(view(&directory, Some("com")), name, &[1]);
    }
    assert_finds(view(&directory, Some("com")), "github.com", &[]);
    assert!(explanation(&directory, 1).contains("outside its own project"));
    assert_eq!(explanation(&directory, 2), "");
    assert_finds(View { host_domains: &["shop".into()], ..view(&directory, None) }, "db.shop", &[]);
}

#[test]
fn a_container_does_not_answer_for_a_service_or_another_project() {
    let directory = directory(&[
        "db-1:db",
        "db",
        "tasks.db",
        "other:tasks.db",
        "web/shop",
        "web.shop",
        "db-1.shop",
        "tasks/shop",
    ]);
    for project in [None, Some("shop")] {
        for (name, number) in [("db", 1), ("tasks.db", 1), ("db-1", 1), ("web.shop", 5), ("tasks.shop", 8)] {
            assert_finds(view(&directory, project), name, &[number]);
        }
    }
    for (number, words) in [(2, "a service"), (3, "backends of"), (4, "backends of"), (6, "project \"shop\"")]
    {
        assert!(explanation(&directory, number).contains(words), "{number}");
    }
    assert_eq!(view(&directory, None).name_at(address(3)).unwrap(), "ip-10-32-0-3");
}

/// Attaches a container `PROJECT-SERVICE-1` to each network, with consecutive addresses from `first`.
fn compose(directory: &mut Directory, first: u8, project: &str, service: &str, networks: &[&str]) {
    let membership = |name: &&str| Membership { name: NetworkName::new(*name), is_internal: false };
    let full = format!("{service}.{project}");
    for (network, number) in networks.iter().zip(first..) {
        let workload = Workload {
            name: format!("{project}-{service}-1"),
            aliases: vec![full.clone(), format!("on-{network}.{project}")],
            project: Some(project.into()),
            services: Vec::from_iter((number == first).then(|| ServiceName::new(full.as_str()))),
            counts_as: Vec::from_iter((number != first).then(|| ServiceName::new(full.as_str()))),
            addresses: vec![address(number)],
            network: membership(network),
            other_networks: networks.iter().filter(|other| *other != network).map(membership).collect(),
            ..Workload::default()
        };
        set(directory, number, Some(workload));
    }
}

fn set(directory: &mut Directory, number: u8, workload: Option<Workload>) {
    let member = workload.map(|workload| Member { workload, is_drained: false, is_awaited: false });
    directory.set_member(&NodeName::new("node"), &WorkloadId::new(number.to_string()), member);
}

fn change(directory: &mut Directory, number: u8, change: impl FnOnce(&mut Workload)) {
    let mut workload = directory.member_at(address(number)).unwrap().workload.clone();
    change(&mut workload);
    set(directory, number, Some(workload));
}

fn seen_by<T>(directory: &Directory, client: u8, look: impl FnOnce(View<'_>) -> T) -> T {
    let workload = &directory.member_at(address(client)).unwrap().workload;
    look(View { networks: Some(&workload.networks()), ..view(directory, workload.project.as_deref()) })
}

#[track_caller]
fn assert_sees(directory: &Directory, client: u8, expected: &[(&str, &[u8])]) {
    for (name, numbers) in expected {
        seen_by(directory, client, |view| assert_finds(view, name, numbers));
    }
}

#[test]
fn a_name_resolves_only_on_a_shared_network_and_to_the_address_there() {
    let mut directory = Directory::default();
    compose(&mut directory, 1, "shop", "proxy", &["front"]);
    compose(&mut directory, 2, "shop", "app", &["front", "back"]);
    compose(&mut directory, 4, "shop", "db", &["back"]);
    for name in ["app", "app.shop", "tasks.app", "shop-app-1"] {
        assert_sees(&directory, 1, &[(name, &[2])]);
        assert_sees(&directory, 4, &[(name, &[3])]);
        assert_sees(&directory, 3, &[(name, &[2])]);
    }
    for name in ["db", "db.shop", "tasks.db", "tasks.db.shop", "shop-db-1", "db.back"] {
        assert_sees(&directory, 1, &[(name, &[])]);
        assert_sees(&directory, 2, &[(name, &[4])]);
    }
    assert_sees(&directory, 1, &[("on-back", &[]), ("on-front", &[1, 2])]);
    assert!(seen_by(&directory, 1, |view| view.is_hidden("db") && view.is_hidden("db.shop")));
    assert_eq!(seen_by(&directory, 1, |view| view.name_at(address(4))), None);
    assert_eq!(seen_by(&directory, 2, |view| view.name_at(address(4))).unwrap(), "shop-db-1");
    assert_finds(view(&directory, None), "db.shop", &[4]);
    assert_eq!([1, 2, 3, 4].map(|number| explanation(&directory, number)).concat(), "");

    let spec = ServiceSpec { addresses: vec![address(80)], ..ServiceSpec::default() };
    directory.set_service(&ServiceName::new("db.shop"), Some(&spec), true);
    assert_sees(&directory, 1, &[("db", &[]), ("db.shop", &[])]);
    assert_sees(&directory, 2, &[("db", &[80])]);
    assert_eq!(seen_by(&directory, 1, |view| view.name_at(address(80))), None);
    directory.set_service(&ServiceName::new("mail"), Some(&spec), false);
    assert_sees(&directory, 1, &[("mail", &[80])]);
}

#[test]
fn a_short_name_reaches_another_project_only_on_a_named_network_and_never_in_place_of_its_own() {
    for (network, cache) in [("selvedge", &[][..]), ("shared", &[4])] {
        let mut directory = Directory::default();
        compose(&mut directory, 1, "blog", "web", &[network]);
        compose(&mut directory, 2, "blog", "db", &[network]);
        compose(&mut directory, 3, "shop", "db", &[network]);
        compose(&mut directory, 4, "shop", "cache", &[network]);
        assert_sees(&directory, 1, &[("db", &[2]), ("db.shop", &[3]), ("cache", cache)]);
        set(&mut directory, 2, None);
        assert_sees(&directory, 1, &[("db", &[]), ("tasks.db", &[]), ("db.shop", &[3])]);
        for (number, name) in [(3, "db"), (4, "cache")] {
            change(&mut directory, number, |workload| workload.name = name.into());
        }
        assert_sees(&directory, 1, &[("db", &[]), ("cache", cache), ("cache.shop", &[4])]);
    }
}

#[test]
fn an_alias_may_be_an_external_name_only_on_a_named_network() {
    for (network, numbers) in [("selvedge", &[][..]), ("front", &[2])] {
        let mut directory = Directory::default();
        compose(&mut directory, 1, "shop", "web", &[network]);
        compose(&mut directory, 2, "shop", "api.example.com", &[network]);
        compose(&mut directory, 3, "shop", "localhost", &[network]);
        compose(&mut directory, 4, "blog", "web", &["other"]);
        assert_sees(&directory, 1, &[("api.example.com", numbers), ("localhost", &[])]);
        assert_sees(&directory, 4, &[("api.example.com", &[])]);
        assert!(!seen_by(&directory, 4, |view| view.is_hidden("api.example.com")));
        assert_eq!(explanation(&directory, 2).is_empty(), !numbers.is_empty());
    }
}
