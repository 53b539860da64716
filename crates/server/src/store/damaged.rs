//! The error for a corrupt store, which `restore --force` recognizes.

/// The store's contents differ from what was written.
#[derive(Debug, thiserror::Error)]
#[error(
    "the store {store} is damaged ({cause}); \
     run `selvedge restore --force BACKUP` with the server's flags, which keeps the damaged store aside"
)]
pub struct Damaged {
    pub store: String,
    pub cause: String,
}
