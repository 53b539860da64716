//! Shares the mirror between the watches, the health ports, the Node's status and the agent.

use std::convert::Infallible;

use kube::Client;
use selvedge_agent::underlay::Interface;
use selvedge_model::Change;
use tokio::sync::watch::Sender;

use crate::{
    announce, health,
    mirror::{Announcements, Mirror, Update, set},
    objects, report,
    settings::{NodeState, Settings},
    watch,
};

/// The agent's handle to the mirror. Changes that the agent has not taken yet are merged per object, so they never pile
/// up.
#[derive(Clone)]
pub struct Feed(Sender<Mirror>);

impl Feed {
    /// `node_state` is the initial value, until [`set_node_state`](Self::set_node_state) replaces it.
    pub fn new(settings: Settings, node_state: NodeState) -> Self {
        Self(Sender::new(Mirror::new(settings, node_state)))
    }

    /// Watches the cluster, serves health checks and updates the Node, until `stop` resolves. `has_predecessor` returns
    /// whether another agent still runs on the node, in which case the two share the health ports.
    pub async fn run(
        &self,
        client: &Client,
        has_predecessor: impl Fn() -> bool,
        stop: impl Future<Output = ()>,
    ) {
        let mirror = &self.0;
        let policies = async {
            if !mirror.borrow().settings.services_only {
                tokio::join!(
                    watch::follow::<objects::NetworkPolicy>(client, mirror),
                    watch::follow::<objects::ClusterNetworkPolicy>(client, mirror),
                    watch::follow::<objects::ClusterPolicyDefinition>(client, mirror),
                    watch::follow_for_policies::<objects::Pod>(client, mirror),
                    watch::follow_for_policies::<objects::Namespace>(client, mirror),
                    announce::announce_pods(client, mirror),
                );
            }
        };
        let background = async {
            tokio::join!(
                watch::follow::<objects::Node>(client, mirror),
                watch::follow::<objects::Service>(client, mirror),
                watch::follow::<objects::EndpointSlice>(client, mirror),
                watch::follow::<objects::ServiceCidr>(client, mirror),
                policies,
                report::reconcile_node(client, mirror),
            )
        };
        tokio::select! {
            _ = background => {}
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

    /// Returns the pending changes to the network and the nodes, without consuming them.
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

    /// The reason why the mirror may be out of date, or None while every watch works.
    pub fn stale(&self) -> Option<String> {
        self.0.borrow().stale()
    }

    /// Whether the last attempt to bind the node's health port failed.
    pub fn lacks_health_port(&self) -> bool {
        self.0.borrow().lacks_health_port()
    }

    /// Sets or clears this node's warning about `topic`.
    pub fn warn(&self, topic: &str, warning: Option<String>) {
        self.0.send_if_modified(|mirror| mirror.warn(topic, warning));
    }

    pub fn set_interfaces(&self, interfaces: Vec<Interface>) {
        self.0.send_if_modified(|mirror| mirror.set_interfaces(interfaces));
    }

    pub fn set_announcements(&self, announcements: Announcements) {
        self.0.send_if_modified(|mirror| set(&mut mirror.policies.announcements, announcements));
    }

    pub fn set_node_state(&self, node_state: NodeState) {
        self.0.send_if_modified(|mirror| set(&mut mirror.node_state, node_state));
    }
}
