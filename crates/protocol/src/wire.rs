//! The protobuf messages and method names of the gRPC service `selvedge.v1.Control`.
//!
//! ```proto
//! service Control {
//!   // One JSON request and one JSON reply. `call.rs` lists them.
//!   rpc Call(stream Chunk) returns (stream Chunk);
//!   // An endless stream of `Update`s: a snapshot unless the node is up to date, and then every change.
//!   rpc Watch(WatchRequest) returns (stream Chunk);
//! }
//! ```
//!
//! They are written by hand so that the build needs no protobuf compiler. An incompatible change needs a new package
//! name. Within one package, fields are only added, and a reader ignores the fields that it does not know.

use bytes::Bytes;
use prost::Message;
use serde::{Deserialize, Serialize};

pub(crate) const CALL_PATH: &str = "/selvedge.v1.Control/Call";
pub(crate) const WATCH_PATH: &str = "/selvedge.v1.Control/Watch";

/// A piece of a message. Every message travels in chunks of bounded size, so no object is too big to send.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Chunk {
    #[prost(bytes = "bytes", tag = "1")]
    pub data: Bytes,
    #[prost(bool, tag = "2")]
    pub last: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct WatchRequest {
    /// The position of the records that the node already has, if it has any.
    #[prost(message, optional, tag = "1")]
    pub position: Option<Position>,
}

/// A point in the history of a store.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message, Serialize, Deserialize)]
pub struct Position {
    /// A random id, chosen when the store is created.
    #[prost(fixed64, tag = "1")]
    pub store: u64,
    /// A random id, chosen when the store is opened. A store that was restored from a backup reuses revision
    /// numbers, so revisions can be compared only within one run.
    #[prost(fixed64, tag = "2")]
    pub run: u64,
    #[prost(uint64, tag = "3")]
    pub revision: u64,
}

/// A snapshot of all records, or the changes since an earlier revision.
#[derive(Clone, PartialEq, Message)]
pub struct Update {
    #[prost(message, optional, tag = "1")]
    pub position: Option<Position>,
    /// The revision to which these records are changes. None in a snapshot.
    #[prost(uint64, optional, tag = "2")]
    pub after: Option<u64>,
    #[prost(message, repeated, tag = "3")]
    pub records: Vec<Record>,
}

/// A key and its value. Each value is JSON of its own, so an unreadable record does not affect the others.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Record {
    #[prost(string, tag = "1")]
    pub key: String,
    /// None if the record was deleted.
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value: Option<Bytes>,
}
