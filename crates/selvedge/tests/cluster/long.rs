//! Tests that take minutes.

use std::{
    net::Shutdown,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, at},
    fast_path::timeouts::a_reset_arrives_after_gigabytes,
    server_access::floods::idle_connections_are_closed,
};

pub fn tests() -> Vec<Test> {
    let mut tests = crate::list![idle_connections_survive, minutes_of_churn_fail_no_connection, every_kernel_converges_after_minutes_of_random_faults["nft", "bridge"]];
    tests.extend(crate::list![idle_connections_are_closed["ss"]]);
    tests.extend(crate::kubernetes::list![an_api_server_that_is_away_for_minutes_changes_nothing["nft"]]);
    tests.extend(crate::list![a_reset_arrives_after_gigabytes["root"]]);
    tests
}

/// One connection is half closed for two minutes, and one is idle for fifteen. The backend sends first after that, so
/// conntrack must still have the flows.
fn idle_connections_survive(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (_web, caller) = (bed.workload(1, "web")?, bed.workload(0, "caller")?);
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let published = at(&bed.nodes[0].addresses, 8000);
    let service = (bed.virtual_address("web", V4)?, 80);
    thread::scope(|scope| {
        let mut waiting = Vec::new();
        for (seconds, half_closed) in [(125, true), (905, false)] {
            for mut connection in
                [bed.client.connect(Tcp, None, published)?, caller.connect(Tcp, None, service)?]
            {
                connection.socket().set_read_timeout(Some(Duration::from_secs(seconds + 60)))?;
                connection.request(&format!("/after/{seconds}"), 0)?;
                if half_closed {
                    connection.socket().shutdown(Shutdown::Write)?;
                }
                waiting.push(scope.spawn(move || connection.response(0)));
            }
        }
        waiting.into_iter().try_for_each(|answer| Ok(answer.join().unwrap().map(drop)?))
    })
}

fn minutes_of_churn_fail_no_connection(env: TestEnv) -> Result<()> {
    // It shares the machine with builds, so a fixed number of rounds could outlast the limit of its load.
    let start = Instant::now();
    crate::restarts::churn(env, (1..).take_while(|_| start.elapsed() < Duration::from_secs(600)))
}

fn an_api_server_that_is_away_for_minutes_changes_nothing(env: TestEnv) -> Result<()> {
    crate::kubernetes::outages::api_server_outage(env, Duration::from_secs(400))
}

fn every_kernel_converges_after_minutes_of_random_faults(env: TestEnv) -> Result<()> {
    crate::chaos::run(env, 800)
}
