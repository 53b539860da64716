//! The flags that locate a server's store, and `selvedge backup` and `selvedge restore`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use selvedge_files::Stored;
use selvedge_model::words::{counted, some};
use selvedge_protocol::{
    call::{Backup, Dump},
    record::{NODES, SERVICES},
};
use selvedge_server::{Etcd, Location, Restored};

use crate::{connection::ConnectionArgs, output};

#[derive(clap::Args)]
pub struct StoreArgs {
    /// Directory for the join token, the administrator's credentials and the store
    #[arg(long, default_value = selvedge_files::STATE_DIR, value_name = "DIR")]
    pub state_dir: PathBuf,
    /// Path of the store, or etcd://HOST[:PORT],…[/PREFIX] [default: store.redb in the state directory]
    #[arg(long, value_name = "FILE|URL")]
    store: Option<PathBuf>,
    /// CA certificate for etcd, in PEM; enables TLS
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// Allow a remote etcd without --etcd-ca; the cluster's keys are then sent unencrypted
    #[arg(long)]
    etcd_plaintext: bool,
    /// Client certificate for etcd, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd_key")]
    etcd_cert: Option<PathBuf>,
    /// Private key for --etcd-cert, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
}

impl StoreArgs {
    pub fn location(self) -> Result<Location> {
        let store = self.store.unwrap_or_else(|| self.state_dir.join("store.redb"));
        let text = store.to_string_lossy();
        if let Some(rest) = text.strip_prefix(Etcd::SCHEME) {
            let identity = self.etcd_cert.zip(self.etcd_key);
            return Ok(Location::Etcd(Etcd::new(rest, self.etcd_ca, identity, self.etcd_plaintext)?));
        }
        ensure!(
            !text.contains("://"),
            "--store takes a file, or {}HOST; --etcd-ca turns TLS on",
            Etcd::SCHEME
        );
        ensure!(
            self.etcd_ca.is_none() && self.etcd_cert.is_none(),
            "--etcd-ca and --etcd-cert need --store {}…",
            Etcd::SCHEME
        );
        Ok(Location::File(store))
    }
}

#[derive(clap::Args)]
pub struct BackupArgs {
    /// Output file. It contains the cluster's keys, so it is created with mode 0600
    file: PathBuf,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file written by `selvedge backup`
    file: PathBuf,
    /// Overwrite a store that holds the same cluster, or a damaged store, of which a copy is kept
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    store: StoreArgs,
}

fn summary(dump: &Dump, nodes_left_out: usize) -> String {
    let count = |prefix| dump.records.keys().filter(|key| key.starts_with(prefix)).count();
    format!("{} and {}", counted(count(NODES) - nodes_left_out, "node"), counted(count(SERVICES), "service"))
}

pub async fn backup(args: BackupArgs) -> Result<()> {
    // The backup is renamed into place, which would destroy a device or a pipe.
    ensure!(
        args.file.symlink_metadata().map_or(true, |file| file.is_file()),
        "{} is not a regular file",
        args.file.display()
    );
    let mut dump = args.connection.connect().await?.call(Backup {}).await?;
    dump.sha256 = Some(dump.digest()?);
    dump.save(&args.file)?;
    output::print(format!("saved {} in {}", summary(&dump, 0), args.file.display()))
}

pub fn restore(args: RestoreArgs) -> Result<()> {
    let dump = Dump::load(&args.file).context("nothing was restored")?;
    let dump = dump.with_context(|| format!("there is no file {}", args.file.display()))?;
    let state_dir = args.store.state_dir.clone();
    let location = args.store.location()?;
    selvedge_files::create_directory(&state_dir, 0o700)?;
    let Restored { set_aside, left_out, unconfirmed, has_new_token, has_new_admin } =
        selvedge_server::restore(&location, &state_dir, &dump, args.force)?;

    let mut lines = vec![format!("restored {}", summary(&dump, left_out.len()))];
    if let Some(path) = set_aside {
        lines.push(format!("the damaged store was moved to {path}; restart every server"));
    }
    if !left_out.is_empty() {
        lines.push(format!("deleted since the backup, and left out: {}", some(&left_out)));
    }
    if has_new_token {
        lines.push("generated a new join token, because the one in the backup may have been revoked; `selvedge token` prints it".into());
    }
    if has_new_admin {
        lines.push(
            "generated a new admin.json, because the one in the backup may have been revoked; the server writes it to its state directory".into(),
        );
    }
    output::print(lines.join("\n"))?;
    if !unconfirmed.is_empty() {
        eprintln!(
            "warning: {} has no revocations.json, so it is unknown whether any of these nodes was deleted since \
             the backup: {}. Copy that file from a server of the cluster before you start this one, \
             or delete such nodes again",
            state_dir.display(),
            some(&unconfirmed)
        );
    }
    Ok(())
}
