//! The simulation's steps, and how likely each is.

use std::{fs, net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use selvedge_dataplane::simulated::Fault;
use selvedge_model::{
    Health, HostPort, NodeName, Protocol, ServiceName, ServiceSpec, Timestamp, Workload, WorkloadId,
};
use selvedge_protocol::{
    Position, Role, Token,
    call::{
        self, Apply, Call, DeleteNodes, DeleteServices, Drain, DrainNode, Read, Refusal, Report, ShowToken,
        View,
    },
};
use tempfile::TempDir;

use super::{
    node::{Connection, Node, REFUSED_PORT},
    oracle::{self, PORT},
    server::{Backup, RestoreMethod, Server, store_path},
};

const NODES: usize = 4;
const SERVICES: usize = 5;
/// Fewer than there are services and workloads that want one.
const PORTS: std::ops::Range<u16> = 8000..8004;

type Step = fn(&mut World, usize) -> Result<()>;

/// Each has a weight and a name, and is given a node's number, which it may ignore.
const STEPS: &[(usize, &str, Step)] = &[
    (60, "apply a service", World::apply_service),
    (15, "delete a service", |world, _| {
        let names = vec![world.any_service()];
        world.call_as_admin(DeleteServices { names })
    }),
    (60, "change a workload", World::change_workload),
    (50, "report", World::report),
    (25, "drain a workload", |world, number| {
        let (workload, draining) = (world.any_workload(number).to_string(), world.rng.u8(..4) > 0);
        world.call_as_admin(Drain { workload, draining })
    }),
    (6, "drain a node", |world, number| {
        let draining = world.rng.u8(..3) == 0;
        world.call_as_admin(DrainNode { node: world.name(number), draining })
    }),
    (5, "delete a node", |world, number| {
        world.call_as_admin(DeleteNodes { names: vec![world.name(number)] })
    }),
    (90, "connect", World::connect),
    (4, "join all at once", World::join_all),
    (150, "deliver some", |world, number| {
        let count = world.rng.usize(1..12);
        world.deliver(number, count)
    }),
    (15, "cut the stream", |world, number| {
        world.nodes[number].connection = None;
        Ok(())
    }),
    (25, "repeat or reorder an update", World::reorder),
    (1, "overflow the watch", World::overflow_watch),
    (12, "crash", |world, number| world.nodes[number].crash()),
    (4, "lose power", |world, number| world.nodes[number].lose_power(world.rng.usize(..=100))),
    (6, "crash the server", |world, _| world.restart_server(|_| Ok(()))),
    (5, "back up", World::back_up),
    (5, "restore", World::restore),
    (20, "fail some writes", |world, number| {
        let all = [None, Some(Fault::Refused), Some(Fault::Lost), Some(Fault::Unacknowledged)];
        world.nodes[number].kernel().faults =
            (0..world.rng.usize(1..6)).map(|_| all[world.rng.usize(..4)]).collect();
        Ok(())
    }),
    (10, "start or stop refusing a port", |world, number| {
        world.nodes[number].kernel().refused_port = world.rng.bool().then_some(REFUSED_PORT);
        Ok(())
    }),
    (6, "flush the ruleset", |world, number| {
        world.nodes[number].flush_ruleset();
        Ok(())
    }),
];

pub struct World {
    rng: Rng,
    pub steps: Vec<String>,
    nodes: Vec<Node>,
    /// What the machines that were replaced had covered.
    coverage: Vec<&'static str>,
    server: Option<Server>,
    token: Token,
    /// The store after each step, the newest last.
    history: Vec<View>,
    backups: Vec<Backup>,
    directory: TempDir,
}

impl World {
    pub fn new(seed: u64) -> Result<Self> {
        // Every commit waits for the disk.
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let server = Server::start(directory.path())?;
        let token = server.call(Some(Role::Admin), ShowToken::default())?.token.parse()?;
        let mut world = Self {
            rng: Rng::with_seed(seed),
            server: Some(server),
            steps: Vec::new(),
            nodes: Vec::new(),
            coverage: Vec::new(),
            token,
            history: Vec::new(),
            backups: Vec::new(),
            directory,
        };
        world.nodes = (0..NODES).map(|number| world.new_machine(number)).collect::<Result<_>>()?;
        world.back_up(0)?;
        Ok(world)
    }

    pub fn coverage(&self) -> impl Iterator<Item = &'static str> {
        self.nodes.iter().flat_map(|node| &node.coverage).chain(&self.coverage).copied()
    }

    pub fn step(&mut self) -> Result<()> {
        let (number, mut draw) =
            (self.rng.usize(..NODES), self.rng.usize(..STEPS.iter().map(|step| step.0).sum::<usize>()));
        let is_drawn = |step: &&(usize, _, _)| draw.checked_sub(step.0).map(|left| draw = left).is_none();
        let &(_, what, step) = STEPS.iter().find(is_drawn).context("no step was drawn")?;
        self.steps.push(format!("{}: {what}", self.name(number)));
        step(self, number)?;
        self.reconcile(number)
    }

    /// With no more faults, every kernel comes to hold the store as it is.
    pub fn converge(&mut self) -> Result<()> {
        self.steps.push("the faults end".into());
        for _ in 0..4 {
            for number in 0..NODES {
                let node = &mut self.nodes[number];
                node.kernel().faults.clear();
                node.kernel().refused_port = None;
                // Long enough for the reconciler to retry what the kernel had refused.
                node.now += Duration::from_secs(300);
                self.connect(number)?;
                self.report(number)?;
                self.deliver(number, usize::MAX)?;
                self.reconcile(number)?;
            }
        }
        let now = self.history.last().context("no history")?;
        for node in &mut self.nodes {
            let is_member = now.nodes.contains_key(&node.name);
            ensure!(is_member && node.position() == Some(now.position), "{} has not converged", node.name);
            ensure!(
                node.kernel().knows_table() && node.kernel().refused().is_empty(),
                "{} has not healed",
                node.name
            );
        }
        Ok(())
    }

    fn server(&self) -> &Server {
        self.server.as_ref().expect("it is missing only while it restarts")
    }

    fn name(&self, number: usize) -> NodeName {
        self.nodes[number].name.clone()
    }

    fn any_service(&mut self) -> ServiceName {
        ServiceName::new(format!("s{}", self.rng.usize(..SERVICES)))
    }

    fn any_workload(&mut self, number: usize) -> WorkloadId {
        WorkloadId::new(format!("w{number}-{}", self.rng.u8(..3)))
    }

    fn new_machine(&mut self, number: usize) -> Result<Node> {
        Node::new(number, self.directory.path(), &self.token, self.rng.usize(8 << 10..=64 << 10))
    }

    /// Notes what the store holds, and returns its position.
    fn record_store(&mut self) -> Result<Position> {
        let view = self.server().call(Some(Role::Admin), Read { services: None })?;
        let position = view.position;
        if self.history.last().is_none_or(|last| last.position != position) {
            oracle::check_owners(&view)?;
            self.history.push(view);
        }
        Ok(position)
    }

    fn reconcile(&mut self, number: usize) -> Result<()> {
        let node = &mut self.nodes[number];
        node.reconcile(self.history.iter().rfind(|view| Some(view.position) == node.position()))
    }

    /// A refusal is fine, since the random operator may ask for the impossible. An internal error is not.
    fn call_as_admin<C: Call>(&mut self, call: C) -> Result<()> {
        if let Err(failure @ Refusal::Failed(_)) = self.server().call(Some(Role::Admin), call) {
            bail!(failure);
        }
        self.record_store().map(drop)
    }

    fn apply_service(&mut self, _: usize) -> Result<()> {
        let (name, rng) = (self.any_service(), &mut self.rng);
        let count = if name.as_str() == "s0" && rng.bool() { rng.u32(511..1100) } else { rng.u32(..4) };
        let backend = |number| {
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 0, 1).to_bits() + number);
            let port = if rng.u32(..8 * count) == 0 { REFUSED_PORT } else { PORT };
            let state = if rng.u32(..4 * count) == 0 { "draining" } else { "ready" };
            serde_json::json!({"address": format!("{address}:{port}"), "state": state})
        };
        let backends = Vec::from_iter((0..count).map(backend));
        let port = if rng.bool() { format!("{}:{PORT}", rng.u16(PORTS)) } else { PORT.to_string() };
        let spec = serde_json::json!({"ports": [port], "backends": backends});
        let affinity = rng.bool().then(|| serde_json::from_str(r#""1m""#)).transpose()?;
        let spec = ServiceSpec { affinity, ..serde_json::from_value(spec)? };
        self.call_as_admin(Apply { services: vec![(name, spec)], dry_run: false })
    }

    fn change_workload(&mut self, number: usize) -> Result<()> {
        let (id, services) = (self.any_workload(number), vec![self.any_service(), self.any_service()]);
        let (node, rng) = (&mut self.nodes[number], &mut self.rng);
        let health = [Health::Healthy, Health::Healthy, Health::Stopping, Health::Unhealthy][rng.usize(..4)];
        let (port, host, stays) = (rng.u16(PORTS), rng.u64(2..6), rng.u8(..3) > 0);
        let address = node.subnets().first().and_then(|subnet| subnet.net().hosts().nth(host as usize));
        let is_free =
            |address: &_| node.workloads.values().all(|workload| !workload.addresses.contains(address));
        let mut ports = node.workloads.values().flat_map(|workload| &workload.host_ports);
        let host_port = HostPort { address: None, protocol: Protocol::Tcp, port, target: PORT };
        let host_ports =
            Vec::from_iter((host == 2 && ports.all(|taken| taken.port != port)).then_some(host_port));
        let workload = match node.workloads.get(&id) {
            Some(old) => stays.then(|| Workload { health, ..old.clone() }),
            None => address.filter(is_free).map(|address| Workload {
                name: id.to_string(),
                created: Timestamp(self.steps.len() as u64),
                addresses: vec![address],
                services: Vec::from_iter(std::collections::BTreeSet::from_iter(services)),
                host_ports,
                ..Workload::default()
            }),
        };
        node.set_workload(id, workload);
        Ok(())
    }

    fn report(&mut self, number: usize) -> Result<()> {
        let node = &self.nodes[number];
        let report = Report { workloads: node.workloads.clone(), ..Report::default() };
        if node.connection.is_some() && self.server().call(node.credentials.role(), report).is_err() {
            self.nodes[number].connection = None;
        }
        self.record_store().map(drop)
    }

    fn connect(&mut self, number: usize) -> Result<()> {
        if self.nodes[number].connection.is_some() {
            return Ok(());
        }
        let joined = self.server().call(None, self.nodes[number].join(&self.token)?);
        self.record_store()?;
        match joined {
            Ok(certificate) => self.nodes[number].credentials.certificate = Some(certificate),
            Err(Refusal::Removed) => {
                let new = self.new_machine(number)?;
                self.coverage.extend(std::mem::replace(&mut self.nodes[number], new).coverage);
                return Ok(());
            }
            // A restored store knows the machine that had the name before, and says what to do.
            Err(Refusal::Denied(reason)) if reason.contains("delete node") => {
                return self.call_as_admin(DeleteNodes { names: vec![self.name(number)] });
            }
            Err(refusal) => bail!(refusal),
        }
        let node = &self.nodes[number];
        let feed = self.server().watch(node.credentials.role(), node.resumes_from())?;
        self.nodes[number].connection = Some(Connection { feed, sent: None, in_flight: Default::default() });
        self.deliver(number, 1)
    }

    fn join_all(&mut self, _: usize) -> Result<()> {
        let joins = self.nodes.iter().map(|node| node.join(&self.token)).collect::<Result<Vec<_>>>()?;
        self.server().call_at_once(None, joins);
        self.record_store().map(drop)
    }

    /// Moves every update that the server has for the node into the connection.
    fn send(&mut self, number: usize) -> Result<()> {
        let (now, server) =
            (self.history.last().map(|view| view.position), self.server.as_ref().context("no server")?);
        let connection = &mut self.nodes[number].connection;
        while let Some(open) = connection.as_mut().filter(|connection| connection.sent != now) {
            match server.next(&mut open.feed)? {
                Some(update) => {
                    open.sent = update.position;
                    open.in_flight.push_back(update);
                }
                None => *connection = None,
            }
        }
        Ok(())
    }

    /// The agent handles all queued events before it writes, so only some updates are followed by a write.
    fn deliver(&mut self, number: usize, count: usize) -> Result<()> {
        self.send(number)?;
        let is_eager = self.rng.bool();
        for _ in 0..count {
            let node = &mut self.nodes[number];
            let Some(update) =
                node.connection.as_mut().and_then(|connection| connection.in_flight.pop_front())
            else {
                break;
            };
            node.receive(update)?;
            if is_eager {
                self.reconcile(number)?;
            }
        }
        Ok(())
    }

    /// Repeats an update of any age, or lets one be overtaken.
    fn reorder(&mut self, number: usize) -> Result<()> {
        self.send(number)?;
        let (Node { connection, received, .. }, age, repeats) =
            (&mut self.nodes[number], self.rng.usize(..), self.rng.bool());
        match connection.as_mut().map(|connection| &mut connection.in_flight) {
            Some(updates) if repeats => updates.push_front(received[age % received.len()].clone()),
            Some(updates) if updates.len() > 1 => updates.swap(0, 1),
            _ => return Ok(()),
        }
        self.deliver(number, 1)?;
        // What an earlier run of the server sent cannot be told from a restored store until the next update comes.
        let node = &mut self.nodes[number];
        let run = |position: Option<Position>| position.map(|position| position.run);
        let held = run(node.position());
        node.connection.take_if(|connection| run(connection.sent) != held);
        Ok(())
    }

    /// More commits than the server keeps for a node that does not read.
    fn overflow_watch(&mut self, number: usize) -> Result<()> {
        let node = self.name(number);
        let drains = (0..300).map(|round| DrainNode { node: node.clone(), draining: round % 2 == 0 });
        for drain in drains {
            _ = self.server().call(Some(Role::Admin), drain);
        }
        self.record_store().map(drop)
    }

    fn restart_server(&mut self, meanwhile: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        for node in &mut self.nodes {
            node.connection = None;
        }
        self.server = None;
        meanwhile(self)?;
        self.server = Some(Server::start(self.directory.path())?);
        self.record_store().map(drop)
    }

    fn back_up(&mut self, _: usize) -> Result<()> {
        let dump = self.server().call(Some(Role::Admin), call::Backup {})?;
        self.restart_server(|world| {
            world.backups.push(Backup { file: fs::read(store_path(world.directory.path()))?, dump });
            Ok(())
        })
    }

    fn restore(&mut self, _: usize) -> Result<()> {
        let how = [RestoreMethod::File, RestoreMethod::OverTheStore, RestoreMethod::ToANewStore]
            [self.rng.usize(..3)];
        let age = self.rng.usize(..self.backups.len());
        self.restart_server(|world| world.backups[age].restore(world.directory.path(), how))
    }
}
