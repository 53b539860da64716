//! Limits a workload's bandwidth, as a pod's annotations `kubernetes.io/ingress-bandwidth` and `egress-bandwidth` ask.
//!
//! Each end of its link gets a token bucket for what that end sends. The workload's own sockets then slow down without
//! losing a packet, and no third device is needed.

use std::{fs::File, os::fd::AsFd};

use anyhow::{Context, Result};
use selvedge_model::{Invalid, words::abridged};
use selvedge_netlink::{
    namespace,
    route::{Routing, TokenBucket},
};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Attached;

/// In bits per second and in bits. 0 means no limit.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Bandwidth {
    #[serde(rename = "ingressrate")]
    ingress_rate: u64,
    #[serde(rename = "ingressburst")]
    ingress_burst: u64,
    #[serde(rename = "egressrate")]
    egress_rate: u64,
    #[serde(rename = "egressburst")]
    egress_burst: u64,
}

impl Bandwidth {
    /// containerd capitalises the keys.
    pub fn read(value: &Value) -> Result<Self, Invalid> {
        let read = || {
            let fields = Option::<Map<String, Value>>::deserialize(value)?.into_iter().flatten();
            Self::deserialize(Value::Object(fields.map(|(key, value)| (key.to_lowercase(), value)).collect()))
        };
        read().map_err(|error| Invalid(format!("bandwidth: {}", abridged(&error.to_string()))))
    }

    pub fn apply(&self, attached: &Attached, container: &File, interface: &str) -> Result<()> {
        if let Some(bucket) = bucket(self.ingress_rate, self.ingress_burst, attached.mtu) {
            shape(&attached.host_link, bucket)?;
        }
        if let Some(bucket) = bucket(self.egress_rate, self.egress_burst, attached.mtu) {
            namespace::within(container.as_fd(), || shape(interface, bucket))??;
        }
        Ok(())
    }
}

fn shape(name: &str, bucket: TokenBucket) -> Result<()> {
    let mut routing = Routing::open()?;
    let link = routing.link(name)?.context("its link is gone")?;
    routing
        .set_token_bucket(link.index, bucket)
        .context("cannot limit its bandwidth, which takes CONFIG_NET_SCH_TBF")
}

/// Runtimes pass the largest burst that they can, which would leave the first 500 MB unlimited. So a burst is at most what
/// the rate allows in 50 ms, and the queue holds as much again.
fn bucket(rate: u64, burst: u64, mtu: u32) -> Option<TokenBucket> {
    const MIN_QUEUE_BYTES: u32 = 128 << 10;
    let bytes_per_second = Some(rate.div_ceil(8)).filter(|&rate| rate > 0)?;
    let in_50_ms = (bytes_per_second / 20).min(1 << 30) as u32;
    let burst_bytes = u32::try_from(burst / 8).ok().filter(|&bytes| bytes > 0).unwrap_or(u32::MAX);
    Some(TokenBucket {
        bytes_per_second,
        burst_bytes: burst_bytes.min(in_50_ms).max(2 * mtu),
        queue_bytes: in_50_ms.max(MIN_QUEUE_BYTES),
    })
}
