//! Shares the mirror between the watches, the health ports, the Node's status and the agent.

use std::{collections::HashMap, convert::Infallible, net::IpAddr, sync::Arc};

use anyhow::Result;
use hyper::Uri;
use kube::Client;
use selvedge_agent::underlay;
use selvedge_model::{Change, policy::Endpoint};
use selvedge_netlink::route::Routing;
use tokio::sync::watch::Sender;

use crate::{
    announce,
    cache::Cache,
    events, health,
    mirror::{Announcements, Mirror, Update, set},
    objects::{self, Name},
    report,
    settings::{NodeState, Settings},
    watch,
};

/// The agent's handle to the mirror. Changes that the agent has not taken yet are merged per object, so they never pile
/// up.
#[derive(Clone)]
pub struct Feed {
    mirror: Sender<Mirror>,
    pub events: Sender<events::Messages>,
    pub cache: Arc<Cache>,
    /// The API server's address, unless its URL has a name.
    api_address: Option<IpAddr>,
}

impl Feed {
    /// `node_state` is the initial value, until [`set_node_state`](Self::set_node_state) replaces it.
    pub fn new(settings: Settings, api_server: &str, cache: Cache, node_state: NodeState) -> Self {
        let url = api_server.parse::<Uri>().ok();
        let api_address = url.and_then(|url| url.host()?.trim_matches(['[', ']']).parse().ok());
        Self {
            mirror: Sender::new(Mirror::new(settings, node_state)),
            events: Sender::default(),
            cache: cache.into(),
            api_address,
        }
    }

    /// Watches the cluster, serves health checks and updates the Node, until `stop` resolves. `has_predecessor` returns
    /// whether another agent still runs on the node, in which case the two share the health ports.
    pub async fn run(
        &self,
        client: &Client,
        has_predecessor: impl Fn() -> bool,
        stop: impl Future<Output = ()>,
    ) {
        let mirror = &self.mirror;
        let followed = watch::Followed { client, mirror, cache: &self.cache };
        let policies = async {
            if !mirror.borrow().settings.services_only {
                tokio::join!(
                    watch::follow::<objects::NetworkPolicy>(followed),
                    watch::follow::<objects::ClusterNetworkPolicy>(followed),
                    watch::follow::<objects::ClusterPolicyDefinition>(followed),
                    watch::follow_for_policies::<objects::Pod>(followed),
                    watch::follow_for_policies::<objects::Namespace>(followed),
                    announce::announce_pods(client, mirror),
                );
            }
        };
        let background = async {
            tokio::join!(
                watch::follow::<objects::Node>(followed),
                watch::follow::<objects::Service>(followed),
                watch::follow::<objects::EndpointSlice>(followed),
                watch::follow::<objects::ServiceCidr>(followed),
                policies,
                self.cache.keep_synced(),
                report::reconcile_node(client, mirror),
                events::report(client, self.events.subscribe()),
            )
        };
        tokio::select! {
            _ = background => {}
            () = health::serve(mirror, has_predecessor, stop) => {}
        }
    }

    /// Calls `wake` now, and whenever there may be something new to [`take`](Self::take).
    pub async fn notify_changes(&self, wake: impl Fn()) -> Infallible {
        let mut changes = self.mirror.subscribe();
        loop {
            wake();
            changes.changed().await.expect("the sender is in this feed");
        }
    }

    /// Returns the pending changes to the network and the nodes, without consuming them.
    pub fn preview(&self) -> Vec<Change> {
        self.mirror.borrow().preview()
    }

    pub fn take(&self) -> Update {
        let mut update = Update::default();
        self.mirror.send_if_modified(|mirror| {
            update = mirror.take();
            false
        });
        update
    }

    /// The reason why the mirror may be out of date, or None while every watch works.
    pub fn stale(&self) -> Option<String> {
        self.mirror.borrow().stale()
    }

    /// None unless Pods are being followed.
    pub fn pods(&self) -> Option<HashMap<Name, Arc<Endpoint>>> {
        self.mirror.borrow().pods()
    }

    /// Whether the last attempt to bind the node's health port failed.
    pub fn lacks_health_port(&self) -> bool {
        self.mirror.borrow().lacks_health_port()
    }

    /// Sets or clears this node's warning about `topic`.
    pub fn warn(&self, topic: &str, warning: Option<String>) {
        self.mirror.send_if_modified(|mirror| mirror.warn(topic, warning));
    }

    pub fn read_interfaces(&self) -> Result<()> {
        // They are read under the lock, so that an older reading cannot replace a newer one.
        let mut result = Ok(());
        self.mirror.send_if_modified(|mirror| {
            let read = || underlay::interfaces(&mut Routing::open()?, self.api_address);
            read().map_err(|error| result = Err(error)).is_ok_and(|found| mirror.set_interfaces(found))
        });
        result
    }

    pub fn set_announcements(&self, announcements: Announcements) {
        self.mirror.send_if_modified(|mirror| set(&mut mirror.policies.announcements, announcements));
    }

    pub fn set_node_state(&self, node_state: NodeState) {
        self.mirror.send_if_modified(|mirror| set(&mut mirror.node_state, node_state));
    }
}
