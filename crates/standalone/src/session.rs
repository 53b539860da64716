//! The node's connection to the server: joins, watches and reports, and reconnects when that fails.

use std::{
    convert::Infallible,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use selvedge_agent::{
    Backoff, EventSender, Options,
    underlay::{self, Preferences},
};
use selvedge_model::Underlay;
use selvedge_protocol::{
    Client, Continuity, Credentials, Error, Position, Record, Token,
    call::{Announce, Join, Preview, Refusal},
    check_order,
    record::{Key, NodeRecord},
};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::{event::Event, identity::Identity, outbox::Outbox, quarantine::addresses_in};

const RECONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
/// A connection that has lasted this long resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const RENEWAL_CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// Beyond this many, the session stops reading, and the server sends a snapshot in place of its backlog.
const MAX_QUEUED_UPDATES: usize = 256;

pub enum End {
    Removed,
    /// The node was never a member, and cannot become one.
    Refused(anyhow::Error),
}

pub struct Session {
    identity: Identity,
    token: Option<Token>,
    preferences: Preferences,
    /// The address that this process last announced.
    announced: Option<IpAddr>,
    /// The position of the last update that was sent to the source.
    position: Option<Position>,
    /// Whether the server may have rejected the certificate, even if it is valid by this node's clock.
    must_renew: bool,
    events: EventSender<Event>,
    outbox: Outbox,
}

impl Session {
    pub fn new(
        options: &Options,
        token: Option<Token>,
        identity: Identity,
        position: Option<Position>,
        events: EventSender<Event>,
        outbox: Outbox,
    ) -> Self {
        Self {
            identity,
            token,
            preferences: options.for_underlay(),
            announced: None,
            position,
            must_renew: false,
            events,
            outbox,
        }
    }

    /// A member keeps retrying after any response but its own removal, because its workloads need the agent either way.
    pub async fn run(mut self) -> End {
        let mut backoff = RECONNECT_BACKOFF;
        loop {
            let started = Instant::now();
            let mut interfaces = self.outbox.interfaces.subscribe();
            let Err(error) = self.attempt().await;
            let is_member = self.identity.credentials.certificate.is_some();
            match error {
                Error::Refused(Refusal::Removed) => return End::Removed,
                Error::Refused(Refusal::Denied(_)) | Error::OtherCluster(_) if !is_member => {
                    return End::Refused(anyhow::Error::new(error).context("cannot join"));
                }
                _ => _ = self.events.send(Event::Offline(error.to_string())),
            }
            // A server that responds may still be unable to serve this node, so the next one comes first.
            if !matches!(error, Error::Unreachable(_)) {
                self.identity.credentials.servers.rotate_left(1);
            }
            if started.elapsed() > STABLE_AFTER {
                backoff.reset();
            }
            // A new address or route may be what was missing.
            _ = timeout(backoff.next_delay_with_jitter(), interfaces.changed()).await;
        }
    }

    async fn attempt(&mut self) -> Result<Infallible, Error> {
        if self.must_renew || self.identity.credentials.needs_renewal(SystemTime::now()) {
            self.join().await?;
        }
        let mut interfaces = self.outbox.interfaces.subscribe();
        let announced = self.announce().await;
        self.must_renew = matches!(announced, Err(Error::Broken(_) | Error::Refused(Refusal::NotAMember)));
        let (client, underlay, mut aliases) = announced?;
        self.announced = Some(underlay.address);
        let mut watch = client.watch(self.position).await?;

        let Self { position, events, outbox, identity, preferences, .. } = self;
        let (queue_slots, own_key) =
            (Arc::new(Semaphore::new(MAX_QUEUED_UPDATES)), Key::Node(identity.name.clone()).to_string());
        let mut forward = async || {
            let update = watch.next().await?;
            let permit = queue_slots.clone().acquire_owned().await.map_err(broken)?;
            if update.records.iter().any(|record| record.key == own_key && contradicts(record, underlay)) {
                return Err(broken("another machine has spoken for this node"));
            }
            match check_order(position.take(), &update).map_err(broken)? {
                Continuity::Continues => {}
                Continuity::Restored => tracing::warn!("the server's store was restored to an earlier state"),
                Continuity::OtherStore => tracing::warn!("the server has a different store than before"),
            }
            *position = update.position;
            events.send(Event::Update(update, permit));
            Ok(())
        };
        // Nothing is reported until the first update has shown that the node's record is this machine's.
        forward().await?;
        let follow = async {
            loop {
                forward().await?;
            }
        };
        let expire = async {
            sleep(RENEWAL_CHECK_INTERVAL).await;
            while !identity.credentials.needs_renewal(SystemTime::now()) {
                sleep(RENEWAL_CHECK_INTERVAL).await;
            }
            Err(broken("the certificate is due for renewal"))
        };
        let follow_underlay = async {
            loop {
                interfaces.changed().await.map_err(broken)?;
                if preferences.detect(client.server().ip()).map_err(local_error)? != underlay {
                    return Err(broken("this node's address or MTU has changed"));
                }
                let now = underlay::aliases(underlay.address).map_err(local_error)?;
                if std::mem::replace(&mut aliases, now.clone()) != now {
                    client
                        .call(Announce {
                            underlay,
                            aliases: now,
                            former_address: None,
                            enforces_policy: true,
                            isolates_networks: true,
                        })
                        .await?;
                }
            }
        };
        tokio::select! {
            end = follow_underlay => end,
            end = follow => end,
            end = report(&client, outbox) => end,
            end = expire => end,
            never = outbox.rollout.confirm(&client) => match never {},
            never = outbox.quarantine.confirm(&client, &outbox.progress) => match never {},
        }
    }

    /// Connects without the certificate, which may have expired, and gets a new one.
    async fn join(&mut self) -> Result<(), Error> {
        let client =
            Client::connect(&Credentials { certificate: None, ..self.identity.credentials.clone() }).await?;
        let server = client.server().ip().to_canonical();
        let secret = self.token.as_ref().map(|token| token.secret.clone());
        if let (Some(secret), None) = (secret.clone(), &self.identity.credentials.certificate) {
            let advice = |kind: &str| format!("create the cluster with another --{kind}-range");
            underlay::check_no_overlap(&client.call(Preview { secret }).await?, server, advice)
                .map_err(local_error)?;
        }
        let underlay = self.preferences.detect(server).map_err(local_error)?;
        let join = Join {
            name: self.identity.name.clone(),
            signing_request: self.identity.credentials.signing_request().map_err(local_error)?,
            secret,
            underlay,
            subnets: self.outbox.subnets.borrow().clone(),
        };
        self.identity.credentials.certificate = Some(client.call(join).await?);
        if let Err(error) = self.identity.save() {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }

    /// Connects, and returns the client with the underlay and the aliases that it announced.
    async fn announce(&self) -> Result<(Client, Underlay, Vec<IpAddr>), Error> {
        let client = Client::connect(&self.identity.credentials).await?;
        let underlay = self.preferences.detect(client.server().ip()).map_err(local_error)?;
        let aliases = underlay::aliases(underlay.address).map_err(local_error)?;
        client
            .call(Announce {
                underlay,
                aliases: aliases.clone(),
                former_address: self.announced,
                enforces_policy: true,
                isolates_networks: true,
            })
            .await?;
        Ok((client, underlay, aliases))
    }
}

/// Sends everything once, and then whatever changes. Workloads go first, so a node that says that it has
/// applied a change has also reported the workloads that it had by then.
async fn report(client: &Client, outbox: &Outbox) -> Result<Infallible, Error> {
    let (mut report, mut progress) = (outbox.report.subscribe(), outbox.progress.subscribe());
    let mut key = outbox.key.subscribe();
    key.mark_changed();
    report.mark_changed();
    progress.mark_changed();
    loop {
        tokio::select! {
            biased;
            _ = key.changed() => {
                let newest = *key.borrow_and_update();
                if let Some(call) = newest {
                    client.call(call).await?;
                }
            }
            _ = report.changed() => {
                let newest = {
                    let borrowed = report.borrow_and_update();
                    outbox.quarantine.note_sent(&borrowed);
                    borrowed.clone()
                };
                let addresses = addresses_in(&newest);
                client.call(newest).await?;
                outbox.quarantine.note_stored(addresses);
            }
            _ = progress.changed() => {
                let newest = progress.borrow_and_update().clone();
                client.call(newest).await?;
            }
        }
    }
}

/// Whether a node's record differs from what the node announced.
fn contradicts(record: &Record, announced: Underlay) -> bool {
    let stored = record.value.as_ref().and_then(|value| serde_json::from_slice::<NodeRecord>(value).ok());
    stored.is_some_and(|NodeRecord { node, .. }| {
        announced != Underlay { address: node.address, mtu: node.mtu, direct: node.direct }
    })
}

fn broken(reason: impl ToString) -> Error {
    Error::Broken(reason.to_string())
}

fn local_error(error: anyhow::Error) -> Error {
    Refusal::Denied(format!("{error:#}")).into()
}
