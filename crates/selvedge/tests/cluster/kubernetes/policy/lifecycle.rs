//! Policy holds while pods, addresses, agents and the API server come and go.

use std::{io::ErrorKind, net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use selvedge_beds::kubernetes::policy::app;
use selvedge_lab::{Connection, Plugin, Workload, eventually};
use selvedge_model::Protocol::{Tcp, Udp};
use serde_json::json;

use super::{Shop, allowed, await_allowed, check, denied};
use crate::{
    Test, TestEnv,
    bed::{Caller, NO_REPLY_TIMEOUT, PORTS, at, status},
    kubernetes::{
        bed::{Cluster, SINGLE, await_stale},
        list,
    },
    load::Load,
};

pub fn tests() -> Vec<Test> {
    list![
        a_pod_has_its_own_rights_from_its_first_packet_to_its_last,
        policy_holds_through_restarts_and_an_outage["nft"],
    ]
}

fn await_cut(connection: &mut Connection) -> Result<()> {
    connection.socket().set_read_timeout(Some(NO_REPLY_TIMEOUT))?;
    eventually(|| connection.round_trip().err().map(drop).context("the connection goes on"))?;
    ensure!(connection.round_trip().is_err(), "the connection has come back");
    Ok(())
}

fn a_pod_has_its_own_rights_from_its_first_packet_to_its_last(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let shop = Shop::restricted(&cluster)?;
    cluster.restrict("job", json!({ "podSelector": app("job"), "policyTypes": ["Egress"] }))?;
    let (db, outside) = (shop.db(), at(&cluster.api.host.addresses, 80));

    // The kubelet never reports these pods' addresses.
    for number in 0..4 {
        let node = number % 2;
        let job = Workload::start(cluster.scheduled(node, &format!("job{number}"), "job")?, &PORTS)?;
        let own = at(&job.addresses, 80);
        check([denied(&job, outside), denied(&shop.web, own), allowed(&cluster.nodes[node], own)])?;

        let web = Workload::start(cluster.scheduled(node, &format!("web{number}"), "web")?, &PORTS)?;
        // A runtime takes longer than this to start a container.
        thread::sleep(Duration::from_millis(300));
        web.tcp(db)?;
        assert_eq!(web.counter("TcpExt", "TCPSynRetrans")?, 0, "pod {number} lost its first SYN");
    }
    // A sandbox whose Pod is unknown has no rights, not even those of another Pod with the same name.
    let arguments = "K8S_POD_NAMESPACE=default;K8S_POD_NAME=web;K8S_POD_UID=older".into();
    let unknown = Workload::start(Plugin { arguments, ..cluster.plugin(0, "unknown")? }, &PORTS)?;
    check([denied(&unknown, db), denied(&unknown, outside), allowed(&shop.web, db)])?;

    // A workload that was stored without its Pod is closed until the kubelet reports its address, and from then on it is
    // that Pod's.
    let stored = Plugin { arguments: "K8S_POD_NAME=stored".into(), ..cluster.scheduled(0, "stored", "web")? };
    let stored = Workload::start(stored, &PORTS)?;
    eventually(|| check([denied(&stored, outside)]))?;
    cluster.api.report_pod("default", "stored", "Running", &stored.addresses)?;
    await_allowed(&stored, db)?;
    cluster.api.delete("pods/stored")?;
    eventually(|| check([denied(&stored, outside), denied(&shop.other, at(&stored.addresses, 80))]))?;

    let mut kept = shop.web.connect(Tcp, None, db)?;
    let leaver = cluster.run(cluster.scheduled(0, "leaver", "web")?)?;
    await_allowed(&leaver, db)?;
    let mut flows = [leaver.connect(Tcp, None, db)?, leaver.connect(Udp, None, at(&shop.db.addresses, 53))?];
    // This one's server sends first after the cut, in a direction that policy allows.
    cluster.restrict("leaver", json!({ "podSelector": app("quarantined"), "ingress": [{}] }))?;
    let mut pushed = leaver.connect(Tcp, None, db)?;
    for flow in &mut flows {
        flow.round_trip()?;
    }
    pushed.request("/after/4", 0)?;
    cluster.api.label_pod("default", "leaver", json!({ "app": "quarantined" }))?;
    flows.iter_mut().try_for_each(await_cut)?;
    pushed.socket().set_read_timeout(Some(Duration::from_secs(4)))?;
    assert!(pushed.response(0).is_err(), "the server has revived the connection");
    kept.round_trip()?;

    // This node has one address to give out.
    let small = cluster.add_node(&["10.244.2.0/30".into()])?;
    cluster.start_agent(&small, &[])?;
    cluster.await_overlay()?;
    let dns = at(&shop.db.addresses, 53);
    let first = cluster.run(cluster.scheduled(2, "first", "web")?)?;
    let (address, from) = (first.addresses.clone(), Some(at(&first.addresses, 4000)));
    await_allowed(&first, db)?;
    first.connect(Udp, from, dns)?.round_trip()?;
    first.stop()?;
    // The first pod still reports the address.
    let second = Workload::start(cluster.scheduled(2, "second", "other")?, &PORTS)?;
    assert_eq!(second.addresses, address);
    thread::sleep(Duration::from_millis(300));
    check([denied(&second, db)])?;
    await_cut(&mut second.connect(Udp, from, dns)?)?;
    second.stop()?;
    let third = Workload::start(cluster.scheduled(2, "third", "web")?, &PORTS)?;
    await_allowed(&third, db)?;
    cluster.api.report_pod("default", "second", "Succeeded", &address)?;
    cluster.api.delete("pods/first")?;
    // Pods arrive in order, so the two changes are in effect when this one is.
    cluster.api.label_pod("default", "other", json!({ "app": "web" }))?;
    await_allowed(&shop.other, db)?;
    check([allowed(&third, db)])
}

/// Fails when a datagram is answered. It needs no timeout, so it probes far more often than a connection could.
fn never_answered(load: Load, from: &Workload, to: SocketAddr) -> Result<Load> {
    let mut socket = from.connect(Udp, None, to)?;
    socket.socket().set_nonblocking(true)?;
    Ok(load.client(from.namespace(), to, move || match socket.round_trip() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
        other => Err(std::io::Error::other(format!("a denied datagram got through: {other:?}"))),
    }))
}

