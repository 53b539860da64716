//! Address families, and subnet arithmetic that works the same for IPv4 and IPv6.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use serde_with::{DeserializeFromStr, SerializeDisplay};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// `0.0.0.0/0` or `::/0`.
    pub fn everything(self) -> IpNet {
        IpNet::new_assert(unspecified(self), 0)
    }

    /// The first of `addresses` that is of this family.
    pub fn pick(self, addresses: &[IpAddr]) -> Option<IpAddr> {
        addresses.iter().copied().find(|&address| Self::of(address) == self)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// `0.0.0.0` or `::`.
pub fn unspecified(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
        Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
    }
}

pub fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

/// A range from which addresses or smaller subnets are allocated. Its host bits are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Subnet(IpNet);

impl Subnet {
    pub fn net(self) -> IpNet {
        self.0
    }

    pub fn family(self) -> Family {
        Family::of(self.0.addr())
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    /// The first address, which belongs to the node that owns the subnet.
    pub fn gateway(self) -> IpAddr {
        self.offset(1)
    }

    /// The number of allocatable addresses: all except the network address, the gateway and the last address.
    pub fn host_count(self) -> u64 {
        power_of_two(self.0.max_prefix_len() - self.0.prefix_len()).saturating_sub(3)
    }

    /// The `index`th of [`host_count`](Self::host_count) addresses.
    pub fn host(self, index: u64) -> IpAddr {
        self.offset(u128::from(index) + 2)
    }

    /// The inverse of [`host`](Self::host).
    pub fn index_of(self, address: IpAddr) -> Option<u64> {
        let bits = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let index = u64::try_from(bits(address).checked_sub(bits(self.host(0)))?).ok()?;
        (self.contains(address) && index < self.host_count()).then_some(index)
    }

    /// How many subnets of length `prefix` this one divides into.
    pub fn part_count(self, prefix: u8) -> u64 {
        prefix.checked_sub(self.0.prefix_len()).map_or(0, power_of_two)
    }

    /// The `index`th of [`part_count`](Self::part_count) subnets.
    pub fn part(self, prefix: u8, index: u64) -> Self {
        let start = self.offset(u128::from(index) << (self.0.max_prefix_len() - prefix));
        Self(IpNet::new_assert(start, prefix))
    }

    fn offset(self, by: u128) -> IpAddr {
        match self.0.addr() {
            IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits().wrapping_add(by as u32)).into(),
            IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits().wrapping_add(by)).into(),
        }
    }
}

/// Counts are capped at 2³², which no allocator will reach.
fn power_of_two(bits: u8) -> u64 {
    1 << bits.min(32)
}

impl From<IpNet> for Subnet {
    fn from(net: IpNet) -> Self {
        Self(net.trunc())
    }
}

impl From<IpAddr> for Subnet {
    fn from(address: IpAddr) -> Self {
        Self(address.into())
    }
}

impl std::str::FromStr for Subnet {
    type Err = crate::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let invalid = |reason: String| crate::Invalid(format!("{} {reason}", crate::words::quoted(text)));
        let net: IpNet = (text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)))
            .map_err(|_| invalid("is not an address range such as 192.0.2.0/24".into()))?;
        if net != net.trunc() {
            return Err(invalid(format!("has bits set beyond its prefix; did you mean {}?", net.trunc())));
        }
        Ok(Self(net))
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_families_divide_the_same_way() {
        let v4: Subnet = "10.32.0.0/12".parse().unwrap();
        assert_eq!(v4.part_count(24), 4096);
        let last = v4.part(24, 4095);
        assert_eq!(last.to_string(), "10.47.255.0/24");
        assert_eq!(last.gateway().to_string(), "10.47.255.1");
        assert_eq!(last.host(last.host_count() - 1).to_string(), "10.47.255.254");

        let v6: Subnet = "fd00:1:2::/48".parse().unwrap();
        assert_eq!(v6.part(64, 0xab).host(0).to_string(), "fd00:1:2:ab::2");
    }

    #[test]
    fn a_range_with_host_bits_is_not_guessed_at() {
        let error = "10.1.2.3/8".parse::<Subnet>().unwrap_err();
        assert!(error.0.contains("did you mean 10.0.0.0/8"), "{error}");
    }
}
