//! `selvedge get policies`.

use std::collections::HashMap;

use anyhow::Result;
use selvedge_api::PolicySummary;
use selvedge_model::{AllowLists, PolicyName};
use selvedge_protocol::call::View;

use super::Args;
use crate::output::table;

/// The lists of services, and those in containers' labels.
pub fn of_allow_lists(view: &View) -> Vec<PolicySummary> {
    let of_services = view.services.iter().map(|(name, spec)| ("service", name.as_str(), spec.allow_lists()));
    let workloads = view.workloads.iter().map(|(.., record)| &record.workload);
    let of_labels = workloads.map(|workload| ("workload", workload.name.as_str(), workload.allowed.clone()));
    let summary = |(kind, name, AllowLists { from, to }): (_, &str, _)| {
        let [ingress, egress] =
            [from, to].map(|list| Some(list?.iter().map(|peer| format!("allow {peer}")).collect()));
        PolicySummary {
            name: PolicyName::new(format!("{kind} {name}")),
            selects: name.into(),
            ingress,
            egress,
        }
    };
    of_services.chain(of_labels).filter(|(.., lists)| lists.restricts()).map(summary).collect()
}

/// A policy can be named with or without its kind.
pub fn show(args: &Args, mut policies: Vec<PolicySummary>) -> Result<()> {
    if let Some(wanted) = &args.name {
        policies.retain(|policy| {
            policy.name.as_str() == wanted || policy.name.as_str().ends_with(&format!(" {wanted}"))
        });
    }
    args.check_found("policy", policies.len())?;
    policies.sort_by(|one, other| one.name.cmp(&other.name));
    let cell = |rules: &Option<Vec<String>>| match rules.as_deref() {
        None => "-".into(),
        Some([]) => "allow nobody".into(),
        Some(rules) => rules.join("\n"),
    };
    let row = |policy: &PolicySummary| {
        vec![policy.name.to_string(), policy.selects.clone(), cell(&policy.ingress), cell(&policy.egress)]
    };
    let text = || Ok(table(["NAME", "SELECTS", "INGRESS", "EGRESS"], policies.iter().map(row)));
    args.output.show(&HashMap::from([("policies", &policies)]), text)
}
