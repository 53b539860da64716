//! Handles Docker's calls to the IPAM driver.

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use selvedge_model::Family;
use selvedge_workloads::Request;
use serde_json::{Value, json};

use super::{Driver, text};
use crate::DRIVER;

pub const ADDRESS_SPACE: &str = DRIVER;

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
                self.pending_ipv6.lock().await.retain(|_, (ipv4, _)| *ipv4 != address);
                self.call_agent(Request::Release(address)).await.map(|_| json!({}))?
            }
            "ReleasePool" => json!({}),
            _ => return Ok(None),
        }))
    }

    /// The pool does not mention the node's subnet, so the Docker network stays valid when that subnet changes.
    async fn pool(&self, call: &Value) -> Result<Value> {
        ensure!(text(call, "Pool").is_empty(), "leave --subnet out: the cluster gives each node its own");
        let family = if call["V6"] == true { Family::V6 } else { Family::V4 };
        let range =
            self.node_network().await?.network.workloads.into_iter().find(|range| range.family() == family);
        let remedy = if family == Family::V4 {
            "give --ipv4=false, which came with Docker 28"
        } else {
            "leave --ipv6 out"
        };
        let range = range.with_context(|| format!("the cluster has no {family}; {remedy}"))?;
        // dockerd rejects an IPv4 pool that overlaps a host route and requests another, forever. It accepts 0.0.0.0/0.
        let pool = if family == Family::V4 { family.everything() } else { range.net() };
        Ok(
            json!({ "PoolID": family.to_string(), "Pool": pool, "Data": { "com.docker.network.gateway": pool } }),
        )
    }

    async fn address(&self, call: &Value) -> Result<IpNet> {
        ensure!(
            text(call, "Address").is_empty(),
            "a container cannot choose its address; give its service one"
        );
        let mac = text(&call["Options"], "com.docker.network.endpoint.macaddress");
        if text(call, "PoolID") == Family::V6.to_string()
            && let Some((_, ipv6)) = self.pending_ipv6.lock().await.remove(mac)
        {
            return Ok(ipv6.into());
        }
        self.node_network().await?;
        let addresses = self.call_agent(Request::Reserve).await?.unwrap_or_default().addresses;
        if let [(ipv4, _), (ipv6, _)] = addresses[..] {
            self.pending_ipv6.lock().await.insert(mac.into(), (ipv4, ipv6));
        }
        let wanted = addresses
            .into_iter()
            .find(|&(address, _)| Family::of(address).to_string() == text(call, "PoolID"));
        Ok(wanted.context("the network was made for another cluster; create it again")?.0.into())
    }
}
