//! Selvedge on Kubernetes, against a real API server and with the rights that the shipped manifest gives.

mod bed;
mod differential;
mod encryption;
mod endpoints;
mod kubelets;
mod load_balancers;
mod migration;
mod nodes;
pub mod outages;
mod policy;
mod questions;
mod scale;
mod services;
mod throttling;
mod underlay;
mod upgrade;

use crate::Test;

/// Like `list!`, for tests that also need a control plane.
macro_rules! list {
    ($($test:ident $([$($need:literal),*])?),* $(,)?) => {
        $crate::list![$($test["etcd", "kube-apiserver", "kubectl", "ip" $($(, $need)*)?]),*]
    };
}
pub(crate) use list;

pub fn tests() -> Vec<Test> {
    [
        kubelets::tests(),
        differential::tests(),
        migration::tests(),
        policy::tests(),
        questions::tests(),
        load_balancers::tests(),
        scale::tests(),
        services::tests(),
        endpoints::tests(),
        nodes::tests(),
        outages::tests(),
        throttling::tests(),
        encryption::tests(),
        underlay::tests(),
        upgrade::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
