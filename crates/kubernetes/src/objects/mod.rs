//! The Kubernetes objects that are watched, reduced to the fields in use, and their translation into the model.
//!
//! The types from `k8s-openapi` are not used, because they keep every field in memory, and one object that does not fit
//! them makes its whole list fail to parse.

mod cluster_policy;
mod node;
mod pod;
mod policy;
mod selector;
mod service;
mod slice;

use std::{borrow::Cow, collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::Result;
use ipnet::IpNet;
use selvedge_model::{
    Subnet, Timestamp,
    words::{abridged, quoted},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

pub use self::{
    cluster_policy::{ClusterNetworkPolicy, ClusterPolicyDefinition},
    node::{ANNOTATION, CONDITION, Condition, Node, NodeInfo, OverlayAnnotation},
    pod::{Announcement, Namespace, Pod, PodInfo},
    policy::{NetworkPolicy, PolicyInfo},
    service::{NodeAddresses, Service, ServiceInfo},
    slice::{EndpointSlice, EndpointSliceInfo},
};

/// `namespace/name`, or the name of an object that has no namespace.
pub type Name = Arc<str>;

/// An object's name with its parsed contents, or with the reason why it cannot be parsed.
pub type Item<K> = (Name, Result<<K as Kind>::Info, String>);

pub trait Kind: DeserializeOwned {
    const PATH: &str;
    const PLURAL: &str;
    const SELECTOR: Option<&str> = None;
    const FIELD_SELECTOR: Option<&str> = None;
    const METADATA_ONLY: bool = false;
    /// Whether the agent can work without access to this kind.
    const IS_OPTIONAL: bool = false;
    /// Whether the kind exists only while its CustomResourceDefinition does.
    const IS_CUSTOM: bool = false;

    /// The part of the object that is kept in memory.
    type Info;

    /// The object without the fields that are not read, for the [cache](crate::cache). None keeps it whole.
    fn fields_in_use(&self) -> Option<Box<RawValue>> {
        None
    }

    /// Splits the object into its identity and the part that is kept.
    fn into_info(self) -> (Identity, Self::Info);
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    name: String,
    namespace: String,
    resource_version: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<Labels = Ignored, Annotations = Ignored> {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    labels: Labels,
    annotations: Annotations,
}

#[derive(Default, Serialize, Deserialize)]
struct Ignored {}

type LabelMap = BTreeMap<String, String>;

impl<L, A> Metadata<L, A> {
    fn created(&self) -> Timestamp {
        let time = self.creation_timestamp.as_ref().and_then(|text| humantime::parse_rfc3339(text).ok());
        time.map(Timestamp::from).unwrap_or_default()
    }

    fn identity(self) -> Identity {
        Identity { name: self.name, namespace: self.namespace, resource_version: self.resource_version }
    }
}

pub struct Parsed<'a, K: Kind> {
    pub version: String,
    pub item: Item<K>,
    /// An object that gives the same item.
    pub for_cache: Cow<'a, RawValue>,
}

/// Fails only if even the metadata cannot be parsed.
pub fn read<K: Kind>(object: &RawValue) -> Result<Parsed<'_, K>> {
    #[derive(Deserialize)]
    struct Any {
        metadata: Identity,
    }

    let parsed = serde_json::from_str::<K>(object.get());
    let for_cache = parsed.as_ref().ok().and_then(K::fields_in_use).map_or(Cow::Borrowed(object), Cow::Owned);
    let (identity, info) = match parsed.map(K::into_info) {
        Ok((identity, info)) => (identity, Ok(info)),
        Err(error) => {
            (serde_json::from_str::<Any>(object.get())?.metadata, Err(abridged(&error.to_string())))
        }
    };
    let Identity { name, namespace, resource_version } = identity;
    let name = if namespace.is_empty() { name } else { format!("{namespace}/{name}") };
    Ok(Parsed { version: resource_version, item: (name.into(), info), for_cache })
}

/// A ServiceCIDR.
#[derive(Deserialize)]
pub struct ServiceCidr {
    metadata: Metadata,
    #[serde(default)]
    spec: ServiceCidrSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ServiceCidrSpec {
    cidrs: Vec<String>,
}

impl Kind for ServiceCidr {
    const PATH: &str = "/apis/networking.k8s.io/v1/servicecidrs";
    const PLURAL: &str = "ServiceCIDRs";
    const IS_OPTIONAL: bool = true;
    type Info = Vec<Subnet>;

    fn into_info(self) -> (Identity, Vec<Subnet>) {
        (self.metadata.identity(), self.spec.cidrs.iter().filter_map(|text| parse_cidr(text)).collect())
    }
}

/// Parses an IP address as the API server does: leading zeros are decimal, and an IPv4-mapped IPv6 address is IPv4.
fn parse_address(text: &str) -> Option<IpAddr> {
    let padded = || {
        let octet =
            |digits: &str| digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())?;
        let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
        <[u8; 4]>::try_from(octets).ok().map(IpAddr::from)
    };
    text.parse().ok().or_else(padded).map(|address: IpAddr| address.to_canonical())
}

/// Parses a unicast address that other machines could reach.
fn parse_unicast(text: &str) -> Result<IpAddr, String> {
    let is_special = |address: &IpAddr| {
        address.is_unspecified()
            || address.is_loopback()
            || address.is_multicast()
            || *address == IpAddr::from([255; 4])
    };
    let found = parse_address(text).ok_or_else(|| format!("{} is not an IP address", quoted(text)))?;
    Some(found)
        .filter(|found| !is_special(found))
        .ok_or_else(|| format!("{found} is not the address of one machine"))
}

/// Parses a CIDR as the API server does, which allows surrounding white space and non-zero host bits.
fn parse_cidr(text: &str) -> Option<Subnet> {
    let (first, length) = text.trim().split_once('/')?;
    let address = parse_address(first)?;
    let length = length.parse::<u8>().ok()?;
    let mapped = if address.is_ipv4() && first.contains(':') { 96 } else { 0 };
    IpNet::new(address, length.checked_sub(mapped)?).ok().map(Subnet::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_mean_what_they_mean_to_kubernetes() {
        for text in ["10.0.0.8", "010.000.0.08", "::ffff:10.0.0.8"] {
            assert_eq!(parse_address(text), Some([10, 0, 0, 8].into()), "{text}");
        }
        for text in ["", "10.0.0", "10.0.0.256", "10.0.0.+8", "example.com"] {
            assert_eq!(parse_address(text), None, "{text}");
        }
        for text in [" 10.0.0.0/8 ", "010.1.2.3/8", "::ffff:10.0.0.0/104"] {
            assert_eq!(parse_cidr(text), "10.0.0.0/8".parse().ok(), "{text}");
        }
    }

    #[test]
    fn an_object_that_cannot_be_read_still_has_its_name_and_version() {
        let text =
            r#"{"metadata": {"name": "a", "namespace": "b", "resourceVersion": "7"}, "spec": {"ports": 1}}"#;
        let object = RawValue::from_string(text.into()).unwrap();
        let Parsed { version, item: (name, info), .. } = read::<Service>(&object).unwrap();
        assert_eq!((version.as_str(), &*name), ("7", "b/a"));
        assert!(info.is_err_and(|error| error.contains("invalid type")));
    }
}
