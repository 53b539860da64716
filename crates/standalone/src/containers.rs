//! Gives each workload what its runtime says of its container: a name, services, allow lists and health.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs::File,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use selvedge_dns::Directory;
use selvedge_docker::{Access, Attachment, Container, Starting, driver::NodeNetwork, watcher::Inventory};
use selvedge_model::{
    Health, NetworkName, NodeName, Problem, ServiceName, ServiceSpec, Subject, Timestamp, Workload,
    WorkloadId, short_id,
};
use selvedge_netlink::{namespace, route::Routing};
use selvedge_protocol::call::Declaration;
use selvedge_workloads::{Endpoint, Workloads, route_endpoint};

use crate::{health_checks::PortCheck, policy::Directions, runtimes::RuntimeState};

/// How long Docker may take to list a new endpoint.
const LISTING_DELAY: Duration = Duration::from_secs(60);

pub struct Containers {
    node: NodeName,
    runtimes: RuntimeState,
    podman_socket: PathBuf,
    started: SystemTime,
    pub declarations: BTreeMap<String, Vec<Declaration>>,
    /// The workloads that a runtime is about to describe.
    awaited: HashSet<WorkloadId>,
    /// The workloads that have been given the routes which Docker cannot add.
    routed: HashSet<(WorkloadId, Timestamp)>,
    /// The runtimes' networks that have a name of their own, and yet are the default network.
    pub flat_networks: BTreeSet<NetworkName>,
    warnings: Vec<String>,
}

impl Containers {
    pub fn new(node: NodeName, runtimes: RuntimeState, podman_socket: PathBuf) -> Self {
        Self {
            node,
            runtimes,
            podman_socket,
            started: SystemTime::now(),
            declarations: BTreeMap::new(),
            awaited: HashSet::new(),
            routed: HashSet::new(),
            flat_networks: BTreeSet::new(),
            warnings: Vec::new(),
        }
    }

