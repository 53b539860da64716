//! Faults that affect the whole machine. Each test needs a VM that has just booted and runs nothing else.

use std::{fs, net::UdpSocket};

use anyhow::{Result, ensure};
use selvedge_lab::{Host, eventually};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, Setup, at},
    diagnosis::CommandOutput,
    flow_log::has_words,
};

/// Only the VM has this, and there it loads the modules of the VM's kernel.
const MODPROBE: &str = "/run/modprobe";

pub fn tests() -> Vec<Test> {
    vec![Test::new(
        "stock_kernel::whole_machine",
        "missing_modules_and_a_full_conntrack_table_are_fixed_as_doctor_says",
        &[MODPROBE],
        modules_and_conntrack,
    )]
}

fn doctor(host: &Host) -> Result<CommandOutput> {
    CommandOutput::on(host, "selvedge doctor --watch 0s -o json")
}

fn modules_and_conntrack(env: TestEnv) -> Result<()> {
    ensure!(
        fs::read_to_string("/proc/cmdline")?.contains("selvedge.test_vm"),
        "this changes the whole machine, so use scripts/test-in-vm"
    );
    let mut bed = Bed::new(env, Setup { nodes: 0, ..DUAL })?;
    let as_machine =
        |line: &str| bed.client.shell(&format!("PATH=/run:$PATH nsenter --net=/proc/1/ns/net {line}"));
    as_machine("modprobe nf_tables")?;
    fs::write("/proc/sys/kernel/modprobe", "/bin/false")?;
    doctor(&bed.client)?.expect(1, &["the kernel lacks a feature"])?.run_fixes(as_machine)?;
    doctor(&bed.client)?.expect(2, &["neither Selvedge nor Swarm"])?;

    let (one, other) = (bed.add_node()?, bed.add_node()?);
    let (caller, _web) = (bed.workload(0, "caller")?, bed.workload(1, "web")?);
    bed.apply(r#"web: {ports: ["8000:80"], allow_from: [caller, 0.0.0.0/0, "::/0"]}"#)?;
    for &address in &one.addresses {
        bed.client.tcp((address, 8000))?;
    }
    eventually(|| doctor(&one)?.expect(0, &[]))?;
    has_words(&other.selvedge(["flows"], b"")?, &["web 80/tcp"])?;
    eventually(|| {
        has_words(&other.selvedge(["status"], b"")?, &["with eBPF on eth0, 1 workload link", "none reported"])
    })?;

    let as_machine = |line: &str| one.shell(&format!("nsenter --net=/proc/1/ns/net {line}"));
    as_machine("sysctl -w net.netfilter.nf_conntrack_max=2000")?;
    one.shell("sysctl -w net.netfilter.nf_conntrack_udp_timeout=600")?;
    let socket = caller.namespace().enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    for port in 20_000..21_850 {
        socket.send_to(b"", at(&one.addresses, port))?;
    }
    doctor(&one)?.expect(1, &["the conntrack table is 9"])?.run_fixes(as_machine)?;
    doctor(&one)?.expect(0, &[]).map(drop)
}
