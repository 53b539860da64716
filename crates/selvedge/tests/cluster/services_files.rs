//! Services files as people write them, against a real server.

use std::fs;

use anyhow::Result;
use serde_json::json;

use crate::{
    Test, TestEnv,
    bed::{Bed, PLAIN, Setup, fails_with},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_bad_file_names_its_line_and_changes_nothing,
        all_encodings_and_syntaxes_are_equivalent,
        what_get_prints_can_be_applied_again,
        a_dry_run_shows_the_difference_and_changes_nothing,
        services_can_swap_their_ports,
    ]
}

const SERVER_ONLY: Setup = Setup { nodes: 0, ..PLAIN };

fn apply(bed: &Bed, content: impl AsRef<[u8]>) -> Result<String> {
    let file = bed.server.path("shop.yaml");
    fs::write(&file, content)?;
    bed.server.selvedge(["apply".as_ref(), "-f".as_ref(), file.as_os_str()], b"")
}

fn a_bad_file_names_its_line_and_changes_nothing(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, SERVER_ONLY)?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let before = bed.selvedge("status -o json")?;
    // Lines 1 to 4 are the same for all.
    let head = "services:\n  fine:\n    ports: [\"9:9\"]\n  bad:\n";
    for (rest, expected) in [
        ("    prots: [80]", "5: unknown key \"prots\"; did you mean \"ports\"?"),
        (
            "    ports:\n    - target: 80\n      publish: 81",
            "7: unknown key \"publish\"; did you mean \"published\"?",
        ),
        ("    ports: [80]\n    outside: locl", "6: unknown value \"locl\"; did you mean \"local\"?"),
        (
            "    ports:\n    - 81:81\n    - 8000:80",
            "7: service \"bad\": port 8000/tcp is already published by service \"web\"",
        ),
        (
            "    ports:\n    - 1-10:80",
            "6: service \"bad\": port 9/tcp is already published by service \"fine\"",
        ),
        (
            "    ports:\n    - 80\n    - 9002-9000:80",
            "7: port \"9002-9000:80\": the range 9002-9000 runs backwards",
        ),
        ("    ports:\n    - 80\n    - 70000", "7: port \"70000\": \"70000\" is not a port from 1 to 65535"),
        (
            "    ports: [\"7470:80\"]",
            "5: service \"bad\": port 7470/tcp cannot be published: Selvedge's server uses it",
        ),
        (
            "    ports: [\"4789:80/udp\"]",
            "5: service \"bad\": port 4789/udp cannot be published: Selvedge's overlay uses it",
        ),
        (
            "    ports: [80]\n    source_ranges:\n    - 10.0.0.0/33",
            "7: \"10.0.0.0/33\" is not an address range",
        ),
        ("    ports: [80]\n    source_ranges:", "6: source_ranges is empty"),
        (
            "    ports: [80]\n    backends:\n    - 192.0.2.1\n    - 192.0.2.1",
            "8: service \"bad\": backend 192.0.2.1 is listed twice",
        ),
        (
            "    ports: [80]\n    backends:\n    - db.example",
            "7: backend \"db.example\" is not an IP address",
        ),
        (
            "    ports: [80]\n    addresses: [10.48.0.2]",
            "6: service \"bad\": address 10.48.0.2 belongs to service \"web\"",
        ),
        ("    ports: [80]\n    affinity: soon", "6: affinity \"soon\" is not a time"),
        (
            "    ports: [\"[::1]:80:80\"]",
            "5: service \"bad\": port \"[::1]:80:80/tcp\": the kernel cannot forward from ::1",
        ),
        (
            "    ports: [80]\n    backends: [{address: 192.0.2.1, node: A}]",
            "6: service \"bad\": node name \"A\"",
        ),
        ("    ports: 80", "5: expected a list here"),
        ("    - 80", "5: expected keys with values here"),
        (
            "    ports: [80]\n    backends: [{address: 192.0.2.1, weight: 1.5}]",
            "6: weight \"1.5\" is not a whole number",
        ),
        (
            "    ports: [80]\n    inside:\u{a0}local",
            "6: simple key expected ':' (line 6 has a no-break space)",
        ),
        ("", "4: service \"bad\": it has no ports"),
        ("    ports: [80]\n  Web: {ports: [80]}", "6: service name \"Web\" contains 'W'"),
        (
            "    ports: [80]\n---\nservices:\n  bad: {ports: [81]}",
            "8: service \"bad\" is declared twice, first on line 4",
        ),
        ("    ports: [80]\n    ports: [81]", "6: duplicate"),
        ("    ports: [80]\n\tinside: local", "6: "),
    ] {
        fails_with(apply(&bed, format!("{head}{rest}\n")), &format!("shop.yaml:{expected}"))?;
    }
    fails_with(apply(&bed, b"services:\n  # caf\xe9\n"), "shop.yaml:2: this is not UTF-8 text")?;
    let unmarked = Vec::from_iter("services: {}".encode_utf16().flat_map(u16::to_le_bytes));
    fails_with(apply(&bed, unmarked), "UTF-16 without a byte-order mark")?;
    fails_with(apply(&bed, "# nothing\n"), "shop.yaml:1: the file is empty")?;
    fails_with(
        apply(&bed, "servces: {}"),
        "shop.yaml:1: unknown key \"servces\"; did you mean \"services\"?",
    )?;
    fails_with(
        apply(&bed, format!("{head}    ports: [80]\n{}", "#".repeat(64 << 20))),
        "shop.yaml is over the limit of 64 MiB",
    )?;
    fails_with(bed.selvedge("delete service web nonesuch"), "there is no service \"nonesuch\"")?;
    assert_eq!(bed.selvedge("status -o json")?, before);
    Ok(())
}

