//! Reads Swarm's desired state from the Engine API. Only the fields that the rules need are kept, because labels,
//! options and a service's environment may contain secrets.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use selvedge_docker::Engine;
use selvedge_docker::sandbox;
use serde_json::{Value, json};

use super::{Network, Options, Snapshot};

/// Several addresses of each node are pinged, because a single task may be shutting down.
const PINGS_PER_NODE: usize = 3;

pub fn read(options: &Options, snapshot: &mut Snapshot) -> Result<()> {
    let engine = Engine::new(options.docker_socket.clone());
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let swarm = engine.get::<Value>("/info").await?["Swarm"].take();
        snapshot.is_member = swarm["LocalNodeState"] == "active";
        if !snapshot.is_member {
            return Ok(());
        }
        snapshot.address = text(&swarm["NodeAddr"]).parse().ok();
        for listed in
            engine.get::<Vec<Value>>("/networks").await?.iter().filter(|network| network["Driver"] == "overlay")
        {
            // The network may have been removed since it was listed.
            if let Ok(network) = engine.get(&format!("/networks/{}?verbose=true", text(&listed["Id"]))).await
            {
                add_network(&network, &swarm["NodeAddr"], options, snapshot)?;
            }
        }
        if swarm["ControlAvailable"] == true {
            add_services(
                &engine.get::<Vec<_>>("/services?status=true").await?,
                &engine.get::<Vec<_>>("/tasks").await?,
                snapshot,
            );
        } else {
            snapshot.notes.push(
                "only a manager knows which tasks are stopping; compare the output of --save from this node and a manager"
                    .into(),
            );
        }
        Ok(())
    })
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// `own` is this node's address.
fn add_network(network: &Value, own: &Value, options: &Options, snapshot: &mut Snapshot) -> Result<()> {
    let only =
        |from: &Value, keys: &[&str]| Value::from_iter(keys.iter().map(|&key| (key, from[key].clone())));
    let each = |from: &Value, keep: &dyn Fn(&Value) -> Value| {
        Value::from_iter(
            from.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), keep(value))),
        )
    };
    let task = |task: &Value| json!({"Name": task["Name"], "EndpointID": task["EndpointID"], "EndpointIP": task["EndpointIP"], "Info": only(&task["Info"], &["Host IP"])});
    let service = |service: &Value| json!({"VIP": service["VIP"], "Ports": service["Ports"], "LocalLBIndex": service["LocalLBIndex"], "Tasks": Value::from_iter(items(&service["Tasks"]).map(task))});
    // Keeps Docker's order of fields, because the parser needs a network's name before its endpoints.
    let fields =
        ["Name", "Id", "Scope", "Driver"].map(|key| (key, network[key].clone())).into_iter().chain([
            (
                "Containers",
                each(&network["Containers"], &|container| {
                    only(container, &["Name", "EndpointID", "MacAddress", "IPv4Address", "IPv6Address"])
                }),
            ),
            ("Services", each(&network["Services"], &service)),
        ]);
    let fields = fields
        .map(|(key, value)| Ok(format!("\"{key}\": {}", serde_json::to_string_pretty(&value)?)))
        .collect::<Result<Vec<_>>>()?;
    let (name, id) = (text(&network["Name"]), text(&network["Id"]));
    let sandbox = if network["Ingress"] == true { sandbox::INGRESS.into() } else { sandbox::balancer(id) };
    let sandbox = options.docker_exec_root.join("netns").join(sandbox);
    snapshot.add(
        format!("network-{name}.json"),
        &format!("docker network inspect -v {id}"),
        &format!("[{{\n{}\n}}]\n", fields.join(",\n")),
    );
    if sandbox.exists() {
        // Docker lists the load balancers' own endpoints as tasks of a service with an empty name, which sorts first.
        // Docker 28 omits them.
        let tasks = network["Services"]
            .as_object()
            .into_iter()
            .flatten()
            .flat_map(|(_, service)| items(&service["Tasks"]));
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        let is_alone = items(&network["Peers"]).count() <= 1;
        for task in tasks.filter(|task| is_alone || task["Info"]["Host IP"] != *own) {
            let addresses = hosts.entry(text(&task["Info"]["Host IP"]).to_owned()).or_default();
            addresses.extend(text(&task["EndpointIP"]).parse::<std::net::IpAddr>().ok());
            addresses.truncate(PINGS_PER_NODE);
        }
        hosts.retain(|_, addresses| !addresses.is_empty());
        if hosts.len() + 1 < items(&network["Peers"]).count() {
            snapshot.skipped.push(format!(
                "some nodes on network {name} were not pinged, since Docker lists no address of theirs"
            ));
        }
        let subnets = items(&network["IPAM"]["Config"])
            .filter_map(|config| text(&config["Subnet"]).parse().ok())
            .collect();
        let is_encrypted = network["Options"].get("encrypted").is_some();
        snapshot.networks.push(Network { name: name.into(), is_encrypted, subnets, sandbox, hosts });
    }
    Ok(())
}

fn add_services(services: &[Value], tasks: &[Value], snapshot: &mut Snapshot) {
    let service = |service: &Value| {
        let ports = items(&service["Endpoint"]["Ports"]).filter(|port| port["PublishMode"] != "host");
        let ports = Vec::from_iter(ports.map(|port| {
            format!("*:{}->{}/{}", port["PublishedPort"], port["TargetPort"], text(&port["Protocol"]))
        }));
        let mode = if service["Spec"]["Mode"]["Global"].is_null() { "replicated" } else { "global" };
        let status = &service["ServiceStatus"];
        format!(
            "{} {} {mode} {}/{} - {}\n",
            text(&service["ID"]),
            text(&service["Spec"]["Name"]),
            status["RunningTasks"],
            status["DesiredTasks"],
            ports.join(", ")
        )
    };
    let rows = String::from_iter(services.iter().map(service));
    snapshot.add(
        "service-ls.txt".into(),
        "docker service ls",
        &format!("ID NAME MODE REPLICAS IMAGE PORTS\n{rows}"),
    );

    let names = HashMap::<_, _>::from_iter(
        services.iter().map(|service| (text(&service["ID"]), text(&service["Spec"]["Name"]))),
    );
    let state = |value: &Value| {
        String::from_iter(
            text(value)
                .char_indices()
                .map(|(index, letter)| if index == 0 { letter.to_ascii_uppercase() } else { letter }),
        )
    };
    let task = |task: &Value| {
        let name = names.get(text(&task["ServiceID"]))?;
        let node = text(&task["NodeID"]);
        let slot = task["Slot"].as_u64().map_or(node.into(), |slot| slot.to_string());
        Some(format!(
            "{} {name}.{slot} - {node} {} {}\n",
            text(&task["ID"]),
            state(&task["DesiredState"]),
            state(&task["Status"]["State"])
        ))
    };
    let rows = String::from_iter(tasks.iter().filter_map(task));
    snapshot.add(
        "service-ps.txt".into(),
        "docker service ps $(docker service ls -q)",
        &format!("ID NAME IMAGE NODE DESIRED STATE CURRENT STATE\n{rows}"),
    );
}
