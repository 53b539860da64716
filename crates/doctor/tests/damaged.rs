//! Output as it arrives in a chat, a mail or a ticket. It gives the finding of the clean text, or names the damage.

use selvedge_doctor::{Report, Text, examine};

fn saved(marks: &[(u16, u32)]) -> String {
    let rule = |&(port, mark): &(u16, u32)| {
        format!("-A PREROUTING -p tcp -m tcp --dport {port} -j MARK --set-xmark {mark:#x}/0xffffffff\n")
    };
    format!("*mangle\n:PREROUTING ACCEPT [0:0]\n{}COMMIT\n", String::from_iter(marks.iter().map(rule)))
}

fn listed(marks: &[(u16, u32)]) -> String {
    let rule = |&(port, mark): &(u16, u32)| {
        format!(
            "   12   720 MARK       tcp  --  *      *       0.0.0.0/0            0.0.0.0/0            tcp dpt:{port} MARK set {mark:#x}\n"
        )
    };
    let services = marks.iter().map(|(_, mark)| {
        format!("FWM  {mark} rr\n  -> 10.0.7.{}:0                  Masq    1      0          0\n", mark % 250)
    });
    format!(
        "Chain PREROUTING (policy ACCEPT 0 packets, 0 bytes)\n{}IP Virtual Server version 1.2.1 (size=4096)\n{}",
        String::from_iter(marks.iter().map(rule)),
        String::from_iter(services)
    )
}

fn translated(marks: &[(u16, u32)]) -> String {
    let rule = |&(port, mark): &(u16, u32)| {
        format!(
            "-A DOCKER ! -i docker0 -p tcp -m tcp --dport {port} -j DNAT --to-destination 172.17.0.{}:80\n",
            100 + mark % 100
        )
    };
    marks.iter().map(rule).collect()
}

fn each_line(text: &str, change: impl Fn(usize, &str) -> String) -> String {
    text.lines().enumerate().map(|(index, line)| change(index + 1, line) + "\n").collect()
}

fn word_wrapped(line: &str, width: usize) -> String {
    let mut lines = vec![String::new()];
    for word in line.split_inclusive(' ') {
        if lines.last().is_some_and(|last| last.len() + word.trim_end().len() > width) {
            lines.push(String::new());
        }
        lines.last_mut().unwrap().push_str(word);
    }
    Vec::from_iter(lines.iter().map(|line| line.trim_end())).join("\n")
}

fn report(text: &str) -> Report {
    examine(&[Text::new("paste", "", text.as_bytes())])
}

fn subjects(report: &Report) -> Vec<&str> {
    report.findings.iter().filter_map(|finding| finding.summary.split(';').next()).collect()
}

/// The healthy text and the faulty one, in each format.
fn samples() -> impl Iterator<Item = [String; 2]> {
    let marks = [(9000, 0x10a), (9001, 0x10b), (9001, 0x10c)];
    [saved, listed, translated].into_iter().map(move |format| [format(&marks[..2]), format(&marks)])
}

#[test]
fn what_can_be_undone_changes_no_result() {
    let forms: [fn(&str) -> String; 6] = [
        |text| text.replace("--", "–"),
        |text| text.replace("--", "—").replace(" -", " –"),
        |text| each_line(text, |number, line| format!("{number:6}\t{line}")),
        |text| each_line(text, |_, line| format!("2031-05-06T07:08:09.123Z {line}")),
        |text| each_line(text, |_, line| format!("2031-05-06 07:08:09 {line}")),
        |text| each_line(text, |_, line| word_wrapped(line, 64)),
    ];
    for text in samples().flatten() {
        let clean = report(&text);
        for text in forms.map(|form| form(&text)) {
            let report = report(&text);
            assert_eq!((subjects(&report), &report.checked), (subjects(&clean), &clean.checked), "{text}");
            assert!(report.skipped.is_empty(), "{:?}\n{text}", report.skipped);
        }
    }
}

#[test]
fn no_cut_and_no_wrap_hides_a_fault_or_invents_one() {
    type Form = fn(&str, usize) -> String;
    let forms: [Form; 3] = [
        |line, width| line.chars().take(width).collect(),
        |line, width| Vec::from_iter(line.as_bytes().chunks(width).map(String::from_utf8_lossy)).join("\n"),
        word_wrapped,
    ];
    for [healthy, faulty] in samples() {
        let expected = report(&faulty);
        assert_eq!(expected.findings.len(), 1);
        for (width, form) in (40..130).flat_map(|width| forms.map(|form| (width, form))) {
            let [healthy, faulty] =
                [&healthy, &faulty].map(|text| each_line(text, |_, line| form(line, width)));
            assert!(report(&healthy).findings.is_empty(), "{healthy}");
            let report = report(&faulty);
            let is_found = report.findings.len() == 1 && report.findings[0].rule == expected.findings[0].rule;
            let is_named =
                report.findings.is_empty() && report.skipped.iter().any(|line| line.starts_with("paste:"));
            assert!(is_found || is_named, "{report:#?}\n{faulty}");
        }
    }
}

#[test]
fn the_damage_is_named() {
    let text = listed(&[(9000, 0x10a), (9001, 0x10b)]);
    let inspected =
        "[{\n\"Name\": \"ingress\",\n\"EndpointID\": \"0a1b2c\n\"IPv4Address\": \"10.0.0.2/24\"\n}]\n";
    for (text, expected) in [
        (
            each_line(&text, |_, line| line.chars().take(80).collect()),
            "paste:2 and 1 other line: the text seems cut off or wrapped at column 80",
        ),
        (text.replace('\n', " "), "paste:1: the line breaks are lost"),
        (format!("{{\"stdout\": {text:?}}}"), "paste:1: the line breaks are escaped"),
        (text.replace('>', "&gt;"), "paste:6 and 1 other line: there are HTML escapes"),
        (saved(&[(9000, 0x10a)]).replace("COMMIT", ""), "paste:1: the table that begins here has no end"),
        (inspected.into(), "paste:3: only part of a line is there"),
        (
            "tcp dport 80 counter packets 0 bytes 0 xt target \"DNAT\"".into(),
            "paste:1: nft does not show the target",
        ),
        (" \n".into(), "paste is empty"),
        ("Nothing works.\n".into(), "paste has no supported output"),
    ] {
        let report = report(&text);
        assert!(report.findings.is_empty() && report.skipped[0].starts_with(expected), "{report:#?}\n{text}");
    }
    let files = [("good", text.as_bytes()), ("lost", b"")].map(|(name, bytes)| Text::new(name, "", bytes));
    assert_eq!(examine(&files).skipped, ["lost is empty"]);
}
