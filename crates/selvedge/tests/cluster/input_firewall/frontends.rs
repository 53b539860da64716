//! The real ufw and firewalld, each with a private copy of its configuration.

use std::fs;

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Daemon, Host, eventually};

use super::{Fixture, has, run_printed};
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, at},
    encryption::WIREGUARD,
    list,
    underlay::await_path,
};

pub fn tests() -> Vec<Test> {
    let mut tests = list![
        ufw_is_obeyed_and_its_commands_are_printed["ufw", "unshare", "nsenter"],
        firewalld_on_nftables_is_obeyed["firewalld", "dbus-daemon", "unshare", "nsenter"],
        firewalld_on_iptables_is_obeyed["firewalld", "dbus-daemon", "unshare", "nsenter"],
    ];
    tests.extend([
        Test::new("stock_kernel::encryption", "it_passes_ufw", &["ufw"], encryption_passes_ufw),
        Test::new(
            "stock_kernel::encryption",
            "it_passes_firewalld",
            &["firewalld"],
            encryption_passes_firewalld,
        ),
    ]);
    tests
}

/// A mount namespace on the node.
pub struct Mounts {
    node: Host,
    holder: Daemon,
}

impl Mounts {
    /// Runs `setup` in the new namespace, with empty `/run` and `/var/log`. The programs that it starts end with the
    /// test.
    fn new(node: &Host, setup: &str) -> Result<Self> {
        let script = format!(
            "mount -t tmpfs none /run; mount -t tmpfs none /var/log; {setup}; echo mounted; exec sleep 600"
        );
        let mut command = node.command("unshare");
        command.args(["--mount", "--propagation", "private", "sh", "-ec", &script]);
        let mut holder = Daemon::start(node, &mut command, "firewall.log")?;
        holder
            .await_ready(|output| output.contains("mounted").then_some(Ok(())).context("it is not ready"))?;
        Ok(Self { node: node.clone(), holder })
    }

    /// ufw is not enabled yet.
    pub fn with_ufw(node: &Host) -> Result<Self> {
        let setup = "mkdir /run/ufw; cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /run/ufw
                     mkdir /run/ufw/applications.d; touch /run/ufw/sysctl.conf; mount --bind /run/ufw /etc/ufw";
        Self::new(node, setup)
    }

    /// firewalld may still be starting. Each of the `zones` is a name and its XML.
    fn with_firewalld(node: &Host, backend: &str, zones: &[(&str, &str)]) -> Result<Self> {
        let settings = node.path("firewalld");
        fs::create_dir_all(settings.join("zones"))?;
        fs::write(settings.join("bus.conf"), BUS)?;
        let configuration =
            format!("DefaultZone=public\nFirewallBackend={backend}\nCleanupModulesOnExit=no\n");
        fs::write(settings.join("firewalld.conf"), configuration)?;
        for (name, zone) in zones {
            fs::write(settings.join(format!("zones/{name}.xml")), zone)?;
        }
        let setup = format!(
            "mount --bind {} /etc/firewalld; mkdir /run/dbus; dbus-daemon --config-file /etc/firewalld/bus.conf --fork
             firewalld --nofork --nopid & true",
            settings.display()
        );
        Self::new(node, &setup)
    }

    pub fn shell(&self, line: &str) -> Result<String> {
        let node = &self.node;
        let mounts = format!("--mount={}/ns/mnt", self.holder.process()?.display());
        node.namespace
            .run(node.command("nsenter").args([&mounts, "sh", "-ec", line]), b"")
            .context(line.to_owned())
    }
}

fn ufw_is_obeyed_and_its_commands_are_printed(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let (client, stranger) = (&fixture.bed.client, &fixture.bed.server);
    let ufw = Mounts::with_ufw(&fixture.node)?;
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
    let [v4, v6] = [0, 1].map(|index| client.addresses[index]);
    let office = format!(
        r#"<zone><source address="{v4}"/><source address="{v6}"/><port port="8100" protocol="tcp"/></zone>"#
    );
    let uplink =
        r#"<zone><interface name="eth0"/><rule><port port="8300" protocol="tcp"/><reject/></rule></zone>"#;
    let firewalld =
        Mounts::with_firewalld(&fixture.node, backend, &[("office", &office), ("uplink", uplink)])?;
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
    has(&fs::read_to_string(fixture.node.path("firewalld/zones/uplink.xml"))?, "8000-8002")
}

fn encryption_passes_ufw(env: TestEnv) -> Result<()> {
    let start = |node: &Host| {
        let ufw = Mounts::with_ufw(node)?;
        ufw.shell("ufw route allow from 10.32.0.0/12; ufw --force enable").map(|_| ufw)
    };
    encryption_passes(env, start, "ufw allow 7474/udp; ufw allow in on wg-selvedge")
}

fn encryption_passes_firewalld(env: TestEnv) -> Result<()> {
    let start = |node: &Host| {
        let trusted = r#"<zone target="ACCEPT"><source address="10.32.0.0/12"/></zone>"#;
        let firewalld = Mounts::with_firewalld(node, "nftables", &[("trusted", trusted)])?;
        // An emulated machine needs several deadlines.
        (0..5)
            .find_map(|_| eventually(|| firewalld.shell("firewall-cmd --state")).ok())
            .context("it does not start")?;
        Ok(firewalld)
    };
    encryption_passes(
        env,
        start,
        "firewall-cmd --add-port=7474/udp; firewall-cmd --zone=trusted --add-interface=wg-selvedge",
    )
}

/// The `commands` are those of the manual.
fn encryption_passes(env: TestEnv, start: fn(&Host) -> Result<Mounts>, commands: &str) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: WIREGUARD, ..PLAIN })?;
    let (client, server) = (bed.workload(0, "client")?, bed.workload(1, "server")?);
    let firewall = start(&bed.nodes[1])?;
    ensure!(client.tcp(at(&server.addresses, 80)).is_err(), "the firewall lets everything in");
    firewall.shell(commands)?;
    await_path(&client, &server).and_then(|()| await_path(&server, &client))
}
