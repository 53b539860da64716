//! Gives each workload what its runtime says of its container: a name, services, and health.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::File,
    os::fd::AsFd,
    time::{Duration, SystemTime},
};

use selvedge_dns::Directory;
use selvedge_docker::{Container, watcher::Inventory};
use selvedge_model::{
    DOMAIN, Health, NodeName, Problem, ServiceName, ServiceSpec, Subject, Timestamp, Workload, WorkloadId,
    short_id,
};
use selvedge_protocol::call::Declaration;
use selvedge_workloads::{Endpoint, Workloads, route_by_source};

use super::{Findings, checks::Probe};

/// An endpoint may be this old before Docker lists it.
const UNLISTED: Duration = Duration::from_secs(60);

pub struct Containers {
    node: NodeName,
    findings: Findings,
    started: SystemTime,
    pub declarations: BTreeMap<String, Vec<Declaration>>,
    /// The workloads that a runtime is about to describe.
    awaited: HashSet<WorkloadId>,
    /// Those that share a namespace with other networks, and have been given a way back.
    routed: HashSet<(WorkloadId, Timestamp)>,
    faults: Vec<String>,
}

impl Containers {
    pub fn new(node: NodeName, findings: Findings) -> Self {
        let (declarations, awaited, routed, faults) = Default::default();
        Self { node, findings, started: SystemTime::now(), declarations, awaited, routed, faults }
    }

