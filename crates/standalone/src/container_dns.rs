//! Keeps a [`Redirect`] in each Docker container that is on a Selvedge network, and tells the name server about the
//! node's containers.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, mpsc},
    thread,
};

use anyhow::{Context, Result};
use selvedge_dns::{DockerClient, LocalContainers, redirect::Redirect};
use selvedge_docker::{Container, sandbox_hook, watcher::Inventory};
use selvedge_model::{Network, NodeName, Problem, Subject, short_id};
use selvedge_netlink::namespace;
use selvedge_workloads::Workloads;

use crate::runtimes::RuntimeState;

pub struct ContainerDns {
    node: NodeName,
    runtimes: RuntimeState,
    /// Each namespace that has an endpoint. The value is None until Docker has described the container.
    sandboxes: HashMap<PathBuf, Option<Wanted>>,
    /// Deleting a chain or a table takes the kernel many milliseconds, so a thread does that. None removes the table.
    changes: mpsc::Sender<(PathBuf, Option<Wanted>)>,
    failures: Failures,
}

#[derive(Clone, PartialEq)]
struct Wanted {
    container: String,
    name_server: IpAddr,
    /// The names that are left to Docker's resolver.
    docker_names: BTreeSet<String>,
}

/// Why a container's table is not as wanted, by its namespace.
#[derive(Clone, Default)]
struct Failures(Arc<Mutex<BTreeMap<PathBuf, String>>>);

impl Failures {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<PathBuf, String>> {
        self.0.lock().expect("a panic ends the process")
    }
}

impl ContainerDns {
    pub fn start(node: NodeName, runtimes: RuntimeState) -> Result<Self> {
        let (changes, receiver) = mpsc::channel();
        let failures = Failures::default();
        let reported = failures.clone();
        thread::Builder::new().name("container-dns".into()).spawn(move || {
            for (sandbox, wanted) in receiver {
                apply(sandbox, wanted, &reported);
            }
        })?;
        Ok(Self { node, runtimes, sandboxes: HashMap::new(), changes, failures })
    }

    /// A container that has just joined gets its table before this returns, or else as soon as it has a namespace.
    pub fn refresh(&mut self, workloads: &Workloads, network: Option<&Network>) -> LocalContainers {
        let (docker, podman) = (self.runtimes.docker.borrow().clone(), self.runtimes.podman.borrow().clone());
        let mut local = LocalContainers::default();
        for (id, container) in docker.containers.iter().chain(&podman.containers) {
            if container.is_ours() {
                local.names_by_id.insert(short_id(id).into(), container.name.to_lowercase());
                let aliases = container.attachments.iter().flat_map(|attachment| &attachment.aliases);
                if let Some(project) = &container.project {
                    // An alias that equals the container's name, as with `container_name: db`, is not among the aliases.
                    let own = format!("{}.{project}", container.name).to_lowercase();
                    let is_service = container.access.services.iter().any(|service| service.as_str() == own);
                    local.project_names.extend(aliases.cloned().chain(is_service.then_some(own)));
                }
            }
        }
        let name_servers = Vec::from_iter(network.into_iter().flat_map(Network::name_servers));
        let Some(&name_server) = name_servers.iter().find(|server| server.is_ipv4()) else { return local };

        let mut joined = HashMap::<_, Vec<_>>::new();
        for (id, workload) in workloads.iter() {
            if let Some(sandbox) = workloads.sandbox(id) {
                joined.entry(sandbox).or_default().push(workload);
            }
        }
        for (sandbox, _) in self.sandboxes.extract_if(|sandbox, _| !joined.contains_key(sandbox.as_path())) {
            _ = self.changes.send((sandbox, None));
        }
        let running: HashMap<_, _> = (docker.containers.values())
            .filter_map(|container| Some((container.namespace.as_deref()?, container)))
            .collect();
        for (sandbox, members) in joined {
            let written = self.sandboxes.entry(sandbox.into()).or_insert_with(|| {
                let add = move |namespace| Ok(Redirect::open(namespace)?.add(name_server)?);
                sandbox_hook::when_mounted(sandbox.into(), "cannot redirect DNS", add);
                None
            });
            let Some(container) = running.get(sandbox) else { continue };
            let KnownNames { foreign, on_selvedge } = KnownNames::of(container, &docker, &name_servers);
            // Docker's answer for these is certainly right.
            let docker_names = foreign.keys().filter(|name| !on_selvedge.contains(*name)).cloned().collect();
            let wanted = Some(Wanted { container: container.name.clone(), name_server, docker_names });
            if *written != wanted {
                written.clone_from(&wanted);
                _ = self.changes.send((sandbox.into(), wanted));
            }
            let has_way_out = members.iter().any(|workload| !workload.network.is_internal);
            let client = Arc::new(DockerClient {
                sandbox: sandbox.into(),
                has_foreign_network: container.has_foreign_network,
                has_foreign_way_out: container.dns.has_foreign_way_out,
                foreign_names: foreign,
                selvedge_names: on_selvedge,
                has_own_servers: (has_way_out || container.dns.has_foreign_way_out)
                    && has_own_servers(container, &name_servers),
                links: container.dns.links.clone(),
            });
            let addresses = members.iter().flat_map(|workload| &workload.addresses);
            local.clients.extend(addresses.map(|&address| (address, client.clone())));
        }
        local
    }

