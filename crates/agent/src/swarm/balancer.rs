//! Serves the virtual addresses of each overlay network, in the namespace where Docker balances them on this node.
//! Each has a thread in there, with a planner and a data plane of its own.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::{self, File},
    net::IpAddr,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard,
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use selvedge_dataplane::{Dataplane, Notice};
use selvedge_docker::sandbox;
use selvedge_model::{Change, NodeName, Problem, Subject};
use selvedge_netlink::{
    namespace,
    route::{Address, Routing},
};
use selvedge_plan::{Planner, Query};
use selvedge_swarm::View;

use crate::{kernel::Kernel, trace::Traced};

const LOOPBACK: u32 = 1;

pub struct Balancers {
    node: NodeName,
    /// Docker's, of network namespaces.
    directory: PathBuf,
    options: selvedge_dataplane::Options,
    check_period: Option<Duration>,
    running: HashMap<Arc<str>, Balancer>,
    unreachable: BTreeSet<NodeName>,
}

/// Dropping it ends its thread, which lets go of the namespace.
struct Balancer {
    inode: u64,
    orders: Sender<Order>,
    problems: Arc<Mutex<Vec<Problem>>>,
}

enum Order {
    Serve(Vec<Change>, Option<Instant>),
    Unreachable(BTreeSet<NodeName>),
    Pause(Duration),
    /// With the file of the balancer's namespace.
    Explain(Query, PathBuf, SyncSender<Traced>),
    Dataplane(Notice),
    Stop,
}

impl Drop for Balancer {
    fn drop(&mut self) {
        _ = self.orders.send(Order::Stop);
    }
}

