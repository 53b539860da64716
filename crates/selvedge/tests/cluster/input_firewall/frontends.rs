//! The real ufw and firewalld, each with a private copy of its configuration.

use std::fs;

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Daemon, eventually};

use super::{Fixture, has, run_printed};
use crate::{Test, TestEnv, list};

pub fn tests() -> Vec<Test> {
    list![
        ufw_is_obeyed_and_its_commands_are_printed["ufw", "unshare", "nsenter"],
        firewalld_on_nftables_is_obeyed["firewalld", "dbus-daemon", "unshare", "nsenter"],
        firewalld_on_iptables_is_obeyed["firewalld", "dbus-daemon", "unshare", "nsenter"],
    ]
}

/// A mount namespace on the node.
struct Mounts<'a> {
    fixture: &'a Fixture,
    holder: Daemon,
}

impl<'a> Mounts<'a> {
    /// Runs `setup` in the new namespace, with empty `/run` and `/var/log`. The programs that it starts end with the
    /// test.
    fn new(fixture: &'a Fixture, setup: &str) -> Result<Self> {
        let script = format!(
            "mount -t tmpfs none /run; mount -t tmpfs none /var/log; {setup}; echo mounted; exec sleep 600"
        );
        let mut command = fixture.node.command("unshare");
        command.args(["--mount", "--propagation", "private", "sh", "-ec", &script]);
        let mut holder = Daemon::start(&fixture.node, &mut command, "firewall.log")?;
        holder
            .await_ready(|output| output.contains("mounted").then_some(Ok(())).context("it is not ready"))?;
        Ok(Self { fixture, holder })
    }

    fn shell(&self, line: &str) -> Result<String> {
        let node = &self.fixture.node;
        let mounts = format!("--mount={}/ns/mnt", self.holder.process()?.display());
        node.namespace
            .run(node.command("nsenter").args([&mounts, "sh", "-ec", line]), b"")
            .context(line.to_owned())
    }
}

fn ufw_is_obeyed_and_its_commands_are_printed(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let (client, stranger) = (&fixture.bed.client, &fixture.bed.server);
    let setup = "mkdir /run/ufw; cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /run/ufw
                 mkdir /run/ufw/applications.d; touch /run/ufw/sysctl.conf; mount --bind /run/ufw /etc/ufw";
    let ufw = Mounts::new(&fixture, setup)?;
    let [v4, v6] = [0, 1].map(|index| client.addresses[index]);
    ufw.shell(&format!(
        "ufw allow from {v4} to any port 8100; ufw allow from {v6} to any port 8100
         ufw limit 8200/tcp; ufw deny 8300/tcp; ufw reject 8400; ufw --force enable"
    ))?;
    fixture.apply(r#""8000-8002:80", "8100:80", "8200:80", "8300:80", "8400:80""#, "--wait")?;
    let warnings = fixture.warnings()?;
    has(
        &warnings,
        "ufw closes ports 8000-8002/tcp, 8300/tcp, 8400/tcp; to open: ufw allow 8000:8002/tcp && ",
    )?;
    has(
        &warnings,
        "a client's recent connections; clients that it might refuse are served at port 8200/tcp",
    )?;
    has(
        &warnings,
        "drops forwarded packets by default; to let the cluster's through: ufw route allow from ",
    )?;

    let (forwarding, ports): (Vec<_>, Vec<_>) = warnings.lines().partition(|line| line.contains("forwarded"));
    run_printed(&forwarding.join("\n"), |line| ufw.shell(line))?;
    fixture.await_open(client, 8100)?;
    fixture.await_open(client, 8200)?;
    ensure!(fixture.is_closed(stranger, 8100) && fixture.is_closed(client, 8001));
    run_printed(&ports.join("\n"), |line| ufw.shell(line))?;
    for port in [8001, 8300, 8400] {
        fixture.await_open(stranger, port)?;
    }
    let warnings = fixture.warnings()?;
    ensure!(warnings.lines().all(|line| line.contains("port 8200/tcp")), "{warnings}");
    Ok(())
}

fn firewalld_on_nftables_is_obeyed(env: TestEnv) -> Result<()> {
    firewalld_is_obeyed(env, "nftables")
}

fn firewalld_on_iptables_is_obeyed(env: TestEnv) -> Result<()> {
    firewalld_is_obeyed(env, "iptables")
}

/// A system bus that lets anyone do anything, and starts no service.
const BUS: &str = r#"<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context="default">
    <allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"#;

fn firewalld_is_obeyed(env: TestEnv, backend: &str) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let client = &fixture.bed.client;
    let stranger = &fixture.bed.server;
    let settings = fixture.node.path("firewalld");
    let [v4, v6] = [0, 1].map(|index| client.addresses[index]);
    fs::create_dir_all(settings.join("zones"))?;
    for (file, content) in [
        ("bus.conf", BUS.to_owned()),
        ("firewalld.conf", format!("DefaultZone=public\nFirewallBackend={backend}\nCleanupModulesOnExit=no\n")),
        (
            "zones/office.xml",
            format!(r#"<zone><source address="{v4}"/><source address="{v6}"/><port port="8100" protocol="tcp"/></zone>"#),
        ),
        (
            "zones/uplink.xml",
            r#"<zone><interface name="eth0"/><rule><port port="8300" protocol="tcp"/><reject/></rule></zone>"#.into(),
        ),
    ] {
        fs::write(settings.join(file), content)?;
    }
    let setup = format!(
        "mount --bind {} /etc/firewalld; mkdir /run/dbus; dbus-daemon --config-file /etc/firewalld/bus.conf --fork
         firewalld --nofork --nopid & true",
        settings.display()
    );
    let firewalld = Mounts::new(&fixture, &setup)?;
    fixture.apply(r#""8000-8002:80", "8100:80", "8300:80""#, "--wait")?;
    eventually(|| firewalld.shell("firewall-cmd --state"))?;
    let warnings = fixture.warnings()?;
    has(
        &warnings,
        "zone uplink of firewalld closes ports 8000-8002/tcp, 8300/tcp; to open: firewall-cmd --zone=uplink",
    )?;
    fixture.await_open(client, 8100)?;
    ensure!(fixture.is_closed(stranger, 8100) && fixture.is_closed(stranger, 8001));

    run_printed(&warnings, |line| firewalld.shell(line))?;
    for port in [8001, 8300] {
        fixture.await_open(stranger, port)?;
    }
    assert_eq!(fixture.warnings()?, "");
    has(&fs::read_to_string(settings.join("zones/uplink.xml"))?, "8000-8002")
}
