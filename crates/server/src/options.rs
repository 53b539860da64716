//! The server's configuration, and the defaults for the network of a new cluster.

use std::{
    net::{Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use selvedge_model::{Capabilities, Family, Network, Subnet, Vxlan};
use selvedge_protocol::random;

use crate::store::Location;

pub struct Options {
    pub state_dir: PathBuf,
    pub store: Location,
    /// None means the default port on every address.
    pub listen: Option<SocketAddr>,
    pub network: NetworkOptions,
    /// The lifetime of a new cluster's token. None means that it never expires.
    pub token_lifetime: Option<Duration>,
}

/// An option that is not set takes its default in a new cluster, and its stored value in an existing one.
#[derive(Clone, Debug, Default)]
pub struct NetworkOptions {
    pub families: Option<Vec<Family>>,
    pub workload_ranges: Vec<Subnet>,
    pub service_ranges: Vec<Subnet>,
    pub vxlan_port: Option<u16>,
    pub vni: Option<u32>,
}

impl NetworkOptions {
    pub(crate) fn resolve(&self) -> Result<Network> {
        let named = |ranges: &[Subnet]| -> Vec<_> { ranges.iter().map(|range| range.family()).collect() };
        let mut families = match (&self.families, &self.workload_ranges[..], &self.service_ranges[..]) {
            (Some(families), ..) => families.clone(),
            (None, [], []) => vec![Family::V4],
            (None, workloads, services) => [named(workloads), named(services)].concat(),
        };
        families.sort();
        families.dedup();

        // A unique local prefix. RFC 4193 requires it to be random.
        let unique_local = || {
            let ([a, b, c, d, e], mut bytes) = (random(), [0; 16]);
            bytes[..6].copy_from_slice(&[0xfd, a, b, c, d, e]);
            Ipv6Addr::from(bytes).into()
        };
        let choose = |given: &[Subnet], v4: IpNet, v6_prefix: u8| -> Result<Vec<Subnet>> {
            if let Some(stray) = given.iter().find(|range| !families.contains(&range.family())) {
                bail!("{stray} is {}, which --ip-family leaves out", stray.family());
            }
            let mut ranges = given.to_vec();
            ranges.extend(families.iter().filter(|family| !named(given).contains(family)).map(|family| {
                match family {
                    Family::V4 => Subnet::from(v4),
                    Family::V6 => IpNet::new_assert(unique_local(), v6_prefix).into(),
                }
            }));
            ranges.sort();
            Ok(ranges)
        };
        let default = Vxlan::default();
        let network = Network {
            workloads: choose(&self.workload_ranges, IpNet::new_assert([10, 32, 0, 0].into(), 12), 48)?,
            services: choose(&self.service_ranges, IpNet::new_assert([10, 48, 0, 0].into(), 16), 108)?,
            vxlan: Vxlan {
                port: self.vxlan_port.unwrap_or(default.port),
                vni: self.vni.unwrap_or(default.vni),
            },
            capabilities: Capabilities::default(),
        };
        network.check()?;
        Ok(network)
    }

    pub(crate) fn check_against(&self, network: &Network) -> Result<()> {
        let within = |given: &[Subnet], stored: &[Subnet]| given.iter().all(|range| stored.contains(range));
        for (flag, agrees) in [
            (
                "--ip-family",
                self.families.as_ref().is_none_or(|given| network.families().eq(given.iter().copied())),
            ),
            ("--workload-range", within(&self.workload_ranges, &network.workloads)),
            ("--service-range", within(&self.service_ranges, &network.services)),
            ("--vxlan-port", self.vxlan_port.is_none_or(|port| port == network.vxlan.port)),
            ("--vni", self.vni.is_none_or(|vni| vni == network.vxlan.vni)),
        ] {
            ensure!(agrees, "{flag} cannot change once a cluster exists, and this one has {network}");
        }
        Ok(())
    }
}
