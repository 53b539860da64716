//! The `loopback` plugin, which containerd calls to bring up a container's `lo`. A node may not have that plugin, so
//! the agent installs this program under its name.

use selvedge_netlink::{namespace, route::Routing};
use serde_json::{Value, json};

use super::{
    input,
    output::{Code, Error},
};
use crate::link::LOOPBACK;

pub const PLUGIN: &str = "loopback";

pub fn run(command: &str, version: &str) -> Result<Option<Value>, Error> {
    if command != "ADD" {
        return Ok(None);
    }
    let (path, namespace) = input::namespace()?;
    let set_up =
        || -> anyhow::Result<()> { Ok(namespace::within(namespace, || Routing::open()?.set_up(LOOPBACK))??) };
    set_up().map_err(|error| Code::Io.error(format!("cannot bring loopback up: {error}")))?;
    Ok(Some(json!({ "cniVersion": version, "interfaces": [{ "name": "lo", "sandbox": path }] })))
}
