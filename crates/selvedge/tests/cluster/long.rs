//! Tests that take minutes.

use std::{net::Shutdown, thread, time::Duration};

use anyhow::Result;
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    Ground, Test,
    bed::{Bed, PLAIN, Place, at},
    intruders::floods::idle_connections_are_closed,
};

pub fn tests() -> Vec<Test> {
    let mut tests = crate::list![quiet_connections_survive, minutes_of_churn_fail_no_connection, minutes_of_chaos_leave_every_kernel_right["nft", "bridge"]];
    tests.extend(crate::list![idle_connections_are_closed["ss"]]);
    tests.extend(crate::kubernetes::list![an_api_server_that_is_away_for_minutes_changes_nothing["nft"]]);
    tests
}

/// One connection is half closed for two minutes, and one is idle for fifteen. The backend sends first after that, so
/// conntrack must still have the flows.
fn quiet_connections_survive(ground: Ground) -> Result<()> {
    let bed = Bed::new(ground, PLAIN)?;
    let (_web, caller) = (bed.workload(1, "web")?, bed.workload(0, "caller")?);
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let (published, service) = (at(&bed.nodes[0].addresses, 8000), (bed.virtual_address("web", V4)?, 80));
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
                waiting.push(scope.spawn(move || connection.answer(0)));
            }
        }
        waiting.into_iter().try_for_each(|answer| Ok(answer.join().unwrap().map(drop)?))
    })
}

fn minutes_of_churn_fail_no_connection(ground: Ground) -> Result<()> {
    crate::restarts::churn(ground, 1500)
}

fn an_api_server_that_is_away_for_minutes_changes_nothing(ground: Ground) -> Result<()> {
    crate::kubernetes::outages::absence(ground, Duration::from_secs(400))
}

fn minutes_of_chaos_leave_every_kernel_right(ground: Ground) -> Result<()> {
    crate::chaos::run(ground, 800)
}
