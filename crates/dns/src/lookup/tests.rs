use selvedge_model::{NodeName, ServiceName, ServiceSpec, WorkloadId};

use super::*;
use crate::directory::Member;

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
    View { directory, host_domains: &[], project }
}

#[track_caller]
fn assert_finds(view: View<'_>, name: &str, numbers: &[u8]) {
    let found = match view.targets(name).next() {
        None => Vec::new(),
        Some(Target::Name(name)) => view.directory.addresses(&name),
        Some(Target::Tasks(name)) => view.directory.backends(&name).iter().map(|task| task.address).collect(),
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
