//! The part of etcd's v3 API that the log needs. The tags are those of etcd's `rpc.proto`. The `etcd-client` crate
//! is not used, because building it needs `protoc`.

use bytes::Bytes;
use prost::Message;

#[derive(Clone, Message)]
pub struct Transaction {
    #[prost(message, repeated, tag = "1")]
    pub conditions: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub then: Vec<Operation>,
    #[prost(message, repeated, tag = "3")]
    pub otherwise: Vec<Operation>,
}

/// A test for equality. `target` selects whether etcd compares `created` or `value`.
#[derive(Clone, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(string, tag = "3")]
    key: String,
    #[prost(int64, optional, tag = "5")]
    created: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "7")]
    value: Option<Vec<u8>>,
}

impl Compare {
    pub fn is_absent(key: String) -> Self {
        Self { target: 1, key, created: Some(0), value: None }
    }

    pub fn has(key: String, value: &impl Message) -> Self {
        Self { target: 3, key, created: None, value: Some(value.encode_to_vec()) }
    }
}

/// Exactly one of the fields is set.
#[derive(Clone, Message)]
pub struct Operation {
    #[prost(message, optional, tag = "1")]
    range: Option<Range>,
    #[prost(message, optional, tag = "2")]
    put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    delete: Option<Range>,
}

impl Operation {
    pub fn get(key: String) -> Self {
        Self::range(key, String::new(), 0)
    }

    /// Reads the keys from `key` up to, but not including, `end`.
    pub fn range(key: String, end: String, limit: i64) -> Self {
        Self { range: Some(Range { key, end, limit }), ..Self::default() }
    }

    pub fn put(key: String, value: &impl Message) -> Self {
        Self::put_bytes(key, value.encode_to_vec().into())
    }

    pub fn put_bytes(key: String, value: Bytes) -> Self {
        Self { put: Some(Put { key, value }), ..Self::default() }
    }

    pub fn delete(key: String, end: String) -> Self {
        Self { delete: Some(Range { key, end, limit: 0 }), ..Self::default() }
    }
}

/// A range request. With `limit` zero, it also encodes a delete request and a watch request, which start with the
/// same fields.
#[derive(Clone, Message)]
pub struct Range {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub end: String,
    #[prost(int64, tag = "3")]
    pub limit: i64,
}

#[derive(Clone, Message)]
struct Put {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

#[derive(Message)]
pub struct Outcome {
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    pub results: Vec<OperationResult>,
}

#[derive(Message)]
pub struct OperationResult {
    #[prost(message, optional, tag = "1")]
    pub range: Option<Found>,
}

#[derive(Message)]
pub struct Found {
    #[prost(message, repeated, tag = "2")]
    pub pairs: Vec<KeyValue>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
}

#[derive(Message)]
pub struct Watch {
    #[prost(message, required, tag = "1")]
    pub create: Range,
}

/// A watch response. Only its arrival matters, so no field is decoded.
#[derive(Message)]
pub struct WatchResponse {}
