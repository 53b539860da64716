//! The node's side of the conversation with the server: join, watch, report, and start over when it breaks.

use std::{
    convert::Infallible,
    net::IpAddr,
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant, SystemTime},
};

use selvedge_protocol::{
    Client, Continuity, Credentials, Error, Position, Record, Token,
    call::{Announce, Join, Preview, Refusal, Underlay},
    check_order, random,
    record::{Key, NodeRecord},
};
use tokio::{sync::Semaphore, time::sleep};

use super::{News, Outbox, identity::Identity, quarantine::addresses_in};
use crate::{Options, event::Event, underlay};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const RENEWAL_CHECK: Duration = Duration::from_secs(3600);
/// Beyond this many the session stops reading, and the server sends a snapshot in place of what piles up.
const QUEUED_UPDATES: usize = 256;

pub enum End {
    Removed,
    /// The node was never a member, and cannot become one.
    Refused(anyhow::Error),
}

pub(super) struct Session {
    identity: Identity,
    token: Option<Token>,
    address: Option<IpAddr>,
    direct_routing: bool,
    /// Of the last update that was passed on.
    position: Option<Position>,
    /// Whether the server may have turned the certificate down, whatever this node's clock says of it.
    doubts_certificate: bool,
    events: Sender<Event<News>>,
    outbox: Outbox,
}

impl Session {
    pub fn new(
        options: &Options,
        token: Option<Token>,
        identity: Identity,
        position: Option<Position>,
        events: Sender<Event<News>>,
        outbox: Outbox,
    ) -> Self {
        let (address, direct_routing) = (options.address, options.direct_routing);
        Self { identity, token, address, direct_routing, position, doubts_certificate: false, events, outbox }
    }

    /// A member outlasts any answer but its own removal: its workloads need it, with a server or without.
    pub async fn run(mut self) -> End {
        let mut pause = FIRST_PAUSE;
        loop {
            let started = Instant::now();
            let Err(error) = self.attempt().await;
            let is_member = self.identity.credentials.certificate.is_some();
            match error {
                Error::Refused(Refusal::Removed) => return End::Removed,
                Error::Refused(Refusal::Denied(_)) | Error::OtherCluster(_) if !is_member => {
                    return End::Refused(anyhow::Error::new(error).context("cannot join"));
                }
                _ => _ = self.events.send(Event::News(News::Offline(error.to_string()))),
            }
            // One that answers may still be of no use.
            if !matches!(error, Error::Unreachable(_)) {
                self.identity.credentials.servers.rotate_left(1);
            }
            pause = if started.elapsed() > 5 * LONGEST_PAUSE {
                FIRST_PAUSE
            } else {
                LONGEST_PAUSE.min(2 * pause)
            };
            // Spread out, so that a restarted server is not called by all at once.
            sleep(pause.mul_f32(0.5 + f32::from(random::<1>()[0]) / 512.0)).await;
        }
    }

