//! The store as a log in etcd: a checkpoint of all records, and the commits since.
//!
//! An etcd transaction is limited to 128 writes and 1.5 MiB, but one commit may have a million writes. So a commit
//! is written in parts, and takes effect once its head is written. A head is created only if none exists for that
//! revision, and only if the previous head is the one that the writer has read. Nothing depends on etcd's own
//! history, so etcd may be compacted at any time.
//!
//! | key | value |
//! |---|---|
//! | `base` | a `Base` |
//! | `base/REVISION/NONCE/N` | a part of a checkpoint |
//! | `log/REVISION` | a `Head` |
//! | `log/REVISION/NONCE/N` | a part of a commit |

mod channels;
mod client;
mod damage;
mod location;
mod log;
mod payload;
mod wire;

pub use self::{
    location::Etcd,
    log::{Log, NextCommits},
};
