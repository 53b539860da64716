//! The time that the kernel alone needs to load backends into nftables. No agent can start faster than this.

use std::{net::SocketAddr, time::Instant};

use anyhow::Result;
use selvedge_beds::kubernetes::objects::cluster_ip;
use selvedge_lab::{Namespace, Sandbox};
use selvedge_model::{Family::V4, Protocol::Tcp};
use selvedge_netlink::nftables::{Batch, Data, Element, Ip, Nftables, Set, SetKind, Type, Value};

use crate::{farm::PORT, kubernetes::backends_of, report::milliseconds};

const TABLE: &str = "floor";
const MAP: &str = "backends";

/// Returns the milliseconds that it takes to fill a preallocated map with the key and value types of the agent's map
/// of backends. The messages are encoded before the clock starts.
pub fn time_map_load(sandbox: Sandbox, services: u16, backends: u16) -> Result<f64> {
    let namespace = Namespace::new(sandbox)?;
    let mut nftables = namespace.enter(|| anyhow::Ok(Nftables::open()?))?;
    let address = Type::Address(Ip::V4);
    let mut batch = Batch::new(TABLE);
    batch.add_table();
    batch.add_set(&Set {
        name: MAP.into(),
        key: vec![address, Type::Protocol, Type::Port, Type::Number],
        kind: SetKind::Map(vec![address, Type::Port]),
        size: Some(u32::from(services) * u32::from(backends)),
    });

    let mut batches = Vec::new();
    for service in 0..services {
        let frontend = Data::default().address(cluster_ip(service, V4)).protocol(Tcp.number()).port(PORT);
        let element = |(slot, backend)| {
            let value = Data::default().socket(SocketAddr::new(backend, PORT));
            Element::new(frontend.number(slot), Value::Data(value))
        };
        batch.add_elements(
            MAP,
            &Vec::from_iter((0..).zip(backends_of(service, backends.into())).map(element)),
        );
        if batch.size() > nftables.batch_limit() / 2 {
            batches.push(std::mem::replace(&mut batch, Batch::new(TABLE)));
        }
    }
    batches.push(batch);

    let start = Instant::now();
    for batch in batches {
        nftables.commit(batch)?;
    }
    Ok(milliseconds(start))
}
