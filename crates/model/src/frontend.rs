//! Frontends: the addresses and ports at which clients reach a service.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{Family, Invalid, unspecified, words::quoted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// The number in the IP header.
    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.number() == number)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

impl FromStr for Protocol {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        (Self::ALL.into_iter().find(|protocol| text.eq_ignore_ascii_case(&protocol.to_string())))
            .ok_or_else(|| Invalid(format!("{} is not a protocol; use tcp, udp or sctp", quoted(text))))
    }
}

/// A protocol and port, at one address or at any address of the node. Where both exist, the exact one wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    /// `0.0.0.0` and `::` stand for any address of the node in that family.
    pub address: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

impl Frontend {
    pub fn family(&self) -> Family {
        Family::of(self.address)
    }

    pub fn is_any_address(&self) -> bool {
        self.address.is_unspecified()
    }

    /// The same port at any address of the node.
    pub fn at_any_address(self) -> Self {
        Self { address: unspecified(self.family()), ..self }
    }
}

/// Formats as `port 8000/tcp` or `10.48.0.2:80/tcp`, for use in a sentence. The first form does not show the family.
impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_any_address() {
            write!(f, "port {}/{}", self.port, self.protocol)
        } else {
            write!(f, "{}/{}", SocketAddr::new(self.address, self.port), self.protocol)
        }
    }
}
