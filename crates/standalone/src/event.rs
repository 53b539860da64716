//! What the session tells the source.

use selvedge_protocol::Update;
use tokio::sync::OwnedSemaphorePermit;

pub enum Event {
    /// The snapshot that the cache held at startup.
    Cached(Option<Update>),
    /// A complete update, in order. The permit bounds how many can be queued.
    Update(Update, OwnedSemaphorePermit),
    /// The connection to the server has failed, for this reason.
    Offline(String),
}
