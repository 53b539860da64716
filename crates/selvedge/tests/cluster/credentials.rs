//! Tokens and keys: their lifetime, their rotation, and that no restore revives a revoked one.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_files::Stored;
use selvedge_lab::{Daemon, Host, eventually};
use selvedge_protocol::{
    Credentials, Token,
    call::{Backup, Preview, Read, Request},
    wire::Chunk,
};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    Test, TestEnv,
    backups::{back_up, restore, script},
    bed::{Bed, Caller, PLAIN, Setup, fails_with, log},
    server_access::connected,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_token_lasts_a_day_unless_asked_otherwise,
        an_expired_token_is_not_printed_and_a_fresh_one_is,
        a_leaked_admin_json_can_be_replaced,
        a_restore_over_the_store_undoes_no_revocation,
        a_restore_over_a_lost_store_undoes_no_revocation,
        an_old_copy_of_the_store_undoes_no_revocation,
        a_restore_on_a_new_machine_replaces_the_credentials_and_names_the_nodes,
        a_remote_etcd_without_tls_needs_the_plaintext_flag["etcd"],
        no_secret_is_written_through_a_planted_file,
    ]
}

const NO_NODES: Setup = Setup { nodes: 0, ..PLAIN };

/// Succeeds if the server accepts the token.
fn try_token(bed: &Bed, token: &str) -> Result<()> {
    let Token { authority, secret } = token.parse()?;
    let newcomer = Credentials::generate(vec![bed.server.addresses[0].to_string().parse()?], authority)?;
    connected(&bed.client, &newcomer, async |client| Ok(client.call(Preview { secret }).await.map(drop)?))
}

fn try_credentials(bed: &Bed, credentials: &Credentials) -> Result<()> {
    connected(&bed.client, credentials, async |client| {
        Ok(client.call(Read { services: None }).await.map(drop)?)
    })
}

fn load(host: &Host, name: &str) -> Result<Credentials> {
    Credentials::load(&host.path(name))?.context("there is no such file")
}

fn a_token_lasts_a_day_unless_asked_otherwise(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, NO_NODES)?;
    let hours_left = |flags: &str| -> Result<Option<u64>> {
        let output = script(&bed.server, &format!("selvedge token {flags} 2>&1 >/dev/null"))?;
        let Some((_, end)) = output.trim().split_once("expires at ") else { return Ok(None) };
        let left = humantime::parse_rfc3339(end)?.duration_since(SystemTime::now())?;
        Ok(Some((left + Duration::from_secs(1800)).as_secs() / 3600))
    };
    assert_eq!(hours_left("")?, Some(24));
    assert_eq!(hours_left("--rotate --lifetime never")?, None);
    assert_eq!(hours_left("--rotate --lifetime 3h")?, Some(3));
    assert_eq!(hours_left("--rotate")?, Some(24));
    Ok(())
}

fn an_expired_token_is_not_printed_and_a_fresh_one_is(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { server: &["--token-lifetime", "0s"], ..NO_NODES })?;
    let expired = fs::read_to_string(bed.server.path("state/token"))?;
    fails_with(try_token(&bed, &expired), "the token has expired")?;
    assert!(
        log(&bed.server).contains("has expired; `selvedge token`") && !log(&bed.server).contains("slv1-")
    );

    // Concurrent calls, as when several nodes are provisioned at once.
    let printed = script(&bed.server, "for _ in 1 2 3 4; do selvedge token & done | sort -u")?;
    assert_eq!(printed.lines().count(), 1, "{printed}");
    fails_with(try_token(&bed, &expired), "was replaced")?;
    bed.restart(&bed.server.clone(), Signal::TERM)?;
    assert!(log(&bed.server).contains(&format!("--token {printed}")));
    bed.add_node().map(drop)
}

