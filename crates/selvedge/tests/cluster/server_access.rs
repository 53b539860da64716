//! Authentication and authorisation at the server. For the overlay, see `spoofing`.

pub mod floods;

use std::{fs, time::SystemTime};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_files::Stored;
use selvedge_lab::{Daemon, Host, eventually};
use selvedge_model::{NodeName, ServiceName, Underlay, Workload, WorkloadId};
use selvedge_protocol::{
    Client, Credentials,
    call::{
        Apply, ApplyAndPrune, Backup, ConnectedNodes, CountConnections, DeleteNodes, DeleteServices, Drain,
        Join, Preview, Read, Report, RotateAdmin, ShowToken,
    },
    wire::Chunk,
};
use tokio::runtime::Builder;
use tokio_stream::StreamExt;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, fails_with, log, status},
    list,
};

pub fn tests() -> Vec<Test> {
    let mut tests = list![
        a_token_can_be_replaced_and_can_expire,
        a_node_can_write_only_its_own_records_and_only_while_it_is_a_member,
        an_oversized_or_endless_request_is_refused,
        no_secret_is_logged_or_open_to_others,
    ];
    tests.extend(floods::tests());
    tests
}

pub fn credentials(node: &Host) -> Result<Credentials> {
    Ok(Credentials::load(&node.path("state/node.json"))?.unwrap())
}

pub fn connected(
    from: &Host,
    credentials: &Credentials,
    work: impl AsyncFnOnce(Client) -> Result<()> + Send,
) -> Result<()> {
    from.namespace.enter(|| {
        Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(async { work(Client::connect(credentials).await?).await })
    })
}

fn a_token_can_be_replaced_and_can_expire(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let stranger = bed.lab.add_host("stranger")?;
    let server = bed.server.addresses[0].to_string();
    let join = |token: &str| stranger.selvedge(["agent", "--server", &server, "--token", token.trim()], b"");
    let old = bed.selvedge("token")?;
    let expired = bed.selvedge("token --rotate --lifetime 1ms")?;
    fails_with(join(&old), "was replaced")?;
    fails_with(join(&expired), "the token has expired")?;

    // Nodes that have joined need no token, and a rotated token survives a restart of the server.
    bed.restart(&bed.nodes[0].clone(), Signal::TERM)?;
    let new = bed.selvedge("token --rotate --lifetime 1h")?;
    bed.restart(&bed.server.clone(), Signal::KILL)?;
    assert_eq!(fs::read_to_string(bed.server.path("state/token"))?, new);
    bed.add_node()?;
    bed.await_sync()
}

fn a_node_can_write_only_its_own_records_and_only_while_it_is_a_member(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let victim = bed.workload(1, "web")?;
    let thief = bed.nodes[0].clone();
    bed.stop(&thief, Signal::TERM)?;
    let own = credentials(&thief)?;
    let other = NodeName::new("node1");
    let before = bed.get("workloads")?;
    let refused = |result: Result<(), _>, words| {
        fails_with(result.map_err(anyhow::Error::new::<selvedge_protocol::Error>), words)
    };
    let join = |name: &str, secret| {
        let underlay = Underlay { address: thief.addresses[0], mtu: 1500, direct: None };
        Join {
            name: NodeName::new(name),
            signing_request: own.signing_request().unwrap(),
            secret,
            underlay,
            subnets: Vec::new(),
        }
    };
    let token = bed.selvedge("token")?.trim().rsplit('-').next().map(String::from);

    connected(&thief, &own, async |client| {
        let workload = Workload {
            name: "web".into(),
            created: SystemTime::now().into(),
            addresses: victim.addresses.clone(),
            ..Workload::default()
        };
        client
            .call(Report { workloads: [(WorkloadId::new("stolen"), workload)].into(), ..Report::default() })
            .await?;
        refused(
            client.call(Drain { workload: "web".into(), draining: true }).await.map(drop),
            "only that node",
        )?;
        refused(
            client.call(CountConnections { node: other.clone(), absent: Vec::new() }).await.map(drop),
            "only that node",
        )?;
        refused(client.call(join("node1", None)).await.map(drop), "does not know this node")?;
        refused(client.call(join("node1", token.clone())).await.map(drop), "is already named")?;
        for result in [
            client.call(Apply { services: Vec::new(), dry_run: false }).await.map(drop),
            client
                .call(ApplyAndPrune { apply: Apply { services: Vec::new(), dry_run: false }, limit: Some(9) })
                .await
                .map(drop),
            client.call(DeleteServices { names: vec![ServiceName::new("web")] }).await.map(drop),
            client.call(DeleteNodes { names: vec![other.clone()] }).await.map(drop),
            client.call(ShowToken::default()).await.map(drop),
            client.call(RotateAdmin {}).await.map(drop),
            client.call(Backup {}).await.map(drop),
            client.call(ConnectedNodes { after: None }).await.map(drop),
        ] {
            refused(result, "can only read")?;
        }
        Ok(())
    })?;
    assert_eq!(bed.get("workloads")?, before);

    bed.selvedge("delete node node0")?;
    connected(&thief, &own, async |client| {
        refused(client.call(Read { services: None }).await.map(drop), "was removed")?;
        refused(client.watch(None).await.map(drop), "was removed")?;
        refused(client.call(join("node0", token.clone())).await.map(drop), "was removed")
    })
}

