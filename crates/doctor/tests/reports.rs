//! Output as people put it into bug reports. Each file in `reports/` begins with a line that has the expected result.

use std::fs;

use selvedge_doctor::{Text, examine};

#[test]
fn each_report_gets_its_result() {
    let files = Vec::from_iter(fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reports")).unwrap());
    assert!(!files.is_empty());
    let mut wrong = Vec::new();
    for path in files.into_iter().map(|file| file.unwrap().path()) {
        let content = fs::read_to_string(&path).unwrap();
        let (expected, paste) = content.split_once('\n').unwrap();
        let report = examine(&[Text::new("paste", "", paste.as_bytes())]);
        let is_right = match (&report.findings[..], &report.skipped[..]) {
            ([finding], []) => finding.summary == expected,
            ([], [reason]) => {
                expected.strip_prefix("unknown: ").is_some_and(|start| reason.starts_with(start))
            }
            ([], []) => expected == "healthy" && !report.checked.is_empty() && report.unread.is_empty(),
            _ => false,
        };
        wrong.extend((!is_right).then(|| format!("{}: {report:?}", path.display())));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
