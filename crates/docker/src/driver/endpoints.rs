//! Handles Docker's calls to the network driver.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use selvedge_model::{Family, HostPort, Protocol, words::quoted};
use selvedge_workloads::{Endpoint, PortChoice, Request, container_end_name};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Driver, NodeNetwork, addresses::ADDRESS_SPACE, text};
use crate::inspector::Network;

/// The host ports to choose from for `-p 80`. They lie above the kernel's default ephemeral port range.
const DYNAMIC_HOST_PORTS: RangeInclusive<u16> = 61_000..=65_535;
/// The timeout for listing Docker's networks, and also how long a new network may take to appear in that list.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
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
            "Join" => {
                return Ok(Some(join(&container_end_name(&interface.id()), &self.node_network().await?)));
            }
            "EndpointOperInfo" => return Ok(Some(json!({ "Value": {} }))),
            "CreateNetwork" => self.create_network(call).await?,
            "DeleteNetwork" => {
                _ = self.last_created.lock().await.take_if(|(id, _)| id == text(call, "NetworkID"))
            }
            "CreateEndpoint" => {
                let given =
                    ["Address", "AddressIPv6"].map(|key| text(&call["Interface"], key).parse::<IpNet>());
                let addresses = given.iter().flatten().map(IpNet::addr).collect();
                let mac = text(&call["Interface"], "MacAddress").into();
                self.node_network().await?;
                self.call_agent(Request::Prepare(Endpoint { id: interface.container, mac, addresses }))
                    .await?;
            }
            "ProgramExternalConnectivity" => {
                let bindings =
                    Option::<Vec<PortBinding>>::deserialize(&call["Options"]["com.docker.network.portmap"])?;
                let choices =
                    bindings.iter().flatten().map(PortBinding::choice).collect::<Result<Vec<_>>>()?;
                // Docker starts the container's process after this call, so its policies must be in place by then.
                if self.identify(call).await || !choices.is_empty() {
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

    /// Finds out which container has joined the call's endpoint, and tells the agent. Returns whether it could.
    async fn identify(&self, call: &Value) -> bool {
        let endpoint = text(call, "EndpointID");
        let limit = if self.inventory.borrow().is_reachable {
            IDENTIFY_TIMEOUT
        } else {
            IDENTIFY_TIMEOUT_IF_UNREACHABLE
        };
        let found = timeout(limit, self.inspector.starting(text(call, "NetworkID"), endpoint)).await;
        let Ok(Ok(Some(container))) = found else { return false };
        (self.on_start)(Endpoint::interface(endpoint).id(), container);
        true
    }

    /// Refuses a second Selvedge network, and options that the cluster cannot honour.
    async fn create_network(&self, call: &Value) -> Result<()> {
        let node = self.node_network().await?;
        let mut last_created = self.last_created.lock().await;
        let listed =
            timeout(LIST_TIMEOUT, Network::all(&self.inspector.engine)).await.ok().and_then(Result::ok);
        let unlisted = last_created.as_ref().filter(|(id, created)| {
            id != text(call, "NetworkID") && (listed.is_none() || created.elapsed() < LIST_TIMEOUT)
        });
        let name = listed.iter().flatten().find(|network| network.is_ours()).map(|network| &network.name);
        if let Some(other) = name.or(unlisted.map(|(id, _)| id)) {
            bail!(
                "the cluster is one flat network, and a second would not keep its containers apart; use network {other:?}, in a Compose file with `external: true`"
            );
        }
        let pools = |key: &str| call[key].as_array().map_or(&[][..], Vec::as_slice);
        ensure!(
            pools("IPv4Data")
                .iter()
                .chain(pools("IPv6Data"))
                .all(|pool| pool["AddressSpace"] == ADDRESS_SPACE),
            "give --ipam-driver selvedge too: the cluster gives out the addresses"
        );
        ensure!(
            call["Options"]["com.docker.network.internal"] != true,
            "leave --internal out: every container reaches what its host does"
        );
        // Bridge options such as `host_binding_ipv4` and `enable_icc` are meant to restrict access, so ignoring them is
        // unsafe.
        let options = call["Options"]["com.docker.network.generic"].as_object();
        let mut keys = options.into_iter().flat_map(|options| options.keys());
        if let Some(key) = keys.find(|key| key.starts_with("com.docker.network.bridge.")) {
            bail!(
                "leave option {} out: it is for Docker's bridge, and would have no effect here",
                quoted(key)
            );
        }
        ensure!(
            node.network.families().all(|family| family == Family::V4) || !pools("IPv6Data").is_empty(),
            "the cluster has IPv6; give --ipv6"
        );
        *last_created = Some((text(call, "NetworkID").into(), Instant::now()));
        Ok(())
    }
}

/// Builds the response to `Join`. The cluster's ranges get explicit routes, because another network may provide the
/// container's default route.
fn join(link: &str, node: &NodeNetwork) -> Value {
    let mut response = json!({ "InterfaceName": { "SrcName": link, "DstPrefix": "eth" } });
    let mut routes = Vec::new();
    for subnet in &node.subnets {
        let gateway = subnet.gateway();
        response[if gateway.is_ipv4() { "Gateway" } else { "GatewayIPv6" }] = json!(gateway);
        routes.push(json!({ "Destination": IpNet::from(gateway), "RouteType": ROUTE_ON_LINK }));
        let ranges = node.network.ranges().filter(|(_, range)| range.family() == subnet.family());
        routes.extend(ranges.map(
            |(_, range)| json!({ "Destination": range, "RouteType": ROUTE_VIA_GATEWAY, "NextHop": gateway }),
        ));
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
