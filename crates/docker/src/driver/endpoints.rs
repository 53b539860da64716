//! The network driver's calls.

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

/// For `-p 80`. They lie above those that the kernel gives to clients.
const ANY_PORT: RangeInclusive<u16> = 61_000..=65_535;
/// How long Docker may take to list its networks, and to list a new one among them.
const LISTING: Duration = Duration::from_secs(5);
const BY_GATEWAY: u8 = 0;
const ON_LINK: u8 = 1;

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
    pub(super) async fn answer_about_endpoints(&self, method: &str, call: &Value) -> Result<Option<Value>> {
        let interface = Endpoint::interface(text(call, "EndpointID"));
        match method {
            "GetCapabilities" => return Ok(Some(json!({ "Scope": "local", "ConnectivityScope": "global" }))),
            "Join" => return Ok(Some(join(&container_end_name(&interface.id()), &self.place().await?))),
            "EndpointOperInfo" => return Ok(Some(json!({ "Value": {} }))),
            "CreateNetwork" => self.admit(call).await?,
            "DeleteNetwork" => _ = self.newest.lock().await.take_if(|(id, _)| id == text(call, "NetworkID")),
            "CreateEndpoint" => {
                let given =
                    ["Address", "AddressIPv6"].map(|key| text(&call["Interface"], key).parse::<IpNet>());
                let (addresses, mac) = (
                    given.iter().flatten().map(IpNet::addr).collect(),
                    text(&call["Interface"], "MacAddress").into(),
                );
                self.place().await?;
                self.ask(Request::Prepare(Endpoint { id: interface.container, mac, addresses })).await?;
            }
            "ProgramExternalConnectivity" => {
                let bindings =
                    Option::<Vec<PortBinding>>::deserialize(&call["Options"]["com.docker.network.portmap"])?;
                let choices =
                    bindings.iter().flatten().map(PortBinding::choice).collect::<Result<Vec<_>>>()?;
                if !choices.is_empty() {
                    self.place().await?;
                    self.ask(Request::Publish(interface, choices)).await?;
                }
            }
            "RevokeExternalConnectivity" => _ = self.ask(Request::Publish(interface, Vec::new())).await?,
            "DeleteEndpoint" => _ = self.ask(Request::Detach(interface)).await?,
            "Leave" | "DiscoverNew" | "DiscoverDelete" => {}
            _ => return Ok(None),
        }
        Ok(Some(json!({})))
    }

    async fn admit(&self, call: &Value) -> Result<()> {
        let place = self.place().await?;
        let mut newest = self.newest.lock().await;
        let listed = timeout(LISTING, Network::all(&self.engine)).await.ok().and_then(Result::ok);
        let unlisted = newest
            .as_ref()
            .filter(|(id, at)| id != text(call, "NetworkID") && (listed.is_none() || at.elapsed() < LISTING));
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
        // Such as `host_binding_ipv4` and `enable_icc`, which are given in order to keep clients out.
        let options = call["Options"]["com.docker.network.generic"].as_object();
        let mut keys = options.into_iter().flat_map(|options| options.keys());
        if let Some(key) = keys.find(|key| key.starts_with("com.docker.network.bridge.")) {
            bail!(
                "leave option {} out: it is for Docker's bridge, and would have no effect here",
                quoted(key)
            );
        }
        ensure!(
            place.network.families().all(|family| family == Family::V4) || !pools("IPv6Data").is_empty(),
            "the cluster has IPv6; give --ipv6"
        );
        *newest = Some((text(call, "NetworkID").into(), Instant::now()));
        Ok(())
    }
}

/// The cluster's ranges get routes of their own, since another network may have the default route.
fn join(link: &str, place: &NodeNetwork) -> Value {
    let (mut answer, mut routes) =
        (json!({ "InterfaceName": { "SrcName": link, "DstPrefix": "eth" } }), Vec::new());
    for subnet in &place.subnets {
        let gateway = subnet.gateway();
        answer[if gateway.is_ipv4() { "Gateway" } else { "GatewayIPv6" }] = json!(gateway);
        routes.push(json!({ "Destination": IpNet::from(gateway), "RouteType": ON_LINK }));
        let ranges = place.network.ranges().filter(|(_, range)| range.family() == subnet.family());
        routes.extend(
            ranges.map(
                |(_, range)| json!({ "Destination": range, "RouteType": BY_GATEWAY, "NextHop": gateway }),
            ),
        );
    }
    answer["StaticRoutes"] = routes.into();
    answer
}

impl PortBinding {
    fn choice(&self) -> Result<PortChoice> {
        let protocol = Protocol::from_number(self.proto)
            .with_context(|| format!("protocol {} has no ports", self.proto))?;
        let address = (!self.host_ip.is_empty()).then(|| self.host_ip.parse()).transpose()?;
        let (port, last) =
            if self.host_port == 0 { ANY_PORT.into_inner() } else { (self.host_port, self.host_port_end) };
        Ok(PortChoice { first: HostPort { address, protocol, port, target: self.port }, last })
    }
}