fn all_encodings_and_syntaxes_are_equivalent(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, SERVER_ONLY)?;
    let plain =
        "services:\n  dns:\n    ports: [\"53:53/udp\"]\n  mail:\n    ports: [\"25:25/tcp\", \"587\"]\n";
    apply(&bed, plain)?;
    assert_eq!(bed.get("services")?["services"]["mail"]["ports"], json!(["25:25/tcp", "587/tcp"]));

    let windows = plain.replace('\n', "\r\n");
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<_>>();
    let marked = format!("\u{feff}{windows}");
    for content in [
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        marked.into(),
        "services:\n  dns:\n    ports:\n      - 53:53/UDP\n  mail:\n    ports:\n      - 25:25\n      - 587/TCP".into(),
        "---\nservices: {dns: {ports: [53:53/udp]}}\n---\n# nothing\n---\nservices: {mail: {ports: [25:25, 587]}}\n...\n".into(),
        "services:\n dns: {ports: [{target: 53, published: \"53\", protocol: UDP}]}\n mail: {ports: [{target: 25, published: 25}, {target: 587}]}".into(),
        "{\n\t\"services\": {\n\t\t\"dns\":{\"ports\":[\"53:53\\/udp\"]},\n\t\t\"mail\": {\"ports\": [\"25:25\", 587]}\n\t}\n}".into(),
    ] {
        assert_eq!(apply(&bed, &content)?, "service dns unchanged\nservice mail unchanged\n", "{}", String::from_utf8_lossy(&content));
    }
    Ok(())
}

fn what_get_prints_can_be_applied_again(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { server: &["--ip-family", "dual"], ..SERVER_ONLY })?;
    apply(&bed, bed.selvedge("get services -o yaml")?)?;
    bed.apply(
        r#"{"no": {ports: [80]}, "1.0": {ports: ["25:25"], source_ranges: []}, "null": {ports: [80]},
            all: {ports: ["[2001:db8::1]:1-3:4-6/sctp", "0.0.0.0:53:53/udp"], inside: local, outside: local, affinity: 90,
                  source_ranges: ["::/0", 192.0.2.7], take_over_host_ports: true,
                  backends: ["[2001:db8::9]:99", "2001:db8::", {address: 192.0.2.1, node: n, weight: 3, state: draining}]}}"#,
    )?;
    let before = bed.get("services")?;
    for format in ["yaml", "json"] {
        let printed = bed.selvedge(&format!("get services -o {format}"))?;
        assert_eq!(apply(&bed, &printed)?.matches("unchanged").count(), 4, "{printed}");
        bed.selvedge("delete service no 1.0 null all")?;
        apply(&bed, &printed)?;
        assert_eq!(bed.get("services")?, before);
    }
    Ok(())
}

fn a_dry_run_shows_the_difference_and_changes_nothing(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, SERVER_ONLY)?;
    bed.apply(r#"{web: {ports: ["8000:80"]}, same: {ports: [80]}}"#)?;
    let before = bed.selvedge("status -o json")?;
    let shown = bed
        .apply_with(r#"{web: {ports: ["8001:80"]}, same: {ports: [80]}, new: {ports: [80]}}"#, "--dry-run")?;
    for line in [
        "service web would be changed",
        "-- 8000:80/tcp",
        "+- 8001:80/tcp",
        "service same unchanged",
        "service new would be created, at 10.48.0.4",
    ] {
        assert!(shown.lines().any(|shown| shown == line), "{line:?} is not in:\n{shown}");
    }
    fails_with(bed.apply_with(r#"new: {ports: ["8000:80"]}"#, "--dry-run"), "already published")?;
    assert_eq!(bed.selvedge("status -o json")?, before);
    Ok(())
}

fn services_can_swap_their_ports(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, SERVER_ONLY)?;
    bed.apply(r#"{a: {ports: ["1:80"]}, b: {ports: ["2:80"]}}"#)?;
    let address = bed.get("services")?["services"]["a"]["addresses"].take();
    bed.apply(r#"{a: {ports: ["2:80"]}, b: {ports: ["1:80"]}}"#)?;
    assert_eq!(bed.get("services")?["services"]["a"]["addresses"], address);
    fails_with(
        bed.apply(r#"{c: {ports: ["2:80"]}, a: {ports: ["2:81"]}}"#),
        "service \"c\": port 2/tcp is already published by service \"a\"",
    )
}
