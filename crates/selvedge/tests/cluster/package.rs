//! The Debian package, under the real dpkg and systemd. `SELVEDGE_TEST_PACKAGE` names a release package to use instead
//! of one built from the program under test.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, ensure};
use selvedge_beds::{Machine, kubernetes::control_plane::repository};
use selvedge_lab::{Host, Lab, Responder, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Caller, PORTS, at, fails_with},
    load::Load,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        the_package_installs_upgrades_under_load_and_purges["root", "dpkg-deb", "/usr/lib/systemd/systemd", "nft"],
        restricted_ports_close_before_dockerd_starts_although_the_agent_fails["root", "dpkg-deb", "/usr/lib/systemd/systemd", "nft"],
    ]
}

fn as_root(machine: &Machine, host: &Host, line: &str) -> Result<String> {
    let mut shell = machine.shell(&format!("set -e; {line}"))?;
    shell.env_clear().env("PATH", "/usr/sbin:/usr/bin");
    Ok(host.namespace.run(&mut shell, b"").context(line.to_owned())?.trim().into())
}

fn build(host: &Host) -> Result<PathBuf> {
    if let Some(package) = env::var_os("SELVEDGE_TEST_PACKAGE") {
        return Ok(package.into());
    }
    let package = host.path("selvedge.deb");
    let mut script = host.command(repository().join("scripts/deb"));
    host.namespace.run(script.arg(&package).arg(PROGRAM), b"")?;
    Ok(package)
}

fn the_package_installs_upgrades_under_load_and_purges(env: TestEnv) -> Result<()> {
    let mut lab = Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4])?;
    let (host, client, backend) = (lab.add_host("host")?, lab.add_host("client")?, lab.add_host("backend")?);
    let _listening = Responder::start(&backend.namespace, "web", &PORTS)?;
    let install = format!("dpkg -i {}", build(&host)?.display());
    let machine = Machine::with_systemd(&host)?;
    let run = |line: &str| as_root(&machine, &host, line);
    let processes = || run("systemctl show --value -p MainPID selvedge-server selvedge-agent");
    let apply = |port: u16| {
        let file =
            format!("services: {{web: {{ports: [\"{port}:80\"], backends: [{}]}}}}", backend.addresses[0]);
        eventually(|| run(&format!("selvedge get nodes host; echo '{file}' | selvedge apply -f - --wait")))
    };

    run(&install)?;
    assert_eq!(processes()?, "0\n\n0");
    assert!(run("zcat /usr/share/man/man1/selvedge-agent.1.gz")?.contains("SELVEDGE_TOKEN"));
    let complete = "COMP_WORDS=(selvedge dr); COMP_CWORD=1; _selvedge selvedge dr selvedge; echo $COMPREPLY";
    assert_eq!(
        run(&format!("bash -c '. /usr/share/bash-completion/completions/selvedge; {complete}'"))?,
        "drain"
    );

    // Without its settings, the agent's start fails. On Swarm, it does not wait for dockerd, which is ordered after it.
    fails_with(run("systemctl start selvedge-agent"), "selvedge-agent.service failed")?;
    run("cp -p /etc/selvedge/agent.env /run; echo SELVEDGE_SWARM=true >>/etc/selvedge/agent.env")?;
    run(
        "systemctl restart selvedge-agent; systemctl stop selvedge-agent; cp -p /run/agent.env /etc/selvedge",
    )?;

    let token = run("systemctl enable --now selvedge-server; selvedge token")?;
    let settings = format!("SELVEDGE_SERVER={}\nSELVEDGE_TOKEN={token}", host.addresses[0]);
    run(&format!("echo '{settings}' >>/etc/selvedge/agent.env"))?;
    let status = run("systemctl enable --now selvedge-agent; selvedge status")?;
    assert!(status.contains("host, selvedge"), "{status}");
    apply(8000)?;
    assert_eq!(client.tcp(at(&host.addresses, 8000))?.name, "web");
    let journal = eventually(|| run("journalctl | grep 'selvedge agent --server'; journalctl"))?;
    assert!(!journal.contains(&token), "{journal}");
    assert_eq!(run("stat -c %a /etc/selvedge/agent.env")?, "600");

    let mut load = Load::default().calling(client.netns(), Tcp, at(&host.addresses, 8000));
    for disruption in
        [&install, "systemctl kill --kill-who=main --signal=KILL selvedge-server selvedge-agent"]
    {
        let before = processes()?;
        run(disruption)?;
        eventually(|| {
            let now = processes()?;
            let is_new = |pid| pid != "0" && !before.split_whitespace().any(|old| old == pid);
            ensure!(now.split_whitespace().all(is_new), "they were {before:?} and are {now:?}");
            Ok(())
        })?;
        apply(8000)?;
        load.await_calls(20)?;
    }
    load.finish()?;
    apply(8001)?;
    client.tcp(at(&host.addresses, 8001))?;

    run("systemctl disable --now selvedge-agent; selvedge uninstall; dpkg --purge selvedge")?;
    assert_eq!(host.shell("nft list ruleset")?, "");
    assert!(client.is_refused(Tcp, at(&host.addresses, 7470)));
    assert_eq!(run("find /etc /opt /usr/bin /usr/local /usr/share/man /lib/systemd -name '*selvedge*'")?, "");
    run("test -s /var/lib/selvedge/store.redb").map(drop)
}

fn restricted_ports_close_before_dockerd_starts_although_the_agent_fails(env: TestEnv) -> Result<()> {
    let mut lab = Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4])?;
    // The stored restriction is of a node with the second host's address, and admits only the first.
    let (admitted, host, other) = (lab.add_host("admitted")?, lab.add_host("host")?, lab.add_host("other")?);
    let (_listening, port) =
        (Responder::start(&host.namespace, "db", &[(Tcp, 5432)])?, at(&host.addresses, 5432));
    let install = format!("dpkg -i {}", build(&host)?.display());
    let machine = Machine::with_systemd(&host)?;
    let run = |line: &str| as_root(&machine, &host, line);
    let stored = repository().join("crates/files/samples/1/restrictions.json");
    run(&format!("{install}; install -D {} /var/lib/selvedge/restrictions.json", stored.display()))?;
    // In dockerd's place, this unit fails unless the table is there when it starts.
    run(
        r"printf '[Service]\nType=oneshot\nExecStart=/bin/sh -c \042nft list tables | grep selvedge\042\n' >/run/systemd/system/docker.service
        printf '[Unit]\nWants=docker.service selvedge-agent.service\n' >/run/systemd/system/boot.target
        systemctl daemon-reload",
    )?;

    for setting in
        ["SELVEDGE_LEASE=1m", "SELVEDGE_LEASE=soon", "SELVEDGE_LAESE=1m", "SELVEDGE_RUN_DIR=/proc/none"]
    {
        other.tcp(port)?;
        run(&format!(
            "echo 'SELVEDGE_SWARM=true\n{setting}' >/etc/selvedge/agent.env; systemctl start boot.target"
        ))?;
        assert_eq!(run("systemctl show --value -p Result docker")?, "success", "{setting}");
        ensure!(other.times_out(Tcp, port), "the port is open with {setting}");
        admitted.tcp(port)?;
        run("systemctl stop boot.target selvedge-agent; nft flush ruleset")?;
    }
    Ok(())
}
