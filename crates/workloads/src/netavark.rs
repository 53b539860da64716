//! The plugin for netavark, Podman's network stack. It implements version 1.0.0 of the plugin API.

use std::{
    fs::{self, File},
    io::{self, Read},
    net::IpAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use selvedge_model::{
    DOMAIN, HostPort, Membership, NetworkName, Weight,
    words::{abridged, quoted},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Attach, Attached, Interface, Placement,
    cni::install::PLUGIN,
    host_port_limits,
    link::WORKLOAD_MAC,
    plugin::{self, MAX_INPUT_BYTES},
    socket,
};

const COMMANDS: [&str; 4] = ["info", "create", "setup", "teardown"];

/// Keeps the networks of netavark apart from those of CNI, whose garbage collection goes by name.
pub(crate) const NETWORK_PREFIX: &str = "netavark:";
/// Precedes the `socket` option of a network other than the default. A release that would ignore the network's name then
/// finds no agent, and attaches nothing.
const ISOLATED: &str = "isolated:";

/// The input of `setup` and `teardown`. Go encodes an empty list as `null`.
#[derive(Deserialize)]
struct Call {
    container_id: String,
    container_name: String,
    port_mappings: Option<Vec<PortMapping>>,
    network: Value,
    network_options: Options,
}

#[derive(Deserialize)]
struct Options {
    interface_name: String,
    aliases: Option<Vec<String>>,
    static_ips: Option<Vec<IpAddr>>,
    static_mac: Option<String>,
}

#[derive(Deserialize)]
struct PortMapping {
    host_ip: String,
    host_port: u16,
    container_port: u16,
    /// One protocol, or several separated by commas.
    protocol: String,
    range: u16,
}

impl PortMapping {
    /// The number of host ports that the mapping asks for.
    fn count(&self) -> usize {
        self.protocol.split(',').count().saturating_mul(self.range.max(1).into())
    }
}

/// Whether Podman or netavark started this process as its plugin.
pub fn is_called() -> bool {
    std::env::args_os().nth(1).is_some_and(|command| COMMANDS.iter().any(|known| command == *known))
}

pub fn main() -> ExitCode {
    let (output, code) = match run() {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(error) => (Some(json!({ "error": format!("{error:#}") })), ExitCode::FAILURE),
    };
    output
        .map_or(Ok(()), |output| serde_json::to_writer(io::stdout(), &output))
        .map_or(ExitCode::FAILURE, |()| code)
}

fn run() -> Result<Option<Value>> {
    let mut arguments = std::env::args_os().skip(1);
    let command = arguments.next().unwrap_or_default();
    if command == "info" {
        return Ok(Some(json!({ "version": env!("CARGO_PKG_VERSION"), "api_version": "1.0.0" })));
    }
    ensure!(!io::IsTerminal::is_terminal(&io::stdin()), "this command is for Podman; see `selvedge --help`");
    let input: Value =
        serde_json::from_reader(io::stdin().lock().take(MAX_INPUT_BYTES)).context("the input is not JSON")?;
    if command == "create" {
        return create(input).map(Some);
    }
    let call = Call::deserialize(input).map_err(|error| {
        anyhow!("the input is not a container's network options: {}", abridged(&error.to_string()))
    })?;
    let interface =
        Interface { container: call.container_id.clone(), name: call.network_options.interface_name.clone() };
    let agent = agent_socket(&call.network);
    if command == "teardown" {
        return Ok(plugin::detach(&agent, &interface).map(|()| None)?);
    }
    let path = arguments.next().context("setup needs the path of a network namespace")?;
    let namespace = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
    let placement = call.placement()?;
    let attached = plugin::attach(&agent, call.attach(interface.clone())?, placement, &namespace)?;
    Ok(Some(status(&interface, &attached)))
}

fn agent_socket(network: &Value) -> PathBuf {
    match network["options"]["socket"].as_str() {
        Some(path) => path.trim_start_matches(ISOLATED).into(),
        None => socket::path(selvedge_files::RUN_DIR.as_ref()),
    }
}

fn membership(network: &Value) -> Result<Membership> {
    let name = NetworkName::parse(network["name"].as_str().unwrap_or_default())?;
    Ok(Membership::new(name, network["internal"] == true)?)
}

fn create(mut network: Value) -> Result<Value> {
    let membership = membership(&network)?;
    ensure!(
        network["subnets"].as_array().is_none_or(Vec::is_empty),
        "leave --subnet out: the cluster gives each node its own, and --ip works without it"
    );
    if let Some(other) =
        network["options"].as_object().into_iter().flat_map(|all| all.keys()).find(|key| *key != "socket")
    {
        bail!("unknown option {}; the only one is \"socket\"", quoted(other));
    }
    if !membership.name.is_default() {
        let socket = format!("{ISOLATED}{}", agent_socket(&network).display());
        network["options"] = json!({ "socket": socket });
    }
    (network["ipam_options"], network["dns_enabled"]) = (json!({ "driver": "none" }), false.into());
    Ok(network)
}

impl Call {
    /// `podman network reload` asks for the addresses and the MAC that the interface had.
    fn placement(&self) -> Result<Placement> {
        let Options { static_ips, static_mac, .. } = &self.network_options;
        ensure!(
            static_mac.as_ref().is_none_or(|mac| mac.eq_ignore_ascii_case(&WORKLOAD_MAC.to_string())),
            "leave --mac-address out: the container's link is routed, so nobody else would see that address"
        );
        Ok(Placement {
            network: membership(&self.network)?,
            addresses: static_ips.clone().unwrap_or_default(),
        })
    }

    fn attach(self, interface: Interface) -> Result<Attach> {
        let aliases = self.network_options.aliases;
        let mappings = self.port_mappings.unwrap_or_default();
        host_port_limits::check_workload(
            mappings.iter().map(PortMapping::count).fold(0, usize::saturating_add),
        )?;
        let mut host_ports = Vec::new();
        for PortMapping { host_ip, host_port, container_port, protocol, range } in mappings {
            let address = (!host_ip.is_empty()).then(|| host_ip.parse()).transpose();
            let address =
                address.with_context(|| format!("host_ip {} is not an IP address", quoted(&host_ip)))?;
            for protocol in protocol.split(',').map(str::parse) {
                let protocol = protocol?;
                let pairs = (host_port..=u16::MAX).zip(container_port..=u16::MAX);
                host_ports.extend(pairs.take(range.max(1).into()).map(|(port, target)| HostPort {
                    address,
                    protocol,
                    port,
                    target,
                }));
            }
        }
        Ok(Attach {
            aliases: interface.aliases(aliases.iter().flatten().map(String::as_str)),
            interface,
            network: format!("{NETWORK_PREFIX}{}", self.network["name"].as_str().unwrap_or_default()),
            name: self.container_name,
            services: Vec::new(),
            weight: Weight::default(),
            host_ports,
            ports_are_held: true,
            pod: None,
        })
    }
}

fn status(interface: &Interface, attached: &Attached) -> Value {
    let subnet =
        |&(address, gateway): &(IpAddr, IpAddr)| json!({ "ipnet": IpNet::from(address), "gateway": gateway });
    let subnets: Vec<_> = attached.addresses.iter().map(subnet).collect();
    json!({
        "dns_server_ips": attached.name_servers,
        "dns_search_domains": [DOMAIN],
        "interfaces": { &interface.name: { "mac_address": attached.mac, "subnets": subnets } },
    })
}

/// The path of the plugin in one of netavark's plugin directories.
pub fn path(directory: &Path) -> PathBuf {
    directory.join(PLUGIN)
}

/// Installs the plugin as a symbolic link to the CNI plugin, which is the same program.
pub fn install(directory: &Path, cni_bin_dir: &Path) -> Result<()> {
    let link = path(directory);
    let program = std::path::absolute(cni_bin_dir.join(PLUGIN))?;
    let directory = directory.to_owned();
    selvedge_files::deferred::write_or_defer(&link.clone(), move || {
        // The link's target may not exist yet, if its installation was deferred by a full disk.
        let is_right =
            fs::canonicalize(&program).is_ok_and(|real| fs::canonicalize(&link).ok() == Some(real));
        if !is_right {
            selvedge_files::create_directory(&directory, 0o755)?;
            selvedge_files::remove(&link)?;
            symlink(&program, &link).with_context(|| format!("cannot write {}", link.display()))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the number of host ports for one mapping of every port number.
    fn map_all_ports(host_ip: &str, protocol: &str) -> Result<usize> {
        let call = Call::deserialize(json!({
            "container_id": "c",
            "container_name": "c",
            "port_mappings": [
                { "host_ip": host_ip, "host_port": 1, "container_port": 1, "protocol": protocol, "range": 65_535 },
            ],
            "network": {},
            "network_options": { "interface_name": "eth0" },
        }))?;
        Ok(call.attach(Interface { container: "c".into(), name: "eth0".into() })?.host_ports.len())
    }

    #[test]
    fn too_many_host_ports_are_refused_before_they_are_expanded() {
        assert_eq!(map_all_ports("", "tcp").unwrap(), 65_535);
        let error = map_all_ports("", &["tcp"; 100].join(",")).unwrap_err().to_string();
        assert!(error.contains("maps 6553500 host ports"), "{error}");
    }

    #[test]
    fn errors_quote_a_bounded_part_of_the_input() {
        let long = "x".repeat(10_000);
        let option = create(json!({ "name": PLUGIN, "options": { &long: "" } })).unwrap_err();
        for error in [option, map_all_ports(&long, "tcp").unwrap_err()] {
            let message = format!("{error:#}");
            assert!(message.len() < 200 && message.contains("(10000 bytes)"), "{message}");
        }
    }
}
