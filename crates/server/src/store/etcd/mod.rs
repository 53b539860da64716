//! The store as a log in etcd: a checkpoint of all records, and the commits since.
//!
//! etcd takes 128 writes or 1.5 MiB at once, and one commit may have a million. So a commit is written in parts, and
//! counts once its head is there. A head is created only where there is none, and behind the one that its writer has read.
//! Nothing depends on etcd's own history, so it may be compacted at any time.
//!
//! | key | value |
//! |---|---|
//! | `base` | a `Base` |
//! | `base/REVISION/NONCE/N` | a part of a checkpoint |
//! | `log/REVISION` | a `Head` |
//! | `log/REVISION/NONCE/N` | a part of a commit |

mod client;
mod damage;
mod location;
mod log;
mod payload;
mod wire;

pub use self::{
    location::Etcd,
    log::{Log, Sequel},
};
