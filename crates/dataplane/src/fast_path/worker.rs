//! The fast path's thread. It follows the host's links, and flushes the cache when a packet's path may have changed.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_model::FastPathStatus;
use selvedge_netlink::{
    route::{Mac, PathEvent, PathMonitor, Routing},
    sysctl,
};

use super::{
    Config, Requests, Shared, Wanted,
    attachments::{Attachments, Outcome},
    programs::{Programs, TcpTimeouts},
};
use crate::event::{Event, Notify};

/// Changes to links and routes are collected for this long.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// For the changes that the kernel does not announce: tcx programs and sysctls.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Worker {
    shared: Arc<Shared>,
    notify: Notify,
    routing: Routing,
    monitor: PathMonitor,
    timeouts: [sysctl::Reader; 4],
    wanted: Option<Wanted>,
    /// None while the fast path is off.
    attachments: Option<Attachments>,
    /// The last MAC that was announced for each neighbour on a watched link.
    neighbours: HashMap<(u32, IpAddr), Mac>,
    may_repair: bool,
    reconcile_at: Option<Instant>,
    rest_until: Instant,
}

impl Worker {
    pub fn start(shared: Arc<Shared>, notify: Notify) -> Result<()> {
        let timeout = |name| sysctl::Reader::new(format!("netfilter/nf_conntrack_tcp_timeout_{name}"));
        let routing = Routing::open()?;
        let mut worker = Self {
            shared,
            notify,
            monitor: PathMonitor::open(routing.port()?)?,
            routing,
            timeouts: ["established", "close_wait", "close", "unacknowledged"].map(timeout),
            wanted: None,
            attachments: None,
            neighbours: HashMap::new(),
            may_repair: false,
            reconcile_at: None,
            rest_until: Instant::now(),
        };
        thread::Builder::new().name("fast-path".into()).spawn(move || worker.run())?;
        Ok(())
    }

    fn run(&mut self) {
        let mut poll_at = Instant::now() + POLL_INTERVAL;
        loop {
            self.wait(self.reconcile_at.into_iter().chain(self.attachments.as_ref().map(|_| poll_at)).min());
            let now = Instant::now();
            let Requests { wanted, repair, exit } = std::mem::take(&mut self.shared.state().requests);
            if exit {
                return;
            }
            if wanted.is_some() || repair {
                self.wanted = wanted.or(self.wanted.take());
                self.may_repair |= repair;
                self.reconcile_by(now);
            }
            if poll_at <= now {
                poll_at = now + POLL_INTERVAL;
                if self.copy_timeouts().is_err()
                    || self.attachments.as_ref().is_some_and(Attachments::is_outdated)
                {
                    self.reconcile_by(now);
                }
            }
            if self.reconcile_at.take_if(|at| *at <= now).is_some() {
                self.reconcile();
                // However fast changes come, this leaves the kernel's lock on links free for half of the time.
                self.rest_until = Instant::now() + now.elapsed().min(POLL_INTERVAL);
            }
        }
    }

    /// Returns at the deadline, on a request, or after it has handled some events.
    fn wait(&mut self, deadline: Option<Instant>) {
        let timeout =
            deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        let mut ready =
            [PollFd::new(&self.shared.waker, PollFlags::IN), PollFd::new(&self.monitor, PollFlags::IN)];
        _ = poll(&mut ready, timeout.as_ref());
        let has_events = !ready[1].revents().is_empty();
        _ = rustix::io::read(&self.shared.waker, &mut [0; 8]);
        let mut events = Vec::new();
        if has_events && self.monitor.wait(|event| events.push(event)).is_err() {
            events.push(PathEvent::Other);
        }
        for event in events {
            self.handle(event);
        }
    }

    fn handle(&mut self, event: PathEvent) {
        let Some(attachments) = &self.attachments else { return };
        let has_changed = match event {
            PathEvent::Neighbour { link, address, mac: None } => {
                self.neighbours.remove(&(link, address));
                attachments.watches(link)
            }
            // The kernel also announces a neighbour whenever it has confirmed it.
            PathEvent::Neighbour { link, address, mac: Some(mac) } => {
                attachments.watches(link) && self.neighbours.insert((link, address), mac) != Some(mac)
            }
            PathEvent::Other => {
                self.neighbours.clear();
                self.reconcile_by(Instant::now() + DEBOUNCE);
                true
            }
        };
        if has_changed {
            self.shared.flush();
        }
    }

    fn reconcile_by(&mut self, deadline: Instant) {
        let deadline = deadline.max(self.rest_until);
        self.reconcile_at = Some(self.reconcile_at.map_or(deadline, |at| at.min(deadline)));
    }

    fn reconcile(&mut self) {
        let result = match self.wanted.clone() {
            None => return,
            Some(Ok(config)) => self.turn_on(&config),
            Some(Err(reason)) => Ok(self.turn_off(reason)),
        };
        let status = result.unwrap_or_else(|error| {
            self.reconcile_by(Instant::now() + POLL_INTERVAL);
            FastPathStatus::off(format!("{error:#}"))
        });
        let before = std::mem::replace(&mut self.shared.state().status, status.clone());
        match &status.off_because {
            reason if *reason == before.off_because => {}
            Some(reason) => tracing::info!("the fast path is off: {reason}"),
            None => tracing::info!("the fast path is on"),
        }
    }

    fn turn_on(&mut self, config: &Config) -> Result<FastPathStatus> {
        let mut attachments = match self.attachments.take().map_or_else(|| self.load(), Ok) {
            Ok(attachments) => attachments,
            Err(error) => return Ok(self.turn_off(format!("{error:#}"))),
        };
        let repair = std::mem::take(&mut self.may_repair);
        let timeouts = self.read_timeouts();
        let outcome = (attachments.programs.set_timeouts(timeouts))
            .and_then(|()| attachments.reconcile(&mut self.routing, config, repair));
        self.attachments = Some(attachments);

        let Outcome { status, removed, due } = outcome?;
        if repair {
            self.shared.state().repairs += removed;
        } else if removed > 0 {
            (self.notify)(Event::ProgramRemoved);
        }
        if let Some(due) = due {
            self.reconcile_by(due);
        }
        Ok(status)
    }

    fn turn_off(&mut self, reason: String) -> FastPathStatus {
        self.shared.flush();
        self.attachments = None;
        self.shared.state().programs = None;
        match super::remove(&mut self.routing) {
            Ok(_) => FastPathStatus::off(reason),
            Err(error) => {
                FastPathStatus::off(format!("{reason}, but its programs cannot be removed: {error:#}"))
            }
        }
    }

    fn load(&self) -> Result<Attachments> {
        let programs = Arc::new(Programs::load()?);
        self.shared.state().programs = Some(programs.clone());
        Ok(Attachments::new(programs))
    }

    fn copy_timeouts(&mut self) -> Result<()> {
        let timeouts = self.read_timeouts();
        self.attachments.as_ref().map_or(Ok(()), |attachments| attachments.programs.set_timeouts(timeouts))
    }

    fn read_timeouts(&mut self) -> TcpTimeouts {
        let [established, close_wait, close, unacknowledged] = self.timeouts.each_mut().map(|sysctl| {
            sysctl.read().and_then(|seconds| i32::try_from(seconds * 1000).ok()).unwrap_or(i32::MAX) as u32
        });
        TcpTimeouts { established, close_wait, close, unacknowledged }
    }
}
