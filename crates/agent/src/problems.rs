//! Bounds the list of problems that a node logs and reports.

use selvedge_model::{NodeName, Problem};

const MAX_PER_SUBJECT: usize = 8;

/// Keeps a few problems of each subject, up to a total. Beyond the total, one more problem of the node says so, with the
/// worst severity that was left out, so that `--wait` cannot take the gap for success. `problems` must be sorted.
pub fn truncate_problems<'a>(
    problems: impl IntoIterator<Item = &'a Problem>,
    node: &NodeName,
) -> Vec<Problem> {
    let problems = Vec::from_iter(problems);
    let subjects = problems.chunk_by(|a, b| (a.severity, &a.subject) == (b.severity, &b.subject));
    let mut chosen = subjects.flat_map(|same| same.iter().copied().take(MAX_PER_SUBJECT));
    let mut shown: Vec<_> = chosen.by_ref().take(Problem::MAX_LISTED).cloned().collect();
    if let Some(worst) = chosen.next() {
        shown.push(Problem::overflow(node, worst.severity));
    }
    shown
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use selvedge_model::{ServiceName, Severity, Subject};

    use super::*;

    #[test]
    fn no_flood_of_problems_hides_an_error() {
        let node = NodeName::new("n");
        let error = |service: String, port: u32| {
            Problem::error(Subject::Service(ServiceName::new(service)), port.to_string())
        };
        let last = error("z".into(), 0);

        let one_service: BTreeSet<_> =
            (0..5000).map(|port| error("a".into(), port)).chain([last.clone()]).collect();
        assert_eq!(truncate_problems(&one_service, &node).pop(), Some(last.clone()));

        let many: BTreeSet<_> =
            (0..5000).map(|number| error(format!("a{number}"), 0)).chain([last]).collect();
        let rest = truncate_problems(&many, &node).pop().unwrap();
        assert_eq!((rest.severity, rest.subject), (Severity::Error, Subject::Node(node)));
    }
}
