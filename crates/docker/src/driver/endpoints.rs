//! Handles Docker's calls to the network driver.

use std::{net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_model::{HostPort, Protocol};
use selvedge_workloads::{
    Attached, Endpoint, Interface, Join, PortChoice, Request, container_end_name, route_endpoint,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Driver, NodeNetwork, text};
use crate::sandbox_hook;

/// The host ports to choose from for `-p 80`. They lie above the kernel's default ephemeral port range.
const DYNAMIC_HOST_PORTS: RangeInclusive<u16> = 61_000..=65_535;
/// How long a start waits for Docker to say which container it is.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(5);
/// The same while Docker is not known to respond. A starting dockerd answers only after it has started its containers.
const IDENTIFY_TIMEOUT_IF_UNREACHABLE: Duration = Duration::from_millis(300);
const ROUTE_VIA_GATEWAY: u8 = 0;
const ROUTE_ON_LINK: u8 = 1;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PortBinding {
    proto: u8,
    port: u16,
    #[serde(rename = "HostIP")]
    host_ip: String,
    host_port: u16,
    host_port_end: u16,
}

impl Driver {
    pub(super) async fn handle_network_call(&self, method: &str, call: &Value) -> Result<Option<Value>> {
        let interface = Endpoint::interface(text(call, "EndpointID"));
        match method {
            "GetCapabilities" => return Ok(Some(json!({ "Scope": "local", "ConnectivityScope": "global" }))),
            "Join" => return self.join(interface, call).await.map(Some),
            "EndpointOperInfo" => return Ok(Some(json!({ "Value": {} }))),
            "CreateNetwork" => self.create_network(call).await?,
            "DeleteNetwork" => self.networks.lock().await.remove(text(call, "NetworkID")),
            "CreateEndpoint" => {
                let given =
                    ["Address", "AddressIPv6"].map(|key| text(&call["Interface"], key).parse::<IpNet>());
                let addresses = Vec::from_iter(given.iter().flatten().map(IpNet::addr));
                let mac = text(&call["Interface"], "MacAddress").to_owned();
                // Containers on different networks may have been given the same MAC.
                let reserved = self
                    .reserved
                    .lock()
                    .await
                    .remove(&mac)
                    .filter(|reserved| reserved.addresses == addresses);
                let generation = reserved.map(|reserved| reserved.generation);
                let network = self.membership(text(call, "NetworkID"), generation).await?;
                self.node_network().await?;
                self.call_agent(Request::Prepare(Endpoint {
                    id: interface.container,
                    mac,
                    addresses,
                    network,
                }))
                .await?;
            }
            "ProgramExternalConnectivity" => {
                let bindings =
                    Option::<Vec<PortBinding>>::deserialize(&call["Options"]["com.docker.network.portmap"])?;
                let choices =
                    bindings.iter().flatten().map(PortBinding::choice).collect::<Result<Vec<_>>>()?;
                if !choices.is_empty() {
                    self.node_network().await?;
                    self.call_agent(Request::Publish(interface, choices)).await?;
                }
            }
            "RevokeExternalConnectivity" => {
                _ = self.call_agent(Request::Publish(interface, Vec::new())).await?
            }
            "DeleteEndpoint" => _ = self.call_agent(Request::Detach(interface)).await?,
            "Leave" | "DiscoverNew" | "DiscoverDelete" => {}
            _ => return Ok(None),
        }
        Ok(Some(json!({})))
    }

    /// Docker may start the container's process after this call, so its policies must be in place by then.
    async fn join(&self, interface: Interface, call: &Value) -> Result<Value> {
        let NodeNetwork { network, subnets } = self.node_network().await?;
        let is_only_network = self.identify(call).await.is_some_and(|networks| networks <= 1);
        let (link, sandbox) = (container_end_name(&interface.id()), PathBuf::from(text(call, "SandboxKey")));
        let request = Request::Join(Join { interface, sandbox: sandbox.clone(), is_only_network });
        let joined = self.call_agent(request).await?.context("the agent's response is empty")?;

        let addresses = Vec::from_iter(joined.addresses.iter().map(|&(address, _)| address));
        if !joined.routes.iter().any(|(range, _)| range.prefix_len() > 0 && range.contains(&addresses[0])) {
            sandbox_hook::when_link_is_up(sandbox, addresses[0], "cannot add routes", move |container, _| {
                route_endpoint(container, &addresses, &network, &subnets)
            });
        }
        Ok(join_response(&link, &joined))
    }

    /// Finds out which container is joining the call's endpoint, and tells the agent. Returns the number of its
    /// Selvedge networks, or None if Docker does not say.
    async fn identify(&self, call: &Value) -> Option<usize> {
        let endpoint = text(call, "EndpointID");
        let limit = if self.inventory.borrow().is_reachable {
            IDENTIFY_TIMEOUT
        } else {
            IDENTIFY_TIMEOUT_IF_UNREACHABLE
        };
        let found = timeout(limit, self.inspector.starting(text(call, "NetworkID"), endpoint)).await;
        let (container, networks) = found.ok()?.ok()??;
        (self.on_start)(Endpoint::interface(endpoint).id(), container);
        Some(networks)
    }
}

fn join_response(link: &str, joined: &Attached) -> Value {
    let mut response = json!({ "InterfaceName": { "SrcName": link, "DstPrefix": "eth" } });
    let on_link = |&(_, gateway): &(_, IpAddr)| json!({ "Destination": IpNet::from(gateway), "RouteType": ROUTE_ON_LINK });
    let mut routes = Vec::from_iter(joined.addresses.iter().map(on_link));
    for &(destination, gateway) in &joined.routes {
        if destination.prefix_len() == 0 {
            response[if gateway.is_ipv4() { "Gateway" } else { "GatewayIPv6" }] = json!(gateway);
        } else {
            routes.push(
                json!({ "Destination": destination, "RouteType": ROUTE_VIA_GATEWAY, "NextHop": gateway }),
            );
        }
    }
    response["StaticRoutes"] = routes.into();
    response
}

impl PortBinding {
    fn choice(&self) -> Result<PortChoice> {
        let protocol = Protocol::from_number(self.proto)
            .with_context(|| format!("protocol {} has no ports", self.proto))?;
        let address = (!self.host_ip.is_empty()).then(|| self.host_ip.parse()).transpose()?;
        let (port, last) = if self.host_port == 0 {
            DYNAMIC_HOST_PORTS.into_inner()
        } else {
            (self.host_port, self.host_port_end)
        };
        Ok(PortChoice { first: HostPort { address, protocol, port, target: self.port }, last })
    }
}