fn a_leaked_admin_json_can_be_replaced(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    for _ in 0..2 {
        let leaked = load(&bed.server, "state/admin.json")?;
        let token = bed.selvedge("token")?;
        // A connection and a call that were opened before the rotation must both lose access.
        connected(&bed.client, &leaked, async |client| {
            let (sender, chunks) = tokio::sync::mpsc::channel(2);
            let finish = async {
                sender.send(Chunk { data: " ".into(), last: false }).await?;
                client.call(Read { services: None }).await?;
                bed.selvedge("rotate-admin")?;
                let data = serde_json::to_vec(&Request::from(Backup {}))?.into();
                anyhow::Ok(sender.send(Chunk { data, last: true }).await?)
            };
            let (reply, finished) = tokio::join!(client.send(ReceiverStream::new(chunks)), finish);
            finished?;
            ensure!(String::from_utf8_lossy(&reply?).contains("were replaced"));
            Ok(())
        })?;
        fails_with(try_token(&bed, &token), "was replaced")?;
        bed.await_sync()?;
        bed.restart(&bed.server.clone(), Signal::KILL)?;
        fails_with(try_credentials(&bed, &leaked), "these credentials were replaced")?;
    }
    bed.add_node()?;
    bed.await_sync()
}

/// A cluster whose server is stopped. Since the backup, `node1` was deleted and the credentials were rotated.
struct Revoked {
    bed: Bed,
    backup: String,
    /// A copy of the store's file from the time of the backup. It does not exist if the store is in etcd.
    copy: PathBuf,
    token: String,
    admin: Credentials,
}

impl Revoked {
    fn new(env: TestEnv) -> Result<Self> {
        let mut bed = Bed::new(env, PLAIN)?;
        let server = bed.server.clone();
        let _web = bed.workload(1, "web")?;
        let backup = back_up(&bed)?;
        let copy = server.path("copy");
        let token = bed.selvedge("token")?;
        let admin = load(&server, "state/admin.json")?;
        bed.stop(&bed.nodes[1].clone(), Signal::KILL)?;
        if bed.store_flags.is_empty() {
            bed.stop(&server, Signal::TERM)?;
            fs::copy(server.path("state/store.redb"), &copy)?;
            bed.start(&server)?;
        }
        bed.selvedge("delete node node1")?;
        bed.selvedge("rotate-admin")?;
        bed.stop(&server, Signal::KILL)?;
        Ok(Self { bed, backup, copy, token, admin })
    }

    fn start_and_check(&mut self) -> Result<()> {
        let bed = &mut self.bed;
        bed.start(&bed.server.clone())?;
        fails_with(try_credentials(bed, &load(&bed.nodes[1], "state/node.json")?), "was removed")?;
        fails_with(try_credentials(bed, &self.admin), "were replaced")?;
        fails_with(try_token(bed, &self.token), "was replaced")?;
        fails_with(bed.get("nodes node1"), "there is no node")?;
        fails_with(bed.get("workloads web"), "there is no workload")?;
        try_token(bed, &bed.selvedge("token")?)?;
        bed.await_sync()
    }
}

fn a_restore_over_the_store_undoes_no_revocation(env: TestEnv) -> Result<()> {
    let mut revoked = Revoked::new(env)?;
    let bed = &revoked.bed;
    let state = revoked.bed.server.path("state");
    let admin = load(&bed.server, "state/admin.json")?;
    let token = fs::read_to_string(state.join("token"))?;
    // With these files removed, only the store knows of the revocations.
    for name in ["admin.json", "token", "revocations.json"] {
        fs::remove_file(state.join(name))?;
    }
    let output = restore(bed, &revoked.backup, &["--force"])?;
    assert!(output.contains("restored 1 node") && output.contains("left out: node1"), "{output}");
    revoked.start_and_check()?;
    try_credentials(&revoked.bed, &admin).and(try_token(&revoked.bed, &token))
}

fn a_restore_over_a_lost_store_undoes_no_revocation(env: TestEnv) -> Result<()> {
    let mut revoked = Revoked::new(env)?;
    fs::remove_file(revoked.bed.server.path("state/store.redb"))?;
    restore(&revoked.bed, &revoked.backup, &[])?;
    revoked.start_and_check()
}

