//! `allow_from` and `allow_to` in a services file.

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::{Workload, eventually};
use selvedge_model::{
    Family::{V4, V6},
    Protocol::{Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, NO_REPLY_TIMEOUT, PORTS, at, fails_with},
};

pub fn tests() -> Vec<Test> {
    crate::list![only_listed_peers_get_through_from_the_first_packet]
}

fn only_listed_peers_get_through_from_the_first_packet(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, DUAL)?;
    let (db, web, stranger) = (bed.workload(1, "db")?, bed.workload(0, "web")?, bed.workload(0, "stranger")?);
    let (entry, client) = (bed.nodes[0].clone(), bed.client.clone());
    let published = at(&entry.addresses, 5432);
    let apply = |bed: &Bed, peers: &str| {
        bed.apply(&format!(
            "db: {{ports: [\"5432:80\"], allow_from: [{peers}]}}\n  \
             web: {{allow_to: [\"db:80\", \"stranger:53/udp\"]}}"
        ))
    };
    for (services, error) in [
        ("db: {ports: [80], allow_from: }", "allow_from is empty"),
        ("db: {ports: [80], allow-to: []}", "did you mean \"allow_to\""),
        ("db: {ports: [80], allow_to: [10.0.0.300]}", "is not an address range"),
        ("db: {ports: [80], status: {allow_to: []}}", "no effect under status"),
        ("db: {ports: [80], allow_from: [], backends: [192.0.2.7]}", "cannot go with fixed backends"),
    ] {
        fails_with(bed.apply(services), error)?;
    }

    let mut open = stranger.connect(Tcp, None, at(&db.addresses, 80))?;
    open.round_trip()?;
    apply(&bed, "web")?;
    open.socket().set_read_timeout(Some(NO_REPLY_TIMEOUT))?;
    eventually(|| fails_with(open.round_trip().map_err(Into::into), ""))?;

    let virtual_addresses = [bed.virtual_address("db", V4)?, bed.virtual_address("db", V6)?];
    let ways = db.addresses.iter().chain(&virtual_addresses).map(|&address| (address, 80).into());
    for way in ways.chain([published]) {
        assert_eq!(web.tcp(way)?.name, "db");
        assert!(stranger.times_out(Tcp, way), "{way}");
    }
    assert!(client.times_out(Tcp, published));
    bed.nodes[1].tcp(at(&db.addresses, 80))?;
    web.call(Udp, at(&stranger.addresses, 53))?;
    assert!(web.times_out(Tcp, at(&db.addresses, 81)) && web.times_out(Tcp, at(&stranger.addresses, 80)));

    let start = |bed: &Bed, node, name: &str, service: &str| {
        Workload::start(bed.plugin(node, name, &format!("SELVEDGE_SERVICE={service}"))?, &PORTS)
    };
    let newcomer = start(&bed, 0, "web-2", "web")?;
    newcomer.tcp((virtual_addresses[0], 80))?;
    assert_eq!(newcomer.counter("TcpExt", "TCPSynRetrans")?, 0);

    apply(&bed, &format!("web, \"{}\"", client.addresses[0]))?;
    assert_eq!(client.tcp(published)?.client, client.addresses[0]);

    // Without the server, a restarted agent keeps its connections and restricts a new workload.
    let mut held = web.connect(Tcp, None, at(&db.addresses, 80))?;
    bed.stop(&bed.server.clone(), Signal::TERM)?;
    let node = bed.nodes[1].clone();
    bed.stop(&node, Signal::KILL)?;
    bed.lab.start_agent(&node, &[])?;
    let replica = eventually(|| start(&bed, 1, "db-2", "db"))?;
    assert!(stranger.times_out(Tcp, at(&replica.addresses, 80)));
    assert!(stranger.times_out(Tcp, at(&db.addresses, 80)));
    held.round_trip()?;
    Ok(())
}
