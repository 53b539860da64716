//! The notification that a unit of `Type=notify` waits for.

use sd_notify::NotifyState;

/// Lets `systemctl start` return, and the units that are ordered after this one start. Does nothing outside such a unit.
pub fn notify_ready() {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd that the start is complete: {error}");
    }
}
