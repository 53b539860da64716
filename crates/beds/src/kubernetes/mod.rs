//! A real Kubernetes API server, and the components that Selvedge replaces: kube-proxy and flannel.

pub mod control_plane;
pub mod flannel;
pub mod kube_proxy;
pub mod objects;
pub mod policy;
