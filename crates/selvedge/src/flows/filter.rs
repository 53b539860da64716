//! The flags that choose flows.

use std::time::{Duration, SystemTime};

use selvedge_api::flows::{Connection, End, Flow, Outcome};
use selvedge_model::Timestamp;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only flows with this workload, or a replica of this service or application, at either end
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// Only flows with either end in this Kubernetes namespace or Compose project
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Only connections that called this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Only connections to this port of a service or of a backend
    #[arg(long)]
    port: Option<u16>,
    /// Only what a policy, source ranges or the host's firewall denied, or what policy would have
    #[arg(long)]
    denied: bool,
    /// Only flows with a connection in this past time, such as 10m
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
}

/// A name with a namespace also matches without it.
fn is_named(name: &str, wanted: &str) -> bool {
    name == wanted || name.split_once('/').is_some_and(|(_, short)| short == wanted)
}

impl Filter {
    pub fn needs_groups(&self) -> bool {
        self.workload.is_some()
    }

    pub fn matches(&self, flow: &Flow) -> bool {
        let Connection { client, destination, port, service, frontend, outcome, .. } = &flow.connection;
        let service = service.as_ref().map(|service| service.as_str());
        // A refused connection has a service, but no backend.
        let is_in_namespace = self.workload.is_none()
            && service
                .and_then(|service| service.split_once('/'))
                .is_some_and(|(namespace, _)| self.namespace.as_deref() == Some(namespace));
        (self.selects(client) || self.selects(destination) || is_in_namespace)
            && self
                .service
                .as_ref()
                .is_none_or(|wanted| service.is_some_and(|service| is_named(service, wanted)))
            && self
                .port
                .is_none_or(|wanted| [*port, frontend.map(|called| called.port())].contains(&Some(wanted)))
            && (!self.denied || matches!(outcome, Outcome::Denied | Outcome::WouldBeDenied))
            && self.is_recent(flow)
    }

    pub fn selects(&self, End { workload, .. }: &End) -> bool {
        let mut names = workload.iter().flat_map(|workload| workload.group.iter().chain([&workload.name]));
        self.workload.as_ref().is_none_or(|wanted| names.any(|name| is_named(name, wanted)))
            && (self.namespace.is_none()
                || workload.as_ref().is_some_and(|workload| workload.namespace == self.namespace))
    }

    pub fn is_recent(&self, flow: &Flow) -> bool {
        let start = self.since.and_then(|since| SystemTime::now().checked_sub(since));
        start.is_none_or(|start| flow.last >= Timestamp::from(start))
    }
}
