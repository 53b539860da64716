//! A real kubelet with its containerd.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::Result;
use selvedge_beds::Machine;
use selvedge_lab::Host;

use super::control_plane::{ControlPlane, repository};
use crate::PROGRAM;

/// Starts a kubelet without waiting for it to be ready.
pub fn start_kubelet(api: &ControlPlane, node: &Host, images: &Path) -> Result<Machine> {
    symlink(images, node.path("images"))?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cluster/kubernetes/bed/node.sh");
    let address = node.addresses[0].to_string();
    Machine::start(
        node,
        &[&"bash", &script, &node.path(""), &address, &api.kubeconfig("admin")],
        "kubelet.log",
    )
}

/// Builds the Selvedge, busybox and pause images, and returns their directory. `SELVEDGE_TEST_IMAGE` names a release
/// image to use instead of the program under test.
pub fn build_images(host: &Host) -> Result<PathBuf> {
    let (images, pause) = (host.path("images"), host.path("pause"));
    fs::create_dir(&images)?;
    let source = b"#include <unistd.h>\nint main(void) { for (;;) pause(); }\n";
    host.namespace.run(host.command("cc").args(["-x", "c", "-", "-o"]).arg(&pause), source)?;
    let build = |file: &str, program: &Path, name: Option<&str>| {
        let mut script = host.command(repository().join("scripts/image"));
        host.namespace.run(script.arg(images.join(file)).arg(program).args(name), b"").map(drop)
    };
    build("pause.tar", &pause, Some("localhost/pause:1"))?;
    build("busybox.tar", "/bin/busybox".as_ref(), Some("localhost/busybox:1"))?;
    match std::env::var_os("SELVEDGE_TEST_IMAGE") {
        Some(image) => symlink(image, images.join("selvedge.tar"))?,
        None => build("selvedge.tar", PROGRAM.as_ref(), None)?,
    }
    Ok(images)
}