fn policy_holds_through_restarts_and_an_outage(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let shop = Shop::restricted(&cluster)?;
    let (nodes, dns) = (cluster.nodes.clone(), at(&shop.db.addresses, 53));
    let load =
        Load::default().calling(shop.web.namespace(), Udp, dns).holding(shop.web.namespace(), shop.db())?;
    let mut load = never_answered(never_answered(load, &shop.other, dns)?, &shop.near, dns)?;

    for node in nodes.iter().cycle().take(4) {
        load.await_calls(20)?;
        cluster.stop_agent(node)?;
        load.await_calls(20)?;
        cluster.start_agent(node, &[])?;
    }
    // Any foreign change makes the agent build the next generation of its table.
    nodes[1].shell("nft add chain inet $(nft list tables | grep -o 'selvedge_[0-9]*') foreign")?;
    eventually(|| status(&nodes[1])?["repairs"]["table"].as_u64().context("there was no repair"))?;

    let planned = cluster.scheduled(1, "late", "web")?;
    cluster.api.kill_api_server()?;
    await_stale(&nodes[1], true)?;
    let late = Workload::start(planned, &PORTS)?;
    check(shop.calls().into_iter().chain([denied(&shop.near, at(&late.addresses, 80))]))?;
    cluster.stop_agent(&nodes[0])?;
    let _waiting = cluster.api.spawn_agent(&nodes[0], &[])?;
    await_stale(&nodes[0], true)?;
    check(shop.calls())?;
    cluster.api.start_api_server()?;
    nodes.iter().try_for_each(|node| await_stale(node, false))?;
    await_allowed(&late, shop.db())?;
    load.finish()?;

    // What got through while the rules were flushed is cut after the repair.
    nodes[1].selvedge(["pause", "1m"], b"")?;
    nodes[1].shell("nft flush ruleset; nft 'add table ip t; add chain ip t c { type filter hook forward priority 0; }; add rule ip t c ct state new'")?;
    let mut slipped = shop.near.connect(Tcp, None, shop.db())?;
    slipped.round_trip()?;
    nodes[1].selvedge(["pause", "--undo"], b"")?;
    await_cut(&mut slipped)?;
    shop.await_restricted()
}