    fn surveys(&self) -> [(&'static str, Inventory); 2] {
        [("Docker", &self.findings.docker), ("Podman", &self.findings.podman)]
            .map(|(runtime, slot)| (runtime, slot.borrow().clone()))
    }

    /// Returns whether the declarations have changed. A container stays out of its service while that `is_more_open` than
    /// its labels allow, as it is until the server has heard of them.
    pub fn describe(
        &mut self,
        workloads: &mut Workloads,
        is_more_open: impl Fn(&ServiceName, &ServiceSpec) -> bool,
    ) -> bool {
        let surveys = self.surveys();
        let [(_, docker), (_, podman)] = &surveys;
        self.collect(workloads, docker);

        let all = surveys.iter().flat_map(|(_, survey)| &survey.containers);
        let by_holder: HashMap<_, _> = all
            .map(|(id, it)| {
                (
                    it.endpoint
                        .as_ref()
                        .filter(|_| docker.containers.contains_key(id))
                        .unwrap_or(id)
                        .as_str(),
                    it,
                )
            })
            .collect();
        let ids: Vec<_> = workloads.iter().map(|(id, _)| id.clone()).collect();
        self.awaited.clear();
        self.routed.retain(|(id, _)| workloads.get(id).is_some());
        for id in ids {
            workloads.update(&id, |workload| match by_holder.get(id.container_id()) {
                Some(container) => {
                    self.apply(&id, workload, container);
                    for (service, spec) in &container.declarations {
                        if is_more_open(service, spec) {
                            workload.services.retain(|joined| joined != service);
                        }
                    }
                }
                None if Endpoint::is_endpoint(&id) && docker.is_reachable => {
                    workload.health = if docker.is_complete { Health::Unhealthy } else { workload.health };
                    self.awaited.insert(id.clone());
                }
                // Only Podman holds ports.
                None if workload.ports_are_held && podman.is_reachable => _ = self.awaited.insert(id.clone()),
                None => {}
            });
        }

        let complete = surveys.iter().filter(|(_, survey)| survey.is_complete);
        let declarations =
            complete.map(|(runtime, survey)| (runtime.to_lowercase(), declared(survey))).collect();
        std::mem::replace(&mut self.declarations, declarations) != self.declarations
    }

    fn apply(&mut self, id: &WorkloadId, workload: &mut Workload, container: &Container) {
        (workload.name, workload.health) = (container.name.clone(), container.health);
        (workload.project, workload.aliases) = (container.project.clone(), container.aliases.clone());
        if let Ok(Some(role)) = &container.role {
            (workload.services, workload.weight) = (role.services.clone(), role.weight);
        }
        if let Some(path) = &container.shared_namespace
            && self.routed.insert((id.clone(), workload.created))
            && let Err(error) = File::open(path)
                .map_err(Into::into)
                .and_then(|it| route_by_source(it.as_fd(), &workload.addresses))
        {
            tracing::warn!(
                "container {:?} may answer outside clients by another network: {error:#}",
                container.name
            );
        }
    }

    /// Removes the endpoints that Docker has forgotten, as it does when it gives up on an agent that is away.
    fn collect(&self, workloads: &mut Workloads, docker: &Inventory) {
        let Some((listed_at, listed)) = &docker.endpoints else { return };
        let limit = Timestamp::from(self.started.max(*listed_at - UNLISTED));
        let is_unlisted = |(id, workload): &(&WorkloadId, &Workload)| {
            Endpoint::is_endpoint(id) && workload.created < limit && !listed.contains(id.container_id())
        };
        for id in Vec::from_iter(workloads.iter().filter(is_unlisted).map(|(id, _)| id.clone())) {
            if workloads.is_outside_container(&id)
                && let Err(error) = workloads.detach(&id)
            {
                tracing::warn!("{error:#}");
            }
        }
    }

    pub fn is_awaited(&self, id: &WorkloadId) -> bool {
        self.awaited.contains(id)
    }

    /// The check that this node's containers declare for a service.
    pub fn probe(&self, service: &ServiceName) -> Option<Probe> {
        self.declarations
            .values()
            .flatten()
            .filter(|declaration| declaration.service == *service)
            .find_map(|declaration| declaration.spec.probe())
    }

    pub fn look_for_faults(&mut self, directory: &Directory) {
        self.faults.clear();
        for (runtime, survey) in self.surveys() {
            let silence = survey
                .error
                .iter()
                .map(|why| format!("{runtime} is not heard, so new containers join no service: {why}"));
            let unreadable = survey
                .unreadable
                .iter()
                .map(|(id, why)| format!("container {} cannot be inspected: {why}", short_id(id)));
            let living =
                || survey.containers.values().map(|it| &**it).filter(|it| it.health != Health::Unhealthy);
            let of_labels = living()
                .filter_map(|it| Some(format!("container {:?} {}", it.name, label_fault(it, directory)?)));
            self.faults.extend(
                silence
                    .chain(unreadable)
                    .chain(of_labels)
                    .chain(alias_faults(living().filter(|it| it.is_ours).collect(), directory)),
            );
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let firewall = self.findings.firewall_fault.borrow().clone();
        let firewall = firewall.map(|why| format!("cannot open Docker's firewall to the cluster: {why}"));
        self.faults
            .iter()
            .cloned()
            .chain(firewall)
            .map(|why| Problem::warning(Subject::Node(self.node.clone()), why))
    }
}

/// A container that is stopped still declares, so that its service keeps its address and ports through a restart.
fn declared(survey: &Inventory) -> Vec<Declaration> {
    let mut ours: Vec<_> = survey.containers.values().filter(|container| container.is_ours).collect();
    ours.sort_by_key(|container| &container.created);
    let mut declarations = Vec::new();
    for container in ours {
        for (service, spec) in container.declarations.clone() {
            declarations.push(Declaration { container: container.name.clone(), service, spec });
        }
    }
    declarations
}

fn label_fault(container: &Container, directory: &Directory) -> Option<String> {
    let role = match &container.role {
        Err(why) => return Some(format!("is in no service: {why}")),
        Ok(role) => role.as_ref()?,
    };
    if !container.is_ours {
        return Some("has Selvedge's labels, but is not on its network".into());
    }
    let suffix = format!(".{}", container.project.as_ref().filter(|_| role.spec.is_none())?);
    role.services.iter().filter(|name| !directory.has_service(name)).find_map(|name| {
        let bare = name
            .as_str()
            .strip_suffix(&suffix)
            .filter(|bare| directory.has_service(&ServiceName::new(*bare)))?;
        Some(format!(
            "is in service {:?}, which nobody declares; to join {bare:?}, write \"{bare}.\"",
            name.as_str()
        ))
    })
}

/// The runtime's own resolver answers for the aliases on its host, whichever project they are of.
fn alias_faults(containers: Vec<&Container>, directory: &Directory) -> HashSet<String> {
    let projects: HashSet<_> =
        containers.iter().filter(|it| it.queries_bare_names).filter_map(|it| it.project.as_ref()).collect();
    let mut faults = HashSet::new();
    for (container, project) in containers.iter().filter_map(|it| Some((it, it.project.as_ref()?))) {
        for alias in container
            .aliases
            .iter()
            .filter_map(|alias| alias.strip_suffix(project.as_str())?.strip_suffix('.'))
        {
            let misled = projects
                .iter()
                .filter(|other| **other != project && directory.has(&format!("{alias}.{other}")));
            faults.extend(misled.map(|other| {
                format!(
                    "project {other:?} may get project {project:?}'s {alias:?} from Docker's resolver; \
                     give its containers `dns_search: {DOMAIN}` and `dns_opt: [ndots:1]`"
                )
            }));
        }
    }
    faults
}
