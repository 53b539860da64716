//! Opens the state that a previous release wrote, from `crates/files/samples`. The plain JSON files have unit tests
//! beside their types.

use std::{fs, net::SocketAddr, path::Path};

use anyhow::{Result, ensure};
use selvedge_beds::Etcd;
use selvedge_files::samples;
use selvedge_lab::{Host, Lab, Responder, eventually};
use selvedge_model::Family::{V4, V6};
use serde_json::{Value, json};

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Caller, PORTS, at, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![a_released_store_file_is_read_completely["gzip"], a_released_backup_is_read_completely, a_released_store_in_etcd_is_read_completely["etcd", "curl"]]
}

/// A cluster started from the samples. Its hosts have the addresses that they had when the samples were written.
struct SampleCluster {
    lab: Lab,
    server: Host,
    node: Host,
    client: Host,
}

fn sample(name: &str) -> String {
    samples::path(&format!("1/{name}")).display().to_string()
}

fn read(name: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(sample(name))?)?)
}

fn copy(names: &[&str], to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    names.iter().try_for_each(|name| Ok(fs::copy(sample(name), to.join(name)).map(drop)?))
}

impl SampleCluster {
    fn new(env: TestEnv) -> Result<Self> {
        let mut lab = Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4, V6])?;
        let server = lab.server().clone();
        let node = lab.add_host("node1")?;
        let client = lab.add_host("client")?;
        copy(&["token"], &server.path("state"))?;
        copy(&["node.json", "workloads.json", "cluster.cache"], &node.path("state"))?;
        Ok(Self { lab, server, node, client })
    }

    fn check(mut self, server_flags: &[&str]) -> Result<()> {
        let _listening = Responder::start(&self.server.namespace, "fixed", &PORTS)?;
        let answers = |port| -> Result<()> {
            let to: SocketAddr = at(&self.node.addresses, port);
            eventually(|| self.client.tcp(to)).map(drop)
        };
        // With no server, the node serves from its cache alone.
        self.lab.start_agent(&self.node, &[])?;
        self.lab.await_agent(&self.node)?;
        answers(8100)?;
        self.lab.signal(&self.node, rustix::process::Signal::TERM)?;
        self.lab.await_end(&self.node)?;

        self.lab.start_server(server_flags)?;
        let admin = |line: &str, input: &str| {
            self.server
                .selvedge(line.split(' ').chain(["--credentials", &sample("admin.json")]), input.as_bytes())
        };
        for kind in ["services", "workloads"] {
            let now: Value = serde_json::from_str(&admin(&format!("get {kind} -o json"), "")?)?;
            ensure!(
                samples::is_kept(&read(&format!("get-{kind}.json"))?, &now),
                "the {kind} have become {now:#}"
            );
        }
        assert_eq!(admin("token", "")?.trim(), fs::read_to_string(sample("token"))?.trim());
        let file = |port| json!({ "services": { "new": { "ports": [port], "backends": [self.server.addresses[0]] } } });
        crate::bed::fails_with(admin("apply -f -", &file("8100:80").to_string()), "already published")?;

        self.lab.start_agent(&self.node, &[])?;
        self.lab.await_agent(&self.node)?;
        admin("apply -f - --wait", &file("8200:80").to_string())?;
        assert_eq!(status(&self.node)?["subnets"][0], "10.32.0.0/24");
        answers(8100).and(answers(8200))
    }
}

fn a_released_store_file_is_read_completely(env: TestEnv) -> Result<()> {
    let cluster = SampleCluster::new(env)?;
    let store = cluster.server.path("state/store.redb");
    cluster.server.shell(&format!("gzip -d <'{}' >'{}'", sample("store.redb.gz"), store.display()))?;
    cluster.check(&[])
}

fn a_released_backup_is_read_completely(env: TestEnv) -> Result<()> {
    let cluster = SampleCluster::new(env)?;
    cluster.server.selvedge(["restore", &sample("backup.json")], b"")?;
    cluster.check(&[])
}

fn a_released_store_in_etcd_is_read_completely(env: TestEnv) -> Result<()> {
    let cluster = SampleCluster::new(env)?;
    let etcd = Etcd::start(std::slice::from_ref(&cluster.server), &[])?;
    for pair in read("etcd.json")?.as_array().into_iter().flatten() {
        etcd.post(0, "kv/put", &pair.to_string())?;
    }
    cluster.check(&Vec::from_iter(etcd.store_flags().iter().map(String::as_str)))
}