    async fn attempt(&mut self) -> Result<Infallible, Error> {
        if self.doubts_certificate || self.identity.credentials.needs_renewal(SystemTime::now()) {
            self.join().await?;
        }
        let mut interfaces = self.outbox.interfaces.subscribe();
        let greeted = self.greet().await;
        self.doubts_certificate =
            matches!(greeted, Err(Error::Broken(_) | Error::Refused(Refusal::NotAMember)));
        let (client, underlay, mut aliases) = greeted?;
        let mut watch = client.watch(self.position).await?;

        let Self { position, events, outbox, identity, address, direct_routing, .. } = self;
        let (room, own_key) =
            (Arc::new(Semaphore::new(QUEUED_UPDATES)), Key::Node(identity.name.clone()).to_string());
        let mut pass_on = async || {
            let update = watch.next().await?;
            let permit = room.clone().acquire_owned().await.map_err(broken)?;
            if update.records.iter().any(|record| record.key == own_key && contradicts(record, underlay)) {
                return Err(broken("another machine has spoken for this node"));
            }
            match check_order(position.take(), &update).map_err(broken)? {
                Continuity::Continues => {}
                Continuity::Restored => tracing::warn!("the server's store was restored to an earlier state"),
                Continuity::OtherStore => tracing::warn!("the server has a different store than before"),
            }
            *position = update.position;
            _ = events.send(Event::News(News::Update(update, permit)));
            Ok(())
        };
        // Nothing is reported until the first update has shown that the node's record is this machine's.
        pass_on().await?;
        let follow = async {
            loop {
                pass_on().await?;
            }
        };
        let expire = async {
            sleep(RENEWAL_CHECK).await;
            while !identity.credentials.needs_renewal(SystemTime::now()) {
                sleep(RENEWAL_CHECK).await;
            }
            Err(broken("the certificate is due for renewal"))
        };
        let resurvey = async {
            loop {
                interfaces.changed().await.map_err(broken)?;
                if underlay::survey(client.server().ip(), *address, *direct_routing).map_err(own_fault)?
                    != underlay
                {
                    return Err(broken("this node's address or MTU has changed"));
                }
                let now = underlay::aliases(underlay.address).map_err(own_fault)?;
                if std::mem::replace(&mut aliases, now.clone()) != now {
                    client.call(Announce { underlay, aliases: now }).await?;
                }
            }
        };
        tokio::select! {
            end = resurvey => end,
            end = follow => end,
            end = report(&client, outbox) => end,
            end = expire => end,
            never = outbox.quarantine.confirm(&client, &outbox.progress) => match never {},
        }
    }

    /// Without a certificate, which may have expired.
    async fn join(&mut self) -> Result<(), Error> {
        let client =
            Client::connect(&Credentials { certificate: None, ..self.identity.credentials.clone() }).await?;
        let server = client.server().ip().to_canonical();
        let secret = self.token.as_ref().map(|token| token.secret.clone());
        if let (Some(secret), None) = (secret.clone(), &self.identity.credentials.certificate) {
            let advice = |kind: &str| format!("found the cluster with another --{kind}-range");
            underlay::check_apart(&client.call(Preview { secret }).await?, server, advice)
                .map_err(own_fault)?;
        }
        let underlay = underlay::survey(server, self.address, self.direct_routing).map_err(own_fault)?;
        let join = Join {
            name: self.identity.name.clone(),
            signing_request: self.identity.credentials.signing_request().map_err(own_fault)?,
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

    /// Returns what it announced too.
    async fn greet(&self) -> Result<(Client, Underlay, Vec<IpAddr>), Error> {
        let client = Client::connect(&self.identity.credentials).await?;
        let underlay =
            underlay::survey(client.server().ip(), self.address, self.direct_routing).map_err(own_fault)?;
        let aliases = underlay::aliases(underlay.address).map_err(own_fault)?;
        client.call(Announce { underlay, aliases: aliases.clone() }).await?;
        Ok((client, underlay, aliases))
    }
}

/// Sends everything once, and then whatever changes. Workloads go first, so a node that says that it has
/// applied a change has also told of the workloads that it had by then.
async fn report(client: &Client, outbox: &Outbox) -> Result<Infallible, Error> {
    let (mut report, mut progress) = (outbox.report.subscribe(), outbox.progress.subscribe());
    report.mark_changed();
    progress.mark_changed();
    loop {
        tokio::select! {
            biased;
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

/// Whether a node's record says something else than the node announced.
fn contradicts(record: &Record, announced: Underlay) -> bool {
    let stored = record.value.as_ref().and_then(|value| serde_json::from_slice::<NodeRecord>(value).ok());
    stored.is_some_and(|NodeRecord { node, .. }| {
        announced != Underlay { address: node.address, mtu: node.mtu, direct: node.direct }
    })
}

fn broken(why: impl ToString) -> Error {
    Error::Broken(why.to_string())
}

fn own_fault(error: anyhow::Error) -> Error {
    Refusal::Denied(format!("{error:#}")).into()
}
