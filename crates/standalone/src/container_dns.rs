//! Keeps a [`Redirect`] in each Docker container that is on a Selvedge network, and tells the name server about the
//! node's containers.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, mpsc},
    thread,
};

use anyhow::{Context, Result};
use selvedge_dns::{DockerClient, LocalContainers, redirect::Redirect};
use selvedge_docker::{Container, sandbox_hook};
use selvedge_model::{Network, NodeName, Problem, Subject, Workload, short_id};
use selvedge_netlink::namespace;
use selvedge_workloads::Workloads;

use crate::runtimes::RuntimeState;

pub struct ContainerDns {
    node: NodeName,
    runtimes: RuntimeState,
    /// Each namespace that has an endpoint. The value is None until Docker has described the container.
    sandboxes: HashMap<PathBuf, Option<Wanted>>,
    /// Replacing or deleting a table takes the kernel many milliseconds, so a thread does that. None removes the table.
    changes: mpsc::Sender<(PathBuf, Option<Wanted>)>,
    failures: Failures,
}

#[derive(Clone, PartialEq)]
struct Wanted {
    container: String,
    name_server: IpAddr,
    /// Whether the table vanishes with the agent, so that Docker's resolver takes over.
    is_owned: bool,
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
        let mut writer = Writer { owners: HashMap::new(), failures: failures.clone() };
        thread::Builder::new().name("container-dns".into()).spawn(move || {
            for (sandbox, wanted) in receiver {
                writer.handle(sandbox, wanted);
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
                local.project_names.extend(aliases.filter(|_| container.project.is_some()).cloned());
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
            let is_owned = may_fall_back_to_docker(container, &members);
            let wanted = Some(Wanted { container: container.name.clone(), name_server, is_owned });
            if *written != wanted {
                written.clone_from(&wanted);
                _ = self.changes.send((sandbox.into(), wanted));
            }
            let has_way_out = members.iter().any(|workload| !workload.network.is_internal);
            let client = Arc::new(DockerClient {
                sandbox: sandbox.into(),
                foreign_networks: container.dns.foreign_networks.clone(),
                has_own_servers: has_way_out
                    && container.dns.servers.iter().any(|server| !name_servers.contains(server)),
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

/// Only Docker's resolver knows the names on other drivers' networks. But it ignores projects, so a Compose container
/// must not use it on a network that other projects may share. Compose names a project's own networks after it.
fn may_fall_back_to_docker(container: &Container, members: &[&Workload]) -> bool {
    let owns_networks = |project: &String| {
        let prefix = format!("{project}_");
        members.iter().all(|workload| workload.network.name.as_str().starts_with(&prefix))
    };
    !container.dns.foreign_networks.is_empty() && container.project.as_ref().is_none_or(owns_networks)
}

struct Writer {
    /// The sockets that own tables.
    owners: HashMap<PathBuf, Redirect>,
    failures: Failures,
}

impl Writer {
    fn handle(&mut self, sandbox: PathBuf, wanted: Option<Wanted>) {
        self.failures.lock().remove(&sandbox);
        match wanted {
            Some(wanted) => {
                if let Err(error) = self.write(&sandbox, &wanted) {
                    let message = format!(
                        "container {:?} uses Docker's resolver, which ignores projects and other nodes: {error:#}",
                        wanted.container
                    );
                    self.failures.lock().insert(sandbox, message);
                }
            }
            None => {
                if let Err(error) = self.remove(&sandbox) {
                    tracing::warn!("cannot restore Docker's resolver in {}: {error:#}", sandbox.display());
                }
            }
        }
    }

    fn write(&mut self, sandbox: &Path, &Wanted { name_server, is_owned, .. }: &Wanted) -> Result<()> {
        let was_owned = self.owners.contains_key(sandbox);
        let mut redirect = self
            .open(sandbox)?
            .with_context(|| format!("the agent cannot see its network namespace {}", sandbox.display()))?;
        redirect.add(name_server).context("cannot add an nftables table to it")?;
        if was_owned && !is_owned {
            redirect.replace(name_server, false)?;
        }
        let flushed = redirect.forget_flows(true);
        // Where the kernel refuses an owned table, the lasting one stays.
        if is_owned && (was_owned || redirect.replace(name_server, true).is_ok()) {
            self.owners.insert(sandbox.into(), redirect);
        }
        Ok(flushed?)
    }

    fn remove(&mut self, sandbox: &Path) -> Result<()> {
        if let Some(mut redirect) = self.open(sandbox)? {
            redirect.remove()?;
            redirect.forget_flows(false)?;
        }
        Ok(())
    }

    /// None if the namespace is gone.
    fn open(&mut self, sandbox: &Path) -> Result<Option<Redirect>> {
        match self.owners.remove(sandbox) {
            None => Ok(namespace::open(sandbox).map(Redirect::open).transpose()?),
            owner => Ok(owner),
        }
    }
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
            Ok(false) => {}
            Ok(true) => {
                count += 1;
                redirect.forget_flows(false)?;
            }
            Err(error) => tracing::warn!("cannot restore Docker's resolver in {path}: {error}"),
        }
    }
    Ok((count > 0).then(|| format!("restored Docker's resolver in {count} containers")))
}
