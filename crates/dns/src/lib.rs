//! The name server of a standalone cluster. Every node has all names in its [`Directory`], so a response depends on
//! no other process. The [`Server`] has its own thread, and keeps responding while the agent programs the kernel.

mod answer;
mod cache;
mod directory;
mod docker_resolver;
mod forwarder;
mod lookup;
mod project_names;
pub mod redirect;
mod reserved;
mod resolv_conf;
mod server;
mod subdomains;
mod upstream;
mod visibility;
mod wire;

pub use crate::{
    directory::{Directory, LocalContainers, Member},
    docker_resolver::DockerClient,
    server::{Listening, Server},
};