fn an_old_copy_of_the_store_undoes_no_revocation(env: TestEnv) -> Result<()> {
    let mut revoked = Revoked::new(env)?;
    let store = revoked.bed.server.path("state/store.redb");
    fs::copy(&revoked.copy, &store)?;
    fs::set_permissions(&store, fs::Permissions::from_mode(0o644))?;
    revoked.start_and_check()?;
    assert_eq!(store.metadata()?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

fn a_restore_on_a_new_machine_replaces_the_credentials_and_names_the_nodes(env: TestEnv) -> Result<()> {
    let mut revoked = Revoked::new(env)?;
    let server = revoked.bed.server.clone();
    fs::rename(server.path("state"), server.path("old"))?;
    let output = script(&server, &format!("selvedge restore {} 2>&1", revoked.backup))?;
    assert!(
        output.contains("generated a new admin.json") && output.contains("since the backup: node0, node1"),
        "{output}"
    );
    // Follows the advice that `restore` prints.
    fs::copy(server.path("old/revocations.json"), server.path("state/revocations.json"))?;
    revoked.start_and_check()?;

    // Even without `revocations.json`, the old credentials are rejected.
    revoked.bed.stop(&server, Signal::TERM)?;
    fs::remove_dir_all(server.path("state"))?;
    restore(&revoked.bed, &revoked.backup, &[])?;
    revoked.bed.start(&server)?;
    fails_with(try_credentials(&revoked.bed, &revoked.admin), "were replaced")?;
    fails_with(try_token(&revoked.bed, &revoked.token), "was replaced")
}

fn a_remote_etcd_without_tls_needs_the_plaintext_flag(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, NO_NODES)?;
    let server = bed.server.clone();
    let remote = bed.client.clone();
    let backup = back_up(&bed)?;
    bed.stop(&server, Signal::TERM)?;
    let url = format!("http://{}:2379", remote.addresses[0]);
    let mut etcd = remote.command("etcd");
    etcd.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
    etcd.args(["--heartbeat-interval=20", "--election-timeout=200", "--data-dir"]).arg(remote.path("etcd"));
    let _etcd = Daemon::start(&remote, &mut etcd, "etcd.log")?;

    bed.store_flags = vec![format!("--store=etcd://{}", remote.addresses[0])];
    fails_with(restore(&bed, &backup, &[]), "unencrypted; give --etcd-ca")?;
    fails_with(bed.start(&server), "unencrypted; give --etcd-ca")?;
    bed.store_flags.push("--etcd-plaintext".into());
    eventually(|| restore(&bed, &backup, &[]))?;
    bed.start(&server)?;
    bed.await_sync()
}

fn no_secret_is_written_through_a_planted_file(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, NO_NODES)?;
    let server = bed.server.clone();
    let node = bed.lab.add_host("node0")?;
    bed.stop(&server, Signal::TERM)?;
    fs::remove_dir_all(server.path("state"))?;
    let world_writable = server.path("loose");
    fs::write(&world_writable, "")?;
    fs::set_permissions(&world_writable, fs::Permissions::from_mode(0o666))?;
    for host in [&server, &node] {
        fs::create_dir(host.path("state"))?;
    }
    for path in
        [server.path("state/.token.new"), server.path(".backup.json.new"), node.path("state/.node.json.new")]
    {
        symlink(&world_writable, path)?;
    }
    for name in ["state/store.redb", "state/.admin.json.new", "backup.json"] {
        fs::hard_link(&world_writable, server.path(name))?;
    }

    bed.start(&server)?;
    bed.start(&node)?;
    let backup = back_up(&bed)?;
    assert_eq!(fs::read(&world_writable)?, b"");
    let places = format!("{} {} {backup}", server.path("state").display(), node.path("state").display());
    assert_eq!(server.shell(&format!("find {places} ! -type d -perm /077"))?, "");
    Ok(())
}
