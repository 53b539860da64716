//! Finds out whether packets pass through the overlay to each other node and back.
//!
//! That a manager hears a node proves nothing about that. So this node calls a port that the other's table refuses,
//! which takes neither an agent there nor a hole in its firewall.

use std::{collections::BTreeSet, convert::Infallible, io, net::IpAddr, time::Duration};

use selvedge_model::AGENT_PORT;
use tokio::{net::TcpSocket, sync::watch, task::JoinSet, time::timeout};

/// Enough for a second SYN.
const PATIENCE: Duration = Duration::from_millis(1500);
const PAUSE: Duration = Duration::from_millis(500);
/// Of the calls that are open at once.
const MOST: usize = 256;

/// Calls each of the `gateways` for as long as it is among them, and tells whether it has answered.
pub async fn follow(
    device: &'static str,
    mut gateways: watch::Receiver<BTreeSet<IpAddr>>,
    tell: impl Fn(IpAddr, bool),
) -> Infallible {
    loop {
        let wanted = Vec::from_iter(gateways.borrow_and_update().clone());
        for some in wanted.chunks(MOST) {
            let call = |&gateway| async move { (gateway, answers(device, gateway).await) };
            let mut calls = JoinSet::from_iter(some.iter().map(call));
            while let Some(Ok((gateway, has_answered))) = calls.join_next().await {
                tell(gateway, has_answered);
            }
        }
        _ = timeout(if wanted.is_empty() { Duration::MAX } else { PAUSE }, gateways.changed()).await;
    }
}

async fn answers(device: &str, gateway: IpAddr) -> bool {
    let call = async {
        let socket = TcpSocket::new_v4()?;
        // Or the default route would take it, while the overlay has none.
        socket.bind_device(Some(device.as_bytes()))?;
        socket.connect((gateway, AGENT_PORT).into()).await
    };
    matches!(timeout(PATIENCE, call).await, Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
}