    pub fn problems(&self) -> Vec<Problem> {
        let warning = |message| Problem::warning(Subject::Node(self.node.clone()), message);
        self.failures.lock().values().cloned().map(warning).collect()
    }
}

fn has_own_servers(container: &Container, name_servers: &[IpAddr]) -> bool {
    container.dns.servers.iter().any(|server| !name_servers.contains(server))
}

/// What Docker's resolver knows for one container. It is empty if that resolver is never asked.
#[derive(Default)]
struct KnownNames {
    /// See [`DockerClient::foreign_names`].
    foreign: HashMap<String, String>,
    on_selvedge: HashSet<String>,
}

impl KnownNames {
    fn of(container: &Container, docker: &Inventory, name_servers: &[IpAddr]) -> Self {
        if !container.has_foreign_network && !has_own_servers(container, name_servers) {
            return Self::default();
        }
        let mut foreign = HashMap::new();
        let mut on_selvedge = HashSet::from_iter(container.dns.links.keys().cloned());
        for other in docker.containers.values() {
            let is_trusted = container.project.is_none() || container.project == other.project;
            for (network, aliases) in &other.dns.foreign_networks {
                if is_trusted
                    && other.namespace.is_some()
                    && container.dns.foreign_networks.contains_key(network)
                {
                    let names = aliases.iter().chain([&other.name]);
                    foreign.extend(names.map(|name| (name.to_lowercase(), network.clone())));
                }
            }
            let suffix = other.project.as_ref().map(|project| format!(".{project}")).unwrap_or_default();
            for attachment in &other.attachments {
                if container.attachments.iter().any(|own| own.network == attachment.network) {
                    let aliases = attachment.aliases.iter().filter_map(|alias| alias.strip_suffix(&suffix));
                    for name in aliases.chain([other.name.as_str()]) {
                        on_selvedge.insert(format!("{name}.{}", attachment.network).to_lowercase());
                        on_selvedge.insert(name.to_lowercase());
                    }
                }
            }
        }
        Self { foreign, on_selvedge }
    }
}

fn apply(sandbox: PathBuf, wanted: Option<Wanted>, failures: &Failures) {
    failures.lock().remove(&sandbox);
    match wanted {
        Some(wanted) => {
            if let Err(error) = write(&sandbox, &wanted) {
                let message = format!(
                    "container {:?} may use Docker's resolver, which ignores projects and other nodes: {error:#}",
                    wanted.container
                );
                failures.lock().insert(sandbox, message);
            }
        }
        None => {
            if let Some(namespace) = namespace::open(&sandbox)
                && let Err(error) = Redirect::open(namespace).and_then(|mut redirect| redirect.remove())
            {
                tracing::warn!("cannot restore Docker's resolver in {}: {error}", sandbox.display());
            }
        }
    }
}

fn write(sandbox: &Path, wanted: &Wanted) -> Result<()> {
    let namespace = namespace::open(sandbox)
        .with_context(|| format!("the agent cannot see its network namespace {}", sandbox.display()))?;
    let mut redirect = Redirect::open(namespace)?;
    (redirect.add(wanted.name_server).and_then(|()| redirect.leave_to_docker(&wanted.docker_names)))
        .context("cannot write its nftables table")
}

/// Gives every container back to Docker's resolver, and returns a line if there was any. It goes by the mounted
/// namespaces, so it needs neither dockerd nor the agent's files.
pub fn remove_all_redirects() -> Result<Option<String>> {
    let mounts = fs::read("/proc/self/mounts").context("cannot list the mounts")?;
    let mut count = 0;
    for line in String::from_utf8_lossy(&mounts).lines() {
        let [_, path, "nsfs", ..] = Vec::from_iter(line.split(' '))[..] else { continue };
        let namespace = namespace::open(path.replace("\\040", " ").as_ref());
        // Other kinds of namespace are mounted in the same way.
        let Some(mut redirect) = namespace.and_then(|namespace| Redirect::open(namespace).ok()) else {
            continue;
        };
        match redirect.remove() {
            Ok(was_there) => count += usize::from(was_there),
            Err(error) => tracing::warn!("cannot restore Docker's resolver in {path}: {error}"),
        }
    }
    Ok((count > 0).then(|| format!("restored Docker's resolver in {count} containers")))
}
