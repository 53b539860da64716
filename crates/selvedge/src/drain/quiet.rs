//! `drain --wait`: until no kernel sends new connections to the target, and then until the open ones have ended.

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
use crate::barrier::{ABSENCE_GRACE, describe};

const POLL: Duration = Duration::from_millis(50);
/// Progress is shown no more often than this, and not at all for a wait that is shorter.
const SHOWN_EVERY: Duration = Duration::from_secs(1);

struct Wait<'a> {
    args: &'a Args,
    target: &'a Target,
    position: Position,
    /// Whether `position` is from after each service was found to have another backend.
    has_successors: bool,
    asked: Option<Asked>,
}

/// A count holds only if it began after the last kernel had stopped.
struct Asked {
    number: u64,
    at: Instant,
    absent: Vec<NodeName>,
}

/// What is still waited for.
#[derive(Default)]
struct Remainder {
    reasons: Vec<String>,
    /// Whether one of them is a node that is not connected.
    is_for_absent: bool,
    /// The nodes that are not waited for.
    skipped: Vec<NodeName>,
}

/// Outlasts a restart of the server, and returns the client that it ended with.
pub async fn wait(args: &Args, mut client: Client, target: &Target, position: Position) -> Result<Client> {
    let (mut wait, start) =
        (Wait { args, target, position, has_successors: false, asked: None }, Instant::now());
    let (mut shown, mut shown_at, mut absent_since) = (Vec::new(), start, None);
    let mut known = Remainder {
        reasons: vec![format!("node {} has not counted its connections", target.node)],
        ..Remainder::default()
    };
    loop {
        match wait.look(&client).await {
            Ok(Some(Remainder { reasons, skipped, .. })) if reasons.is_empty() => {
                if !skipped.is_empty() {
                    eprintln!("warning: not connected: {}", some(&skipped));
                }
                return Ok(client);
            }
            Ok(Some(remainder)) => known = remainder,
            Ok(None) => {}
            Err(error @ Error::Refused(_)) => {
                bail!("{target} is draining, but how far is not known: {error}")
            }
            Err(error) => {
                known = Remainder { reasons: vec![error.to_string()], ..Remainder::default() };
                wait.asked = None;
                client = args.connection.connect().await.unwrap_or(client);
            }
        }
        absent_since = known.is_for_absent.then(|| absent_since.unwrap_or_else(Instant::now));
        if start.elapsed() >= args.wait.timeout
            || absent_since.is_some_and(|since| since.elapsed() >= ABSENCE_GRACE)
        {
            bail!("{target} is draining, but is not drained yet:\n  {}", known.reasons.join("\n  "));
        }
        if shown != known.reasons && shown_at.elapsed() >= SHOWN_EVERY {
            (shown, shown_at) = (known.reasons.clone(), Instant::now());
            shown.iter().for_each(|reason| eprintln!("waiting: {reason}"));
        }
        tokio::time::sleep(POLL).await;
    }
}

impl Wait<'_> {
    /// None while the target's node has yet to count.
    async fn look(&mut self, client: &Client) -> Result<Option<Remainder>, Error> {
        let node = &self.target.node;
        let Barrier { pending, absent, mut problems, .. } =
            client.call(Await { position: self.position }).await?;
        if !pending.is_empty() {
            self.asked = None;
            problems.retain(|(node, problem)| pending.contains(node) && problem.severity == Severity::Error);
            let lag = format!("new connections may still come from {}", some(&pending));
            let reasons =
                [lag].into_iter().chain(describe(problems).into_iter().map(|(_, line)| line)).collect();
            return Ok(Some(Remainder { reasons, ..Remainder::default() }));
        }
        if absent.contains(node) {
            self.asked = None;
            let why = format!("not connected: {node}, which alone can count the connections");
            return Ok(Some(self.without(Some(why), absent)));
        }

        let asked =
            match self.asked.take().filter(|it| it.absent == absent && it.at.elapsed() < COUNTING_TIME / 2) {
                Some(asked) => asked,
                None => {
                    let doubted = if self.args.wait.allow_absent { Vec::new() } else { absent.clone() };
                    let number =
                        client.call(CountConnections { node: node.clone(), absent: doubted }).await?;
                    Asked { number, at: Instant::now(), absent: absent.clone() }
                }
            };
        let number = self.asked.insert(asked).number;
        let tally = client.call(GetDrainReport { node: node.clone() }).await?;
        let Some(tally) = tally.filter(|tally| tally.number >= number) else { return Ok(None) };

        // A node that has not heard of the successor still falls back on the target.
        let is_last = tally.last_of.keys().any(|id| self.target.covers(id));
        if !is_last && !self.has_successors {
            (self.position, self.has_successors, self.asked) = (read(client).await?.position, true, None);
            return Ok(None);
        }
        self.has_successors = !is_last;
        Ok(Some(self.judge(tally, absent)))
    }

    fn judge(
        &self,
        DrainReport { open, last_of, mut alive, .. }: DrainReport,
        absent: Vec<NodeName>,
    ) -> Remainder {
        alive.retain(|node| absent.contains(node));
        let why = (!alive.is_empty())
            .then(|| format!("not connected: {}, whose kernel runs and still sends to it", some(&alive)));
        let mut remainder = self.without(why, absent);

        let last_of = last_of.iter().filter(|(id, _)| self.target.covers(id) && !self.args.allow_last);
        let services = Vec::from_iter(last_of.flat_map(|(_, services)| services).collect::<BTreeSet<_>>());
        remainder.reasons.extend((!services.is_empty()).then(|| {
            format!("no other backend is ready in {}; start one, or add --allow-last", some(&services))
        }));
        let open: usize = open.iter().filter(|(id, _)| self.target.covers(id)).map(|(_, open)| open).sum();
        remainder.reasons.extend((open > 0).then(|| format!("{} still open", counted(open, "connection"))));
        remainder
    }

    /// `why` is the reason to wait for nodes that are `absent`, if there is one.
    fn without(&self, why: Option<String>, absent: Vec<NodeName>) -> Remainder {
        let why = why
            .filter(|_| !self.args.wait.allow_absent)
            .map(|why| format!("{why}; to go on anyway, add --allow-absent"));
        Remainder { is_for_absent: why.is_some(), reasons: Vec::from_iter(why), skipped: absent }
    }
}
