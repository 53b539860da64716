//! Handles Docker's calls to the IPAM driver.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use selvedge_model::Family;
use selvedge_workloads::Request;
use serde_json::{Value, json};

use super::{Driver, text};
use crate::DRIVER;

pub const ADDRESS_SPACE: &str = DRIVER;

/// Ends the id of each pool that this release creates.
const NAMED_SUFFIX: &str = "/named";

/// Which release created a network. Docker keeps the id of its pool, so this survives the loss of the agent's files.
#[derive(Clone, Copy, PartialEq)]
pub enum Generation {
    /// It dates from when the cluster had one network, and is the default network whatever its name.
    Flat,
    Named,
}

/// An endpoint whose addresses are reserved, and that Docker has not created yet.
pub struct Reserved {
    pub generation: Generation,
    /// IPv4 first.
    pub addresses: Vec<IpAddr>,
}

impl Driver {
    pub(super) async fn handle_ipam_call(&self, method: &str, call: &Value) -> Result<Option<Value>> {
        Ok(Some(match method {
            // Docker requests an endpoint's IPv4 and IPv6 addresses separately, and only the MAC links the two calls.
            "GetCapabilities" => json!({ "RequiresMACAddress": true }),
            "GetDefaultAddressSpaces" => {
                json!({ "LocalDefaultAddressSpace": ADDRESS_SPACE, "GlobalDefaultAddressSpace": ADDRESS_SPACE })
            }
            "RequestPool" => self.pool(call).await?,
            "RequestAddress" => json!({ "Address": self.address(call).await? }),
            "ReleaseAddress" => {
                let address = text(call, "Address").parse()?;
                self.reserved.lock().await.retain(|_, reserved| reserved.addresses[0] != address);
                self.call_agent(Request::Release(address)).await.map(|_| json!({}))?
            }
            "ReleasePool" => json!({}),
            _ => return Ok(None),
        }))
    }

    /// Unless the user asks for a subnet, the pool does not mention the node's, so the network stays valid when that changes.
    async fn pool(&self, call: &Value) -> Result<Value> {
        ensure!(
            text(call, "SubPool").is_empty(),
            "leave --ip-range out: all networks of a node share its subnet"
        );
        let family = if call["V6"] == true { Family::V6 } else { Family::V4 };
        let node = self.node_network().await?;
        let range = node.network.workloads.iter().find(|range| range.family() == family);
        let remedy = if family == Family::V4 {
            "give --ipv4=false, which came with Docker 28"
        } else {
            "leave --ipv6 out"
        };
        let range = range.with_context(|| format!("the cluster has no {family}; {remedy}"))?;
        let pool = match text(call, "Pool") {
            // dockerd rejects an IPv4 pool that overlaps a host route and requests another, forever. It accepts 0.0.0.0/0.
            "" if family == Family::V4 => family.everything(),
            "" => range.net(),
            // Docker accepts `--ip` only on a network that was created with `--subnet`.
            given => {
                let pool: IpNet = given.parse()?;
                ensure!(
                    node.subnets.iter().any(|subnet| pool.contains(&subnet.net())),
                    "subnet {pool} does not contain this node's addresses; leave it out, or give the cluster's range, {range}"
                );
                pool
            }
        };
        let id = format!("{family}{NAMED_SUFFIX}");
        Ok(json!({ "PoolID": id, "Pool": pool, "Data": { "com.docker.network.gateway": pool } }))
    }

    async fn address(&self, call: &Value) -> Result<IpNet> {
        let mac = text(&call["Options"], "com.docker.network.endpoint.macaddress");
        ensure!(
            !mac.is_empty(),
            "leave --gateway and --aux-address out: each node is its containers' gateway"
        );
        let chosen = Some(text(call, "Address")).filter(|given| !given.is_empty());
        let chosen: Option<IpAddr> = chosen.map(str::parse).transpose()?;
        let (family, generation) = match text(call, "PoolID").strip_suffix(NAMED_SUFFIX) {
            Some(family) => (family, Generation::Named),
            None => (text(call, "PoolID"), Generation::Flat),
        };
        if family == Family::V6.to_string()
            && let Some(Reserved { addresses, .. }) = self.reserved.lock().await.get(mac)
            && let [ipv4, ipv6] = addresses[..]
        {
            ensure!(
                chosen.is_none_or(|chosen| chosen == ipv6),
                "a container's IPv6 address follows from its IPv4 address, as {ipv6} does from {ipv4}; choose that one instead"
            );
            return Ok(ipv6.into());
        }
        self.node_network().await?;
        let reply = self.call_agent(chosen.map_or(Request::Reserve, Request::ReserveAddress)).await?;
        let addresses =
            Vec::from_iter(reply.unwrap_or_default().addresses.into_iter().map(|(address, _)| address));
        let wanted = addresses.iter().find(|&&address| Family::of(address).to_string() == family);
        let wanted = *wanted.context("the network was made for another cluster; create it again")?;
        self.reserved.lock().await.insert(mac.into(), Reserved { generation, addresses });
        Ok(wanted.into())
    }
}