impl Balancers {
    pub fn new(
        node: NodeName,
        exec_root: &Path,
        options: selvedge_dataplane::Options,
        check_period: Option<Duration>,
    ) -> Self {
        Self {
            node,
            directory: exec_root.join("netns"),
            options,
            check_period,
            running: HashMap::new(),
            unreachable: BTreeSet::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.running.len()
    }

    pub fn serve(&self, network: &str, changes: Vec<Change>, lease: Option<Instant>) {
        self.running
            .get(network)
            .into_iter()
            .for_each(move |it| _ = it.orders.send(Order::Serve(changes.clone(), lease)));
    }

    pub fn renew(&self, lease: Option<Instant>) {
        self.running.keys().for_each(|network| self.serve(network, Vec::new(), lease));
    }

    pub fn set_unreachable(&mut self, nodes: &BTreeSet<NodeName>) {
        self.unreachable = nodes.clone();
        self.running.values().for_each(|it| _ = it.orders.send(Order::Unreachable(nodes.clone())));
    }

    /// Returns whether the network has a balancer, which then replies.
    pub fn explain(&self, network: &str, query: Query, reply: &SyncSender<Traced>) -> bool {
        let order = Order::Explain(query, path(&self.directory, network), reply.clone());
        self.running.get(network).is_some_and(|it| it.orders.send(order).is_ok())
    }

    pub fn pause_repair(&self, time: Duration) {
        self.running.values().for_each(|it| _ = it.orders.send(Order::Pause(time)));
    }

    /// Follows the namespaces that have come and gone.
    pub fn look_around(&mut self, view: &View, lease: Option<Instant>) {
        let Self { directory, running, .. } = self;
        let path = |network: &str| path(directory, network);
        running.retain(|network, it| fs::metadata(path(network)).is_ok_and(|file| file.ino() == it.inode));
        let new = view.networks().into_iter().filter(|network| !running.contains_key(*network));
        let new: Vec<_> =
            new.filter_map(|network| Some((network.clone(), namespace::open(&path(network))?))).collect();
        for (network, namespace) in new {
            match self.start(&network, namespace) {
                Ok(balancer) => _ = self.running.insert(network.clone(), balancer),
                Err(error) => tracing::warn!("cannot serve network {network}: {error:#}"),
            }
            self.serve(&network, view.snapshot_of(&network), lease);
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.running.values().flat_map(|balancer| lock(&balancer.problems).clone()).collect()
    }

    fn start(&self, network: &Arc<str>, namespace: File) -> Result<Balancer> {
        let (orders, inbox) = mpsc::channel();
        _ = orders.send(Order::Unreachable(self.unreachable.clone()));
        let balancer =
            Balancer { inode: namespace.metadata()?.ino(), orders: orders.clone(), problems: Arc::default() };
        let (node, options, period) = (self.node.clone(), self.options.clone(), self.check_period);
        let (network, problems) = (network.clone(), balancer.problems.clone());
        thread::Builder::new().name("balancer".into()).spawn(move || {
            let serve = || {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
                let dataplane =
                    Dataplane::open(options, move |notice| _ = orders.send(Order::Dataplane(notice)))?;
                balance(
                    Planner::new(node.clone()),
                    Kernel::new(node.clone(), dataplane, period, false),
                    &inbox,
                    &problems,
                )
            };
            if let Err(why) = serve() {
                let message = format!("cannot serve the virtual addresses of network {network}: {why:#}");
                *lock(&problems) = vec![Problem::error(Subject::Node(node), message)];
            }
        })?;
        Ok(balancer)
    }
}

fn path(directory: &Path, network: &str) -> PathBuf {
    directory.join(sandbox::balancer(network))
}

fn lock(problems: &Mutex<Vec<Problem>>) -> MutexGuard<'_, Vec<Problem>> {
    problems.lock().expect("a panic ends the process")
}

fn balance(
    mut planner: Planner,
    mut kernel: Kernel,
    inbox: &Receiver<Order>,
    problems: &Mutex<Vec<Problem>>,
) -> Result<()> {
    let (mut routing, mut lease, mut lent) = (Routing::open()?, None, HashSet::<IpAddr>::new());
    loop {
        let patience =
            kernel.due().map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
        let before = lease;
        for order in inbox.recv_timeout(patience).into_iter().chain(inbox.try_iter()) {
            match order {
                Order::Serve(changes, until) => {
                    changes.into_iter().for_each(|change| planner.cluster_mut().apply(change));
                    lease = until;
                }
                Order::Unreachable(nodes) => planner.cluster_mut().set_unreachable(nodes),
                Order::Pause(time) => kernel.repair.pause(time),
                Order::Dataplane(notice) => kernel.hear(notice),
                Order::Explain(query, namespace, reply) => {
                    _ = reply.send(Traced {
                        explanation: selvedge_plan::explain(&planner, query, |_| Vec::new()),
                        namespace: Some(namespace),
                    });
                }
                Order::Stop => return Ok(()),
            }
        }
        // A table with no lease must not take the place of an earlier agent's, which may have one.
        let Some(until) = lease else { continue };
        let delta = planner.replan();
        kernel.set_lease(until);
        kernel.apply(planner.plan(), &delta, None);
        *lock(problems) =
            planner.problems().into_iter().cloned().chain(kernel.problems(planner.plan())).collect();

        // Docker answers for an address only once its own balancer has a backend. Ours is on another link than
        // Docker's, which would otherwise fail to add its own, and it runs out with the lease.
        let addresses: HashSet<_> =
            planner.plan().frontends.keys().map(|frontend| frontend.address).collect();
        let on_loopback = |address: &IpAddr| Address { link: LOOPBACK, net: (*address).into() };
        lent.difference(&addresses).try_for_each(|gone| routing.delete_address(on_loopback(gone)))?;
        if let Some(left) = until.checked_duration_since(Instant::now()) {
            let mut due = addresses.iter().filter(|address| lease != before || !lent.contains(address));
            due.try_for_each(|address| routing.add_expiring_address(on_loopback(address), left))?;
        }
        lent = addresses;
    }
}

/// Describes what it removed. The addresses run out by themselves.
pub fn uninstall(exec_root: &Path) -> Result<Vec<String>> {
    let mut done = Vec::new();
    for entry in fs::read_dir(exec_root.join("netns")).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let Some(namespace) =
            namespace::open(&entry.path()).filter(|_| name.starts_with(sandbox::BALANCER_PREFIX))
        else {
            continue;
        };
        let Ok(removed) = namespace::within(namespace, selvedge_dataplane::remove_tables) else { continue };
        done.extend(removed?.into_iter().map(|what| format!("{what} in {name}")));
    }
    Ok(done)
}
