//! `--wait`: waits until every node has applied a change to its kernel.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use selvedge_model::{
    NodeName, Problem, ServiceName, Severity, Subject,
    words::{counted, some},
};
use selvedge_protocol::{
    Client, Error, Position,
    call::{Await, Barrier},
};
use tokio::time::timeout;

use crate::{connection::ConnectionArgs, progress::Progress};

/// How long to wait for a disconnected node, which may only be restarting.
pub const ABSENCE_GRACE: Duration = Duration::from_secs(10);

/// How long a command without `--wait` waits for the nodes' problems. The server itself waits a second for the nodes.
const WARNING_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Waiting")]
pub struct WaitArgs {
    /// Wait until every node has applied the change; fail if a node rejects it or is not connected
    #[arg(long)]
    pub wait: bool,
    /// Maximum time to wait
    #[arg(long, default_value = "2m", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// List nodes that are not connected instead of waiting for them
    #[arg(long)]
    pub allow_absent: bool,
}

impl WaitArgs {
    /// Does nothing without `--wait`. A service's problems are reported only if `is_affected` selects the service. All
    /// output goes to standard error.
    pub async fn wait(
        &self,
        connection: &ConnectionArgs,
        client: Client,
        position: Position,
        is_affected: impl Fn(&ServiceName) -> bool,
    ) -> Result<()> {
        if !self.wait {
            return Ok(());
        }
        let Barrier { applied, pending, absent, mut problems, .. } =
            self.poll(connection, client, position).await?;
        problems.retain(|(_, problem)| is_relevant(problem, &is_affected));
        let mut errors = Vec::new();
        for (problem, line) in describe(problems) {
            match problem.severity {
                Severity::Error => errors.push(line),
                Severity::Warning => eprintln!("warning: {line}"),
            }
        }
        if !pending.is_empty() {
            errors.push(format!("timed out waiting for {}; see `selvedge status`", some(&pending)));
        }
        match (&absent[..], self.allow_absent) {
            ([], _) => {}
            (_, true) => eprintln!("warning: not connected: {}", some(&absent)),
            (_, false) => errors.push(format!(
                "not connected: {}; use --allow-absent to continue without them",
                some(&absent)
            )),
        }
        if !errors.is_empty() {
            bail!("the change was saved, but not every node has applied it:\n  {}", errors.join("\n  "));
        }
        eprintln!("applied on {}", counted(applied, "node"));
        Ok(())
    }

    /// Reconnects if the server restarts.
    async fn poll(
        &self,
        connection: &ConnectionArgs,
        mut client: Client,
        position: Position,
    ) -> Result<Barrier> {
        let start = Instant::now();
        let mut absent_since = None;
        let progress = Progress::start();
        loop {
            let timed_out = start.elapsed() >= self.timeout;
            match client.call(Await { position }).await {
                Ok(barrier) => {
                    absent_since =
                        (!barrier.absent.is_empty()).then(|| absent_since.unwrap_or_else(Instant::now));
                    let awaits_absent = !self.allow_absent
                        && absent_since.is_some_and(|since| since.elapsed() < ABSENCE_GRACE);
                    if timed_out || (barrier.pending.is_empty() && !awaits_absent) {
                        return Ok(barrier);
                    }
                    let lagging =
                        [("not applied yet on", &barrier.pending), ("not connected:", &barrier.absent)];
                    let lagging = lagging.into_iter().filter(|(_, nodes)| !nodes.is_empty());
                    progress.set(lagging.map(|(what, nodes)| format!("{what} {}", some(nodes))));
                }
                Err(error) if timed_out || matches!(error, Error::Refused(_)) => {
                    bail!("the change was saved, but its rollout status is unknown: {error}")
                }
                Err(error) => {
                    progress.set([error.to_string()]);
                    client = connection.connect().await.unwrap_or(client);
                }
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Prints, as warnings, the problems that connected nodes report within [`WARNING_TIMEOUT`]. Slower nodes are ignored.
pub async fn warn_of_problems(
    client: &Client,
    position: Position,
    is_affected: impl Fn(&ServiceName) -> bool,
) {
    let Ok(Ok(Barrier { mut problems, .. })) =
        timeout(WARNING_TIMEOUT, client.call(Await { position })).await
    else {
        return;
    };
    problems.retain(|(_, problem)| is_relevant(problem, &is_affected));
    for (_, line) in describe(problems) {
        eprintln!("warning: {line}");
    }
}

fn is_relevant(problem: &Problem, is_affected: impl Fn(&ServiceName) -> bool) -> bool {
    match &problem.subject {
        Subject::Service(name) => is_affected(name),
        Subject::Node(_) | Subject::Policy(_) | Subject::Record(_) => true,
    }
}

/// Groups equal problems, and returns each with a line of text that names the nodes that report it.
pub fn describe(problems: impl IntoIterator<Item = (NodeName, Problem)>) -> Vec<(Problem, String)> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (node, problem) in problems {
        nodes.entry(problem).or_default().push(node);
    }
    let line = |(problem, nodes): (Problem, Vec<NodeName>)| {
        let line = match (&problem.subject, &nodes[..]) {
            (Subject::Node(subject), [node]) if subject == node => problem.to_string(),
            _ => format!("on {}: {problem}", some(&nodes)),
        };
        (problem, line)
    };
    nodes.into_iter().map(line).collect()
}
