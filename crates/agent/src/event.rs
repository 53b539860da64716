//! What the rest of the agent puts in the driver's queue.

use std::{os::fd::OwnedFd, sync::mpsc::SyncSender, time::Duration};

use selvedge_dataplane::Notice;
use selvedge_netlink::route::RtnetlinkEvent;
use selvedge_plan::Query;
use selvedge_workloads::{Reply, Request};

use crate::{Status, mesh::Roster, peers::Finding, trace::Traced};

pub enum Event<News> {
    /// For the [`Source`](crate::source::Source).
    News(News),
    Runtime(Request, Option<OwnedFd>, SyncSender<Reply>),
    Status(SyncSender<Status>),
    Metrics(SyncSender<String>),
    Roster(SyncSender<Option<Roster>>),
    Explain(Query, SyncSender<Traced>),
    Dataplane(Notice),
    /// Repair waits this long. The reply says that it does.
    Pause(Duration, SyncSender<()>),
    Altered(Vec<RtnetlinkEvent>),
    Peers(Finding),
    /// Other software's rules have changed.
    Firewall,

    /// The source has something to [`tend`](crate::source::Source::tend).
    Wake,
    Stop,
}
