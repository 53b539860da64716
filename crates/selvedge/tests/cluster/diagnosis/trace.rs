//! `selvedge trace`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use selvedge_lab::{Responder, Workload, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};

use super::CommandOutput;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at},
    list,
    peers::drop_at,
};

pub fn tests() -> Vec<Test> {
    list![
        each_backend_has_its_reason,
        trace_predicts_the_source_address_that_each_backend_sees,
        trace_reports_where_the_path_breaks["nft"]
    ]
}

fn each_backend_has_its_reason(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _workloads = [bed.workload(0, "web-near")?, bed.workload(1, "web-far")?, bed.workload(1, "web-old")?];
    let _deaf = bed.await_known(Workload::start(bed.plugin(1, "web-deaf", "SELVEDGE_SERVICE=web")?, &[])?)?;
    bed.apply(r#"web: {ports: ["8000:80"], outside: local, check: tcp, source_ranges: [198.18.0.0/15, 10.0.0.0/8]}"#)?;
    bed.selvedge("drain web-old --wait")?;
    let node = &bed.nodes[0];
    let address = bed.virtual_address("web", V4)?;
    let trace = |line: String, code, words: &[&str]| {
        eventually(|| CommandOutput::on(node, &format!("selvedge trace {line}"))?.expect(code, words))
    };

    let far = format!(
        "web-far on node1: ready, weight 1/2 by selvedge0 to {}; source 10.32.0.1; connected in",
        bed.nodes[1].addresses[0]
    );
    let words = [
        "of service \"web\"",
        &far,
        "web-old on node1: draining, it only keeps the connections that it has",
        "web-deaf on node1: down, it is not ready, or fails its health check",
        "Result reachable",
    ];
    trace(format!("{address}:80 --connect"), 0, &words)?;
    let port = at(&node.addresses, 8000);
    let words = [
        "web-near on node0: ready, weight 1/1",
        "web-far on node1: ready, only this node's backends serve this client",
    ];
    trace(format!("{port} --from {}", bed.client.addresses[0]), 0, &words)?;
    trace(format!("{port} --from 203.0.113.5"), 1, &["203.0.113.5 is not in the service's source ranges"])?;
    trace(
        format!("{address}:80 --from {}", bed.client.addresses[0]),
        1,
        &["only workloads and nodes themselves"],
    )?;
    trace(format!("{address}:80/udp"), 1, &["has this address, but only the ports 80/tcp"])?;
    trace("10.48.9.9:80".into(), 1, &["no service has this address"])?;
    trace(at(&bed.nodes[1].addresses, 8000).to_string(), 1, &["is not an address of this node"])?;
    trace(format!("{address}:80/udp --connect"), 2, &["only TCP can be tried"])?;
    trace("web".into(), 2, &["give a name or an address"]).map(drop)
}

fn trace_predicts_the_source_address_that_each_backend_sees(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let (near, _far, caller) =
        (bed.workload(0, "near")?, bed.workload(1, "far")?, bed.workload(0, "caller")?);
    let node = &bed.nodes[0];
    let _outside = Responder::start(&bed.server.namespace, "outside", &[(Tcp, 80)])?;
    let _hidden = bed.workload(1, "hidden")?;
    let outside = Vec::from_iter(bed.server.addresses.iter().map(|own| format!("\"{own}\""))).join(", ");
    bed.apply(&format!(
        r#"{{near: {{ports: ["8000:80"]}}, far: {{ports: ["8001:80"]}}, hidden: {{ports: ["8002:80"], client_ip: masquerade}}, outside: {{ports: ["8003:80"], backends: [{outside}]}}}}"#
    ))?;
    for (family, (port, service)) in [0, 1].into_iter().flat_map(|family| {
        (8000..).zip(["near", "far", "hidden", "outside"]).map(move |published| (family, published))
    }) {
        let published = SocketAddr::new(node.addresses[family], port);
        let virtual_one =
            SocketAddr::new(bed.virtual_address(service, selvedge_model::Family::of(published.ip()))?, 80);
        let calls: [(_, Option<IpAddr>, &[SocketAddr]); 5] = [
            (&node.namespace, None, &[published, virtual_one]),
            (caller.namespace(), Some(caller.addresses[family]), &[published, virtual_one]),
            (near.namespace(), Some(near.addresses[family]), &[virtual_one]),
            (&bed.client.namespace, Some(bed.client.addresses[family]), &[published]),
            (&bed.nodes[1].namespace, Some(bed.nodes[1].addresses[family]), &[published]),
        ];
        for (place, from, to) in
            calls.into_iter().flat_map(|(place, from, all)| all.iter().map(move |to| (place, from, to)))
        {
            let flag = from.map_or(String::new(), |from| format!("--from {from}"));
            let output = CommandOutput::on(node, &format!("selvedge trace '{to}' {flag} -o json"))?.json()?;
            let seen = place.tcp(*to)?.client;
            ensure!(
                output["backends"][0]["source"] == seen.to_string(),
                "{service} sees {seen}, but:\n{output:#}"
            );
        }
    }
    Ok(())
}

fn trace_reports_where_the_path_breaks(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: &["--probe-rate", "0"], ..PLAIN })?;
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["80", "82"]}"#)?;
    let [node, far] = bed.nodes.clone().try_into().unwrap();
    let address = bed.virtual_address("web", V4)?;
    let trace = |rest: &str, code, words: &[&str]| {
        CommandOutput::on(&node, &format!("selvedge trace {address}:{rest}"))?.expect(code, words).map(drop)
    };
    trace(
        "82 --connect",
        1,
        &["backend 10.32.1.2:82 on node \"node1\": it refuses, so nothing listens on port 82"],
    )?;

    drop_at(&node, "output", &format!("ip daddr {address}"))?;
    trace("80 --connect", 1, &["the backends answer, but", "another program's rules"])?;
    node.shell("nft delete table inet wall")?;
    drop_at(&far, "forward", "")?;
    trace("80 --connect", 1, &["its node answers and it does not"])?;
    bed.lab.set_connected(&far, false)?;
    trace("80 --connect", 1, &["its node does not answer through the overlay"])?;

    node.selvedge(["pause", "1h"], b"")?;
    node.shell("ip neighbour del 10.32.1.1 dev selvedge0")?;
    trace("80", 1, &["selvedge0 does not know where 10.32.1.1 is"])?;
    node.shell("ip route del 10.32.1.0/24; nft flush map inet $(nft list tables | cut -d' ' -f3) backends4")?;
    trace("80", 1, &["lacks the backend 10.32.1.2:80", "the kernel has no route to it"])?;
    node.selvedge(["pause", "--undo"], b"")?;
    eventually(|| trace("80", 0, &["no problems found on this node"]))
}
