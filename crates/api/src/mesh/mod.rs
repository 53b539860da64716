//! Which node reaches which. Each agent measures its own paths when it is asked over HTTP at its gateway address, and
//! [`gather`] asks every agent. No server takes part.

mod fetch;
mod gather;
mod members;
mod report;
mod rotation;

pub use self::{
    fetch::{
        FLOWS, IN_SYNC, PATHS, PROBE, RELAY, VOUCH, fetch_flows, fetch_paths, fetch_probe, is_vouched_for,
    },
    gather::gather,
    members::{Member, Members},
    report::{Mesh, Path, Row},
    rotation::check_rotation,
};
