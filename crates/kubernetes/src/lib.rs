//! Translates a Kubernetes cluster into the model, and does what else Kubernetes expects of a node's network.
//!
//! One [`watch`] for each kind of [`objects`] feeds the [`mirror`], which is free of I/O. The agent takes changes
//! out of it through a [`Feed`], and puts in how the node stands. The [`health`] ports and the [`report`] to the
//! Node answer from the mirror alone, so they work while another agent still has the kernel.

mod client;
mod health;
mod kubelet;
mod mirror;
mod objects;
mod report;
mod settings;
mod watch;

use std::convert::Infallible;

use kube::Client;
use selvedge_model::Change;
use tokio::sync::watch::Sender;

use crate::mirror::Mirror;
pub use crate::{
    client::{Access, connect},
    mirror::Update,
    report::clear_node_status,
    settings::{HEALTH_PORT, Interface, NodePortAddresses, NodeState, Readiness, Settings},
};

/// The agent's end of the mirror. Changes that it does not take are merged, so they never pile up.
#[derive(Clone)]
pub struct Feed(Sender<Mirror>);

impl Feed {
    /// `node_state` holds until the agent says otherwise.
    pub fn new(settings: Settings, node_state: NodeState) -> Self {
        Self(Sender::new(Mirror::new(settings, node_state)))
    }

    /// Follows the cluster, answers load balancers and reports to the Node, until `stop` resolves.
    /// `has_predecessor` says whether another agent has the node, whose health ports this one may then share.
    pub async fn run(
        &self,
        client: &Client,
        has_predecessor: impl Fn() -> bool,
        stop: impl Future<Output = ()>,
    ) {
        let mirror = &self.0;
        let follow = async {
            tokio::join!(
                watch::follow::<objects::Node>(client, mirror),
                watch::follow::<objects::Service>(client, mirror),
                watch::follow::<objects::Slice>(client, mirror),
                watch::follow::<objects::ServiceRange>(client, mirror),
                watch::follow::<objects::Policy>(client, mirror),
                report::keep_up(client, mirror),
            )
        };
        tokio::select! {
            _ = follow => {}
            () = health::serve(mirror, has_predecessor, stop) => {}
        }
    }

    /// Calls `wake` now, and whenever there may be something new to [`take`](Self::take).
    pub async fn notify_changes(&self, wake: impl Fn()) -> Infallible {
        let mut changes = self.0.subscribe();
        loop {
            wake();
            changes.changed().await.expect("the sender is in this feed");
        }
    }

    /// The network and the nodes, before anything was taken.
    pub fn preview(&self) -> Vec<Change> {
        self.0.borrow().preview()
    }

    pub fn take(&self) -> Update {
        let mut update = Update::default();
        self.0.send_if_modified(|mirror| {
            update = mirror.take();
            false
        });
        update
    }

    /// Why the API server is not heard, if it is not.
    pub fn stale(&self) -> Option<String> {
        self.0.borrow().stale()
    }

    /// Whether the last try to open the health port found it taken.
    pub fn lacks_health_port(&self) -> bool {
        self.0.borrow().lacks_health_port()
    }

    /// Sets or clears a warning of this node's on a topic.
    pub fn warn(&self, topic: &str, warning: Option<String>) {
        self.0.send_if_modified(|mirror| mirror.warn(topic, warning));
    }

    pub fn set_interfaces(&self, interfaces: Vec<Interface>) {
        self.0.send_if_modified(|mirror| mirror.set_interfaces(interfaces));
    }

    pub fn set_node_state(&self, node_state: NodeState) {
        self.0.send_if_modified(|mirror| set(&mut mirror.node_state, node_state));
    }
}

/// Tells whether that changed it.
fn set<T: PartialEq>(place: &mut T, new: T) -> bool {
    let differs = *place != new;
    *place = new;
    differs
}
