//! The objects that are followed, with only the fields that are used, and what each means in the model.
//!
//! They are not `k8s-openapi`'s types: those keep every field, and one object that does not fit them fails its
//! whole list.

mod node;
mod service;
mod slice;

use std::{net::IpAddr, sync::Arc};

use anyhow::Result;
use ipnet::IpNet;
use selvedge_model::{
    Subnet, Timestamp,
    words::{abridged, quoted},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;

pub use self::{
    node::{ANNOTATION, Announcement, CONDITION, Condition, Node, NodeDigest},
    service::{Service, ServiceDigest, Surroundings},
    slice::{Slice, SliceDigest},
};

/// `namespace/name`, or the name of an object that has no namespace.
pub type Name = Arc<str>;

/// An object's digest, or why it cannot be read.
pub type Item<K> = (Name, Result<<K as Kind>::Digest, String>);

pub trait Kind: DeserializeOwned {
    const PATH: &str;
    const PLURAL: &str;
    const SELECTOR: Option<&str> = None;
    const METADATA_ONLY: bool = false;
    /// Whether the node can be served without them.
    const IS_OPTIONAL: bool = false;

    /// What is kept of it.
    type Digest;

    /// Also returns what every object has.
    fn digest(self) -> (Identity, Self::Digest);
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    name: String,
    namespace: String,
    resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<Labels = Nothing, Annotations = Nothing> {
    name: String,
    namespace: String,
    resource_version: String,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    labels: Labels,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Nothing {}

impl<L, A> Metadata<L, A> {
    fn created(&self) -> Timestamp {
        let time = self.creation_timestamp.as_ref().and_then(|text| humantime::parse_rfc3339(text).ok());
        time.map(Timestamp::from).unwrap_or_default()
    }

    fn identity(self) -> Identity {
        Identity { name: self.name, namespace: self.namespace, resource_version: self.resource_version }
    }
}

/// Also returns its resource version. It fails only for what is no object at all.
pub fn read<K: Kind>(object: &RawValue) -> Result<(String, Item<K>)> {
    #[derive(Deserialize)]
    struct Any {
        metadata: Identity,
    }

    let (identity, digest) = match serde_json::from_str::<K>(object.get()).map(K::digest) {
        Ok((identity, digest)) => (identity, Ok(digest)),
        Err(why) => (serde_json::from_str::<Any>(object.get())?.metadata, Err(abridged(&why.to_string()))),
    };
    let Identity { name, namespace, resource_version } = identity;
    let name = if namespace.is_empty() { name } else { format!("{namespace}/{name}") };
    Ok((resource_version, (name.into(), digest)))
}

/// A ServiceCIDR.
#[derive(Deserialize)]
pub struct ServiceRange {
    metadata: Metadata,
    #[serde(default)]
    spec: RangeSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RangeSpec {
    cidrs: Vec<String>,
}

impl Kind for ServiceRange {
    const PATH: &str = "/apis/networking.k8s.io/v1/servicecidrs";
    const PLURAL: &str = "ServiceCIDRs";
    const IS_OPTIONAL: bool = true;
    type Digest = Vec<Subnet>;

    fn digest(self) -> (Identity, Vec<Subnet>) {
        (self.metadata.identity(), self.spec.cidrs.iter().filter_map(|text| range(text)).collect())
    }
}

/// A NetworkPolicy. All that matters is that it exists.
#[derive(Deserialize)]
pub struct Policy {
    metadata: Metadata,
}

impl Kind for Policy {
    const PATH: &str = "/apis/networking.k8s.io/v1/networkpolicies";
    const PLURAL: &str = "NetworkPolicies";
    const METADATA_ONLY: bool = true;
    const IS_OPTIONAL: bool = true;
    type Digest = ();

    fn digest(self) -> (Identity, ()) {
        (self.metadata.identity(), ())
    }
}

/// The API server takes leading zeros, which are decimal to it, and IPv4 addresses that are written as IPv6.
fn address(text: &str) -> Option<IpAddr> {
    let padded = || {
        let octet =
            |digits: &str| digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())?;
        let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
        <[u8; 4]>::try_from(octets).ok().map(IpAddr::from)
    };
    text.parse().ok().or_else(padded).map(|address: IpAddr| address.to_canonical())
}

/// An address that one machine could have, as seen from others.
fn unicast(text: &str) -> Result<IpAddr, String> {
    let is_special = |address: &IpAddr| {
        address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || *address == IpAddr::from([255; 4])
    };
    let found = address(text).ok_or_else(|| format!("{} is not an IP address", quoted(text)))?;
    Some(found)
        .filter(|found| !is_special(found))
        .ok_or_else(|| format!("{found} is not the address of one machine"))
}

/// The API server also takes white space around a range, and bits beyond its prefix.
fn range(text: &str) -> Option<Subnet> {
    let (first, length) = text.trim().split_once('/')?;
    let (address, length) = (address(first)?, length.parse::<u8>().ok()?);
    let mapped = if address.is_ipv4() && first.contains(':') { 96 } else { 0 };
    IpNet::new(address, length.checked_sub(mapped)?).ok().map(Subnet::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_mean_what_they_mean_to_kubernetes() {
        for written in ["10.0.0.8", "010.000.0.08", "::ffff:10.0.0.8"] {
            assert_eq!(address(written), Some([10, 0, 0, 8].into()), "{written}");
        }
        for written in ["", "10.0.0", "10.0.0.256", "10.0.0.+8", "example.com"] {
            assert_eq!(address(written), None, "{written}");
        }
        for written in [" 10.0.0.0/8 ", "010.1.2.3/8", "::ffff:10.0.0.0/104"] {
            assert_eq!(range(written), "10.0.0.0/8".parse().ok(), "{written}");
        }
    }

    #[test]
    fn an_object_that_cannot_be_read_still_has_its_name_and_version() {
        let text =
            r#"{"metadata": {"name": "a", "namespace": "b", "resourceVersion": "7"}, "spec": {"ports": 1}}"#;
        let (version, (name, digest)) =
            read::<Service>(&RawValue::from_string(text.into()).unwrap()).unwrap();
        assert_eq!((version.as_str(), &*name), ("7", "b/a"));
        assert!(digest.is_err_and(|why| why.contains("invalid type")));
    }
}
