//! `drain --wait`: waits until no node sends new connections to the target, and then until the open ones have closed.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use selvedge_model::{
    NodeName, Severity,
    words::{counted, some},
};
use selvedge_protocol::{
    Client, Error, Position,
    call::{Await, Barrier, COUNTING_TIME, CountConnections, DrainReport, GetDrainReport},
};

use super::{Args, Target, read};
use crate::{
    barrier::{ABSENCE_GRACE, describe},
    progress::Progress,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

struct Wait<'a> {
    args: &'a Args,
    target: &'a Target,
    position: Position,
    /// Whether `position` was read after every affected service was seen to have another backend.
    has_other_backends: bool,
    request: Option<CountRequest>,
}

/// A request to count the target's connections. The count is valid only if it began after every node had stopped
/// sending new connections to the target.
struct CountRequest {
    number: u64,
    at: Instant,
    absent: Vec<NodeName>,
}

/// What the drain is still waiting for.
#[derive(Default)]
struct Blockers {
    reasons: Vec<String>,
    /// Whether one of the reasons is a node that is not connected.
    includes_absent_node: bool,
    /// Disconnected nodes that the drain does not wait for.
    skipped: Vec<NodeName>,
}

/// Reconnects if the server restarts, and returns the client that is connected at the end.
pub async fn until_drained(
    args: &Args,
    mut client: Client,
    target: &Target,
    position: Position,
) -> Result<Client> {
    let mut wait = Wait { args, target, position, has_other_backends: false, request: None };
    let start = Instant::now();
    let progress = Progress::start();
    let mut absent_since = None;
    let mut blockers = Blockers {
        reasons: vec![format!("node {} has not reported its open connections yet", target.node)],
        ..Blockers::default()
    };
    loop {
        match wait.poll(&client).await {
            Ok(Some(Blockers { reasons, skipped, .. })) if reasons.is_empty() => {
                if !skipped.is_empty() {
                    eprintln!("warning: not connected: {}", some(&skipped));
                }
                return Ok(client);
            }
            Ok(Some(latest)) => blockers = latest,
            Ok(None) => {}
            Err(error @ Error::Refused(_)) => {
                bail!("{target} is draining, but its progress is unknown: {error}")
            }
            Err(error) => {
                blockers = Blockers { reasons: vec![error.to_string()], ..Blockers::default() };
                wait.request = None;
                client = args.connection.connect().await.unwrap_or(client);
            }
        }
        absent_since = blockers.includes_absent_node.then(|| absent_since.unwrap_or_else(Instant::now));
        if start.elapsed() >= args.wait.timeout
            || absent_since.is_some_and(|since| since.elapsed() >= ABSENCE_GRACE)
        {
            bail!("{target} is draining, but is not drained yet:\n  {}", blockers.reasons.join("\n  "));
        }
        progress.set(blockers.reasons.clone());
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

impl Wait<'_> {
    /// Returns None until the target's node has reported its connections.
    async fn poll(&mut self, client: &Client) -> Result<Option<Blockers>, Error> {
        let node = &self.target.node;
        let Barrier { pending, absent, mut problems, .. } =
            client.call(Await { position: self.position }).await?;
        if !pending.is_empty() {
            self.request = None;
            problems.retain(|(node, problem)| pending.contains(node) && problem.severity == Severity::Error);
            let lag = format!("new connections may still come from {}", some(&pending));
            let reasons =
                [lag].into_iter().chain(describe(problems).into_iter().map(|(_, line)| line)).collect();
            return Ok(Some(Blockers { reasons, ..Blockers::default() }));
        }
        if absent.contains(node) {
            self.request = None;
            let reason = format!("not connected: {node}, the only node that can count the open connections");
            return Ok(Some(self.absent_nodes(Some(reason), absent)));
        }

        let request = match self
            .request
            .take()
            .filter(|request| request.absent == absent && request.at.elapsed() < COUNTING_TIME / 2)
        {
            Some(request) => request,
            None => {
                let to_probe = if self.args.wait.allow_absent { Vec::new() } else { absent.clone() };
                let number = client.call(CountConnections { node: node.clone(), absent: to_probe }).await?;
                CountRequest { number, at: Instant::now(), absent: absent.clone() }
            }
        };
        let number = self.request.insert(request).number;
        let report = client.call(GetDrainReport { node: node.clone() }).await?;
        let Some(report) = report.filter(|report| report.number >= number) else { return Ok(None) };

        // A node that has not received the replacement backend yet still falls back to the target, so all nodes must
        // first reach a position that includes the replacement.
        let is_last = report.last_of.keys().any(|id| self.target.covers(id));
        if !is_last && !self.has_other_backends {
            self.position = read(client).await?.position;
            self.has_other_backends = true;
            self.request = None;
            return Ok(None);
        }
        self.has_other_backends = !is_last;
        Ok(Some(self.blockers(report, absent)))
    }

    fn blockers(
        &self,
        DrainReport { open, last_of, mut alive, .. }: DrainReport,
        absent: Vec<NodeName>,
    ) -> Blockers {
        alive.retain(|node| absent.contains(node));
        let reason = (!alive.is_empty()).then(|| {
            format!(
                "not connected: {}, which is still up and may send new connections to the target",
                some(&alive)
            )
        });
        let mut blockers = self.absent_nodes(reason, absent);

        let last_of = last_of.iter().filter(|(id, _)| self.target.covers(id) && !self.args.allow_last);
        let services = Vec::from_iter(last_of.flat_map(|(_, services)| services).collect::<BTreeSet<_>>());
        blockers.reasons.extend((!services.is_empty()).then(|| {
            format!("no other backend is ready in {}; start one, or use --allow-last", some(&services))
        }));
        let open: usize = open.iter().filter(|(id, _)| self.target.covers(id)).map(|(_, open)| open).sum();
        blockers.reasons.extend((open > 0).then(|| format!("{} still open", counted(open, "connection"))));
        blockers
    }

    /// `reason` says why the drain must wait for the `absent` nodes, if it must. `--allow-absent` overrides it.
    fn absent_nodes(&self, reason: Option<String>, absent: Vec<NodeName>) -> Blockers {
        let reason = reason
            .filter(|_| !self.args.wait.allow_absent)
            .map(|reason| format!("{reason}; use --allow-absent to continue anyway"));
        Blockers { includes_absent_node: reason.is_some(), reasons: Vec::from_iter(reason), skipped: absent }
    }
}