fn an_oversized_or_endless_request_is_refused(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let member = credentials(&bed.nodes[0])?;
    let stranger = Credentials { certificate: None, ..member.clone() };
    for (credentials, bytes) in [(&stranger, 100 << 10), (&member, 17 << 20)] {
        connected(&bed.client, credentials, async |client| {
            fails_with(
                client.call(Preview { secret: "x".repeat(bytes) }).await.map_err(Into::into),
                "over the limit",
            )
        })?;
    }
    connected(&bed.client, &stranger, async |client| {
        let unending = |bytes: usize, count| {
            tokio_stream::iter(vec![Chunk { data: vec![b' '; bytes].into(), last: false }; count])
                .chain(tokio_stream::pending())
        };
        let (flood, trickle) = tokio::join!(client.send(unending(1000, 1000)), client.send(unending(1, 1)));
        fails_with(flood.map_err(Into::into), "over the limit")?;
        fails_with(trickle.map_err(Into::into), "took too long")
    })?;
    bed.await_sync()
}

fn no_secret_is_logged_or_open_to_others(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(
        env,
        Setup {
            nodes: 1,
            server: &["--log-level", "debug", "--hide-token"],
            agent: &["--log-level", "debug"],
            ..PLAIN
        },
    )?;
    let server = bed.server.clone();
    let node = bed.nodes[0].clone();
    let mut secrets = vec![bed.selvedge("token")?, bed.selvedge("token --rotate")?];
    bed.selvedge(&format!("backup {}", server.path("state/backup.json").display()))?;

    // Starts the server as systemd does, with its output going to the journal.
    bed.stop(&server, Signal::TERM)?;
    let line = "exec 3>&1; JOURNAL_STREAM=$(stat -c %d:%i - <&3) exec selvedge server";
    let daemon = Daemon::start(&server, server.command("sh").args(["-c", line]), "log")?;
    eventually(|| bed.await_sync())?;
    assert!(daemon.output().contains("--token TOKEN"));

    let output = [
        log(&server),
        log(&node),
        status(&node)?.to_string(),
        bed.selvedge("status")?,
        bed.get("nodes")?.to_string(),
    ]
    .concat();
    for token in &mut secrets {
        *token = token.trim().rsplit('-').next().unwrap().into();
    }
    secrets.extend(["PRIVATE KEY".into(), credentials(&node)?.key.lines().nth(1).unwrap().into()]);
    assert!(output.contains("the token was replaced"));
    assert_eq!(secrets.iter().find(|secret| output.contains(*secret)), None);
    let directories =
        [server.path("state"), node.path("state"), node.path("run")].map(|path| path.display().to_string());
    assert_eq!(server.shell(&format!("find {} -perm /077", directories.join(" ")))?, "");
    Ok(())
}
