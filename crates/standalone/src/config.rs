//! The settings of a standalone node.

use std::path::PathBuf;

use selvedge_protocol::{ServerAddress, Token};

pub struct Config {
    /// If empty, the servers of the previous start are used.
    pub servers: Vec<ServerAddress>,
    pub token: Option<Token>,
    pub docker_socket: PathBuf,
    pub podman_socket: PathBuf,
    /// Lists the upstream resolvers, for names outside the cluster.
    pub resolv_conf: PathBuf,
    pub plugin_dirs: PluginDirs,
}

/// Where container runtimes look for network plugins.
#[derive(Clone)]
pub struct PluginDirs {
    pub cni_conf: PathBuf,
    pub cni_bin: PathBuf,
    pub docker: PathBuf,
    pub netavark: PathBuf,
}
