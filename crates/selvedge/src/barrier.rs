//! `--wait`: until every node's kernel holds a change.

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

use crate::connection::ConnectionArgs;

/// How long a node that is not connected gets to come back, as it would from a restart.
pub const ABSENCE_GRACE: Duration = Duration::from_secs(10);

/// How long a command without `--wait` waits for one answer. The server gives the nodes a second.
const BRIEF_WAIT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Waiting")]
pub struct WaitArgs {
    /// Return only when every node's kernel holds the change; fail if one refuses it or is absent
    #[arg(long)]
    pub wait: bool,
    /// How long to wait at most
    #[arg(long, default_value = "2m", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Do not wait for nodes that are not connected, but name them
    #[arg(long)]
    pub allow_absent: bool,
}

impl WaitArgs {
    /// A service's problems count only if the change `concerns` it. What it has to say goes to standard error.
    pub async fn wait(
        &self,
        connection: &ConnectionArgs,
        client: Client,
        position: Position,
        concerns: impl Fn(&ServiceName) -> bool,
    ) -> Result<()> {
        if !self.wait {
            return Ok(());
        }
        let Barrier { applied, pending, absent, mut problems, .. } =
            self.poll(connection, client, position).await?;
        problems.retain(|(_, problem)| is_relevant(problem, &concerns));
        let mut faults = Vec::new();
        for (problem, line) in describe(problems) {
            match problem.severity {
                Severity::Error => faults.push(line),
                Severity::Warning => eprintln!("warning: {line}"),
            }
        }
        if !pending.is_empty() {
            faults.push(format!("not applied in time on {}; see `selvedge status`", some(&pending)));
        }
        match (&absent[..], self.allow_absent) {
            ([], _) => {}
            (_, true) => eprintln!("warning: not connected: {}", some(&absent)),
            (_, false) => faults
                .push(format!("not connected: {}; to go on without them, add --allow-absent", some(&absent))),
        }
        if !faults.is_empty() {
            bail!("the change is stored, but is not in force everywhere:\n  {}", faults.join("\n  "));
        }
        eprintln!("in force on {}", counted(applied, "node"));
        Ok(())
    }

    /// Outlasts a restart of the server.
    async fn poll(
        &self,
        connection: &ConnectionArgs,
        mut client: Client,
        position: Position,
    ) -> Result<Barrier> {
        let start = Instant::now();
        let mut absent_since = None;
        loop {
            let out_of_time = start.elapsed() >= self.timeout;
            match client.call(Await { position }).await {
                Ok(barrier) => {
                    absent_since =
                        (!barrier.absent.is_empty()).then(|| absent_since.unwrap_or_else(Instant::now));
                    let awaits_absent = !self.allow_absent
                        && absent_since.is_some_and(|since| since.elapsed() < ABSENCE_GRACE);
                    if out_of_time || (barrier.pending.is_empty() && !awaits_absent) {
                        return Ok(barrier);
                    }
                }
                Err(error) if out_of_time || matches!(error, Error::Refused(_)) => {
                    bail!("the change is stored, but whether it is in force is not known: {error}")
                }
                Err(_) => client = connection.connect().await.unwrap_or(client),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Prints what the connected nodes report within a moment, all as warnings. It says nothing of those that take longer.
pub async fn warn_of_problems(client: &Client, position: Position, concerns: impl Fn(&ServiceName) -> bool) {
    let Ok(Ok(Barrier { mut problems, .. })) = timeout(BRIEF_WAIT, client.call(Await { position })).await
    else {
        return;
    };
    problems.retain(|(_, problem)| is_relevant(problem, &concerns));
    for (_, line) in describe(problems) {
        eprintln!("warning: {line}");
    }
}

fn is_relevant(problem: &Problem, concerns: impl Fn(&ServiceName) -> bool) -> bool {
    match &problem.subject {
        Subject::Service(name) => concerns(name),
        Subject::Node(_) | Subject::Record(_) => true,
    }
}

/// Each problem once, as a line that names the nodes that have it.
pub fn describe(problems: impl IntoIterator<Item = (NodeName, Problem)>) -> Vec<(Problem, String)> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    problems.into_iter().for_each(|(node, problem)| nodes.entry(problem).or_default().push(node));
    let line = |(problem, nodes): (Problem, Vec<NodeName>)| {
        let line = match (&problem.subject, &nodes[..]) {
            (Subject::Node(subject), [node]) if subject == node => problem.to_string(),
            _ => format!("on {}: {problem}", some(&nodes)),
        };
        (problem, line)
    };
    nodes.into_iter().map(line).collect()
}
