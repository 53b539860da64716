//! Simulated agents without a data plane. Each joins, watches over its own connection, and acknowledges every update.

use std::{fs, net::Ipv4Addr, time::Instant};

use anyhow::Result;
use selvedge_lab::Lab;
use selvedge_model::{NodeName, Underlay};
use selvedge_protocol::{
    Client, Credentials, Token,
    call::{Join, Progress},
};
use tokio::task::JoinSet;

use crate::{Admin, SERVICES, growing, memory, service};

/// The number of agents that connect at once. It is limited because each holds its snapshot in memory for a moment.
const WAVE: usize = 250;

pub fn run(lab: &Lab, admin: &Admin, size: usize) -> Result<()> {
    admin.apply(
        (0..SERVICES)
            .map(|number| service(&format!("s{number}"), "80", ["198.19.0.1".into()]))
            .collect::<Result<_>>()?,
    )?;

    let start = Instant::now();
    let members = join(lab, admin, size)?;
    println!("{size} simulated agents joined, one after the other: {:.1?}", start.elapsed());

    let start = Instant::now();
    let position = admin.apply(Vec::new())?;
    let mut agents = JoinSet::new();
    for wave in members.chunks(WAVE) {
        for member in wave {
            agents.spawn_on(follow(member.clone()), admin.runtime.handle());
        }
        admin.await_nodes(position, agents.len())?;
    }
    println!("all have a snapshot with {SERVICES} services: {:.1?}", start.elapsed());
    admin.time_changes("a change acknowledged by all", 100, size, |round| growing(0, 1 + round))?;
    println!("the server's peak memory: {:.0} MiB", memory("server", "status", "VmHWM:")?[0]);
    Ok(())
}

pub fn join(lab: &Lab, admin: &Admin, size: usize) -> Result<Vec<Credentials>> {
    let token: Token = fs::read_to_string(lab.server().path("state/token"))?.parse()?;
    let mut members = Vec::new();
    for number in 0..size {
        let credentials = Credentials::generate(admin.credentials.servers.clone(), token.authority)?;
        let join = Join {
            name: NodeName::new(format!("node{number}")),
            signing_request: credentials.signing_request()?,
            secret: Some(token.secret.clone()),
            underlay: Underlay {
                address: Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 1, 0).to_bits() + number as u32).into(),
                mtu: 1500,
                direct: None,
            },
            subnets: Vec::new(),
        };
        members.push(Credentials { certificate: Some(admin.call(join)?), ..credentials });
    }
    Ok(members)
}

async fn follow(credentials: Credentials) {
    let follow = async {
        let client = Client::connect(&credentials).await?;
        let mut watch = client.watch(None).await?;
        loop {
            let applied = watch.next().await?.position;
            client.call(Progress { applied, ..Progress::default() }).await?;
        }
    };
    let Err::<std::convert::Infallible, selvedge_protocol::Error>(error) = follow.await;
    eprintln!("a simulated agent ended: {error}");
}
