//! The fast path's programs and maps in the kernel. The structures are those of `bpf/maps.h`.

use std::{io, net::IpAddr, path::Path, sync::Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use selvedge_bpf::{Loaded, Map, Program, Skeleton};
use selvedge_model::{FastPathCounters, Vxlan};
use selvedge_netlink::route::{Mac, TcHook};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

// SAFETY: scripts/build-bpf writes both files at once, and checks these numbers.
const SKELETON: Skeleton<5, 2> = unsafe {
    Skeleton::new(
        include_bytes!("../../bpf/compiled/loader.bin"),
        include_bytes!("../../bpf/compiled/object.bin"),
    )
};

/// How the names of our programs start, in every release.
pub const NAME_PREFIX: &str = "selvedge_";

/// A busy connection takes two slots, and a machine with more CPUs has more of them.
const SLOTS_PER_CPU: u32 = 16_384;
const MAX_SLOTS: u32 = 131_072;

#[repr(C)]
#[derive(Clone, PartialEq, FromBytes, IntoBytes, Immutable)]
struct Settings {
    multipliers: [u64; 5],
    slots: u32,
    epoch: u32,
    timeouts: TcpTimeouts,
    tunnel: u32,
    node: [u8; 16],
    vni: [u8; 4],
    port: [u8; 2],
    tunnel_mac: [u8; 6],
    node_is_ipv6: u8,
    all_links_are_ethernet: u8,
    bridge_mac: [u8; 6],
}

/// Conntrack's timeouts, in milliseconds.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
pub struct TcpTimeouts {
    pub established: u32,
    pub close_wait: u32,
    pub close: u32,
    pub unacknowledged: u32,
}

#[repr(C)]
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
struct Counters {
    packets: u64,
    bytes: u64,
    learnt: u64,
    no_room: u64,
}

/// What the programs know of a link. `struct link` says what the fields mean.
#[derive(Clone, Copy, PartialEq)]
pub struct LinkTraits {
    pub is_ethernet: bool,
    pub is_local: bool,
    pub may_skip_queue: bool,
}

/// What the programs know of the node.
pub struct NodeSettings {
    pub address: IpAddr,
    pub vxlan: Vxlan,
    /// The index and MAC of the tunnel's device, if packets may go round it.
    pub tunnel: Option<(u32, Mac)>,
    pub all_links_are_ethernet: bool,
    /// The MAC of the bridge whose ports have the programs.
    pub bridge: Option<Mac>,
}

pub struct Programs {
    ingress: Program,
    egress: Program,
    settings_map: Map<Settings>,
    counters: Map<Counters>,
    links: Map<[u8; 4]>,
    /// What `settings_map` holds.
    settings: Mutex<Settings>,
}

impl Programs {
    /// Loading is the probe of the kernel's features. The error says what is missing.
    pub fn load() -> Result<Self> {
        ensure!(cfg!(target_endian = "little"), "it is built only for little-endian machines");
        let slots = (SLOTS_PER_CPU * rustix::thread::sched_getaffinity(None)?.count()).min(MAX_SLOTS);
        let Loaded { maps: [settings_map, counters, links, _flows, _sightings], programs: [ingress, egress] } =
            SKELETON.load([0, 0, 0, slots, 0]).map_err(explain)?;

        let mut multipliers = [0u64; 5];
        getrandom(multipliers.as_mut_bytes(), GetRandomFlags::empty())?;
        let settings = Settings {
            multipliers: multipliers.map(|multiplier| multiplier | 1),
            slots,
            ..Settings::new_zeroed()
        };
        Ok(Self {
            ingress: ingress?,
            egress: egress?,
            settings_map: Map::new(settings_map)?,
            counters: Map::new(counters)?,
            links: Map::new(links)?,
            settings: Mutex::new(settings),
        })
    }

    pub fn on(&self, hook: TcHook) -> &Program {
        if hook == TcHook::Ingress { &self.ingress } else { &self.egress }
    }

    pub fn set_node(&self, node: &NodeSettings) -> Result<()> {
        self.change_settings(|settings| {
            (settings.tunnel, Mac(settings.tunnel_mac)) = node.tunnel.unwrap_or((0, Mac([0; 6])));
            settings.node = match node.address {
                IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
                IpAddr::V6(address) => address.octets(),
            };
            settings.node_is_ipv6 = node.address.is_ipv6().into();
            settings.vni = (node.vxlan.vni << 8).to_be_bytes();
            settings.port = node.vxlan.port.to_be_bytes();
            settings.bridge_mac = node.bridge.map_or([0; 6], |Mac(mac)| mac);
            settings.all_links_are_ethernet = node.all_links_are_ethernet.into();
        })
    }

    pub fn set_timeouts(&self, timeouts: TcpTimeouts) -> Result<()> {
        self.change_settings(|settings| settings.timeouts = timeouts)
    }

    /// Discards every cached path.
    pub fn flush(&self) -> Result<()> {
        self.change_settings(|settings| settings.epoch = settings.epoch.wrapping_add(1))
    }

    /// Any change starts a new epoch. Without one, nothing is written.
    fn change_settings(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut written = self.settings.lock().expect("a panic ends the process");
        let mut settings = written.clone();
        change(&mut settings);
        if settings != *written {
            settings.epoch = written.epoch.checked_add(1).unwrap_or(1);
            self.settings_map.set(0, &settings).context("cannot write the programs' settings")?;
            *written = settings;
        }
        Ok(())
    }

    /// Paths are learnt only to the links that have traits.
    pub fn set_link(&self, index: u32, traits: Option<LinkTraits>) -> io::Result<()> {
        let Some(LinkTraits { is_ethernet, is_local, may_skip_queue }) = traits else {
            return self.links.delete(index);
        };
        self.links.set(index, &[is_ethernet, is_local, may_skip_queue, false].map(u8::from))
    }

    pub fn counters(&self) -> FastPathCounters {
        let mut total = FastPathCounters::default();
        for of_cpu in self.counters.get(0).unwrap_or_default() {
            total.packets += of_cpu.packets;
            total.bytes += of_cpu.bytes;
            total.paths_learnt += of_cpu.learnt;
            total.paths_without_room += of_cpu.no_room;
        }
        total
    }
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EPERM) => anyhow!(
            "the agent may not load BPF programs, which takes CAP_SYS_ADMIN outside any user namespace"
        ),
        Some(libc::ENOSYS) => anyhow!("the kernel has no BPF (CONFIG_BPF_SYSCALL)"),
        _ if !Path::new("/sys/kernel/btf/vmlinux").exists() => {
            anyhow!("the kernel has no BTF (CONFIG_DEBUG_INFO_BTF)")
        }
        _ => {
            anyhow!("the kernel refused its programs, which take Linux 6.1 with BTF for its modules: {error}")
        }
    }
}
