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
    Ground, PROGRAM, Test,
    bed::{PORTS, Place, at, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![a_store_file_opens_whole["gzip"], a_backup_opens_whole, a_store_in_etcd_opens_whole["etcd", "curl"]]
}

/// A cluster started from the samples. Its hosts have the addresses that they had when the samples were written.
struct Revival {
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

impl Revival {
    fn new(ground: Ground) -> Result<Self> {
        let mut lab = Lab::new(ground.sandbox, ground.layout, PROGRAM.as_ref(), &[V4, V6])?;
        let (server, node, client) = (lab.server().clone(), lab.add_host("node1")?, lab.add_host("client")?);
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
        crate::bed::says(admin("apply -f -", &file("8100:80").to_string()), "already published")?;

        self.lab.start_agent(&self.node, &[])?;
        self.lab.await_agent(&self.node)?;
        admin("apply -f - --wait", &file("8200:80").to_string())?;
        assert_eq!(status(&self.node)?["subnets"][0], "10.32.0.0/24");
        answers(8100).and(answers(8200))
    }
}

fn a_store_file_opens_whole(ground: Ground) -> Result<()> {
    let revival = Revival::new(ground)?;
    let store = revival.server.path("state/store.redb");
    revival.server.shell(&format!("gzip -d <'{}' >'{}'", sample("store.redb.gz"), store.display()))?;
    revival.check(&[])
}

fn a_backup_opens_whole(ground: Ground) -> Result<()> {
    let revival = Revival::new(ground)?;
    revival.server.selvedge(["restore", &sample("backup.json")], b"")?;
    revival.check(&[])
}

fn a_store_in_etcd_opens_whole(ground: Ground) -> Result<()> {
    let revival = Revival::new(ground)?;
    let etcd = Etcd::start(std::slice::from_ref(&revival.server), &[])?;
    for pair in read("etcd.json")?.as_array().into_iter().flatten() {
        etcd.post(0, "kv/put", &pair.to_string())?;
    }
    revival.check(&Vec::from_iter(etcd.store_flags().iter().map(String::as_str)))
}