    fn inventories(&self) -> [(&'static str, Inventory); 2] {
        [("Docker", &self.runtimes.docker), ("Podman", &self.runtimes.podman)]
            .map(|(runtime, slot)| (runtime, slot.borrow().clone()))
    }

    /// Returns whether the declarations have changed. A container stays out of a service that `is_more_open` than the
    /// container's labels allow, which lasts until the server has received those labels.
    pub fn annotate(
        &mut self,
        workloads: &mut Workloads,
        node: Option<&NodeNetwork>,
        is_more_open: impl Fn(&ServiceName, &ServiceSpec) -> bool,
    ) -> bool {
        let inventories = self.inventories();
        let [(_, docker), (_, podman)] = &inventories;
        self.remove_forgotten_endpoints(workloads, docker);

        for (id, container) in self.runtimes.starting.send_replace(HashMap::new()) {
            workloads.update(&id, |workload| identify(workload, &container));
        }

        // A Docker workload is known by its endpoint's id, and a Podman workload by its container's.
        let mut by_holder = HashMap::new();
        for container in docker.containers.values() {
            for attachment in &container.attachments {
                by_holder.insert(attachment.endpoint.as_str(), container);
            }
        }
        by_holder.extend(
            docker
                .containers
                .iter()
                .chain(&podman.containers)
                .map(|(id, container)| (id.as_str(), container)),
        );
        let ids: Vec<_> = workloads.iter().map(|(id, _)| id.clone()).collect();
        self.awaited.clear();
        self.flat_networks.clear();
        self.routed.retain(|(id, _)| workloads.get(id).is_some());
        for id in ids.iter().filter(|id| Endpoint::is_endpoint(id)) {
            if let Some((container, node)) = by_holder.get(id.container_id()).zip(node) {
                self.complete_endpoint(id, workloads, container, node);
            }
        }
        // A container is one backend of each of its services, through its oldest workload.
        let groups = workloads.siblings();
        let younger: HashSet<_> = groups.iter().flat_map(|group| group.iter().skip(1)).collect();
        let joined = services_of_siblings(&groups, workloads);
        for id in ids {
            let runtime_network = workloads.runtime_network(&id).unwrap_or_default().to_owned();
            workloads.update(&id, |workload| match by_holder.get(id.container_id()) {
                Some(container) => {
                    let is_own = |attachment: &&Attachment| {
                        attachment.endpoint == id.container_id() && Endpoint::is_endpoint(&id)
                            || attachment.network == runtime_network
                    };
                    let attachment = container.attachments.iter().find(is_own);
                    if let Some(Attachment { network, .. }) =
                        attachment.filter(|own| own.network != workload.network.name.as_str())
                    {
                        self.flat_networks.insert(NetworkName::new(network.as_str()));
                    }
                    describe(workload, container, attachment);
                    if younger.contains(&id) {
                        workload.services.retain(|service| !container.access.services.contains(service));
                    }
                    for (service, spec) in &container.declarations {
                        if is_more_open(service, spec) {
                            workload.services.retain(|joined| joined != service);
                        }
                    }
                    set_access(workload, &container.access);
                }
                None if Endpoint::is_endpoint(&id) && docker.is_reachable => {
                    workload.health = if docker.is_complete { Health::Unhealthy } else { workload.health };
                    self.awaited.insert(id.clone());
                }
                // Only Podman holds ports.
                None if workload.ports_are_held && podman.is_reachable => {
                    if let Some(container) = podman.created.get(id.container_id()) {
                        identify(workload, container);
                    }
                    self.awaited.insert(id.clone());
                }
                // Without Podman's API, no labels will ever be known.
                None if workload.ports_are_held && workload.labels_pending => {
                    workload.labels_pending = self.podman_socket.exists();
                }
                // No runtime describes it. The allow lists of its siblings' services must cover it too.
                None if !Endpoint::is_endpoint(&id) && !workload.ports_are_held => {
                    let services = joined.get(&id).into_iter().flatten();
                    workload.counts_as =
                        services.filter(|service| !workload.services.contains(service)).cloned().collect();
                }
                None => {}
            });
        }

        let complete = inventories.iter().filter(|(_, inventory)| inventory.is_complete);
        let declarations =
            complete.map(|(runtime, inventory)| (runtime.to_lowercase(), declared(inventory))).collect();
        std::mem::replace(&mut self.declarations, declarations) != self.declarations
    }

    fn complete_endpoint(
        &mut self,
        id: &WorkloadId,
        workloads: &mut Workloads,
        container: &Container,
        node: &NodeNetwork,
    ) {
        let Some(path) = &container.namespace else { return };
        // An earlier release did not note it.
        if workloads.sandbox(id).is_none() {
            workloads.set_sandbox(id, path.clone());
        }
        let Some(workload) = workloads.get(id) else { return };
        let route = || -> Result<()> {
            let mut container = namespace::within(&File::open(path)?, Routing::open)??;
            route_endpoint(&mut container, &workload.addresses, &node.network, &node.subnets)
        };
        if (container.has_foreign_network || !workload.other_networks.is_empty())
            && self.routed.insert((id.clone(), workload.created))
            && let Err(error) = route()
        {
            tracing::warn!("container {:?} may answer clients by another network: {error:#}", container.name);
        }
    }

    /// Removes the endpoints that Docker has forgotten, as it does when it gives up on an agent that is not running.
    fn remove_forgotten_endpoints(&self, workloads: &mut Workloads, docker: &Inventory) {
        let Some((listed_at, listed)) = &docker.endpoints else { return };
        let limit = Timestamp::from(self.started.max(*listed_at - LISTING_DELAY));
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

    /// The directions that the labels of any container restrict, whether it runs or not. The second value says whether
    /// every runtime has listed its containers.
    pub fn restricted_directions(&self) -> (Directions, bool) {
        let mut directions = Directions::default();
        let mut is_complete = true;
        for (_, inventory) in self.inventories() {
            // A runtime that is not installed counts as complete after some minutes.
            is_complete &= inventory.is_complete;
            for container in inventory.containers.values() {
                directions.add(Directions::of(&container.access.allowed));
            }
        }
        (directions, is_complete)
    }

    pub fn is_awaited(&self, id: &WorkloadId) -> bool {
        self.awaited.contains(id)
    }

    /// The check that this node's containers declare for a service.
    pub fn check_of(&self, service: &ServiceName) -> Option<PortCheck> {
        self.declarations
            .values()
            .flatten()
            .filter(|declaration| declaration.service == *service)
            .find_map(|declaration| declaration.spec.probe())
    }

    pub fn refresh_warnings(&mut self, directory: &Directory) {
        self.warnings.clear();
        for (runtime, inventory) in self.inventories() {
            if let Some(error) = &inventory.error {
                self.warnings
                    .push(format!("cannot reach {runtime}, so new containers join no service: {error}"));
            }
            for (id, error) in &inventory.unreadable {
                self.warnings.push(format!("container {} cannot be inspected: {error}", short_id(id)));
            }
            let containers = inventory.containers.values().map(|container| &**container);
            let running =
                Vec::from_iter(containers.filter(|container| container.health != Health::Unhealthy));
            for container in &running {
                if let Some(warning) = label_warning(container, directory) {
                    self.warnings.push(format!("container {:?} {warning}", container.name));
                }
            }
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let firewall = self.runtimes.firewall_error.borrow().clone();
        let firewall =
            firewall.map(|reason| format!("cannot open Docker's firewall to the cluster: {reason}"));
        let mut bridge_rules =
            Vec::from_iter(self.runtimes.bridge_rules.borrow().values().flatten().cloned());
        let has_moved =
            || self.runtimes.docker.borrow().containers.values().any(|container| container.is_ours());
        if !bridge_rules.is_empty() && !has_moved() {
            bridge_rules.clear();
        }
        self.warnings
            .iter()
            .cloned()
            .chain(firewall)
            .chain(bridge_rules)
            .map(|reason| Problem::warning(Subject::Node(self.node.clone()), reason))
    }
}

/// For each workload that has siblings, the services that any of them is in.
fn services_of_siblings(
    groups: &[Vec<WorkloadId>],
    workloads: &Workloads,
) -> HashMap<WorkloadId, BTreeSet<ServiceName>> {
    let mut joined = HashMap::new();
    for group in groups {
        let members = group.iter().filter_map(|id| workloads.get(id));
        let services = BTreeSet::from_iter(members.flat_map(|workload| &workload.services).cloned());
        joined.extend(group.iter().map(|id| (id.clone(), services.clone())));
    }
    joined
}

fn describe(workload: &mut Workload, container: &Container, attachment: Option<&Attachment>) {
    (workload.name, workload.health) = (container.name.clone(), container.health);
    workload.project = container.project.clone();
    if let Some(attachment) = attachment {
        workload.aliases = attachment.aliases.clone();
    }
    if let Ok(Some(role)) = &container.role {
        (workload.services, workload.weight) = (role.services.clone(), role.weight);
    }
}

fn identify(workload: &mut Workload, container: &Starting) {
    (workload.name, workload.project) = (container.name.clone(), container.project.clone());
    set_access(workload, &container.access);
}

/// Call this after the workload has been given its services.
fn set_access(workload: &mut Workload, access: &Access) {
    let others = access.services.iter().filter(|service| !workload.services.contains(service));
    workload.counts_as = others.cloned().collect();
    workload.allowed = access.allowed.clone();
    workload.labels_pending = false;
}

/// A container that is stopped still declares, so that its service keeps its address and ports through a restart.
fn declared(inventory: &Inventory) -> Vec<Declaration> {
    let mut ours: Vec<_> = inventory.containers.values().filter(|container| container.is_ours()).collect();
    ours.sort_by_key(|container| &container.created);
    let mut declarations = Vec::new();
    for container in ours {
        for (service, spec) in container.declarations.clone() {
            declarations.push(Declaration { container: container.name.clone(), service, spec });
        }
    }
    declarations
}

fn label_warning(container: &Container, directory: &Directory) -> Option<String> {
    let is_restricted = container.access.allowed.restricts();
    let role = match &container.role {
        Err(reason) => return Some(format!("is in no service: {reason}")),
        Ok(role) => role.as_ref(),
    };
    if !container.is_ours() && (is_restricted || role.is_some()) {
        return Some("has Selvedge's labels, but is not on its network".into());
    }
    if is_restricted && container.has_foreign_network {
        return Some("is also on another network, where its allow lists do not apply".into());
    }
    let role = role?;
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
