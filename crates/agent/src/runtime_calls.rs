//! Carries out what container runtimes ask.

use std::os::fd::BorrowedFd;

use selvedge_plan::Planner;
use selvedge_workloads::{Attached, Failure, NodeContext, Reply, Request, Workloads};

/// `obstacle` says why no workload can be attached at present. Detaching always works.
pub fn answer(
    workloads: &mut Workloads,
    planner: &Planner,
    obstacle: Option<String>,
    request: Request,
    namespace: Option<BorrowedFd<'_>>,
) -> Reply {
    let placed =
        planner.plan().local.as_ref().and_then(|local| Some((&local.network, local.overlay.as_ref()?)));
    let site = match (placed, obstacle) {
        (Some((network, place)), None) => {
            Ok(NodeContext { cluster: planner.cluster(), network, subnets: &place.subnets, mtu: place.mtu })
        }
        (_, why) => Err(Failure::not_ready(&why.unwrap_or_default())),
    };
    let namespace =
        namespace.ok_or_else(|| Failure::Refused("the request came without a network namespace".into()));
    match request {
        Request::Attach(attach) => {
            let name = attach.name.clone();
            let attached = workloads.attach(attach, namespace?, &site?)?;
            tracing::info!("workload {name:?} has {}", attached.addresses[0].0);
            Ok(Some(attached))
        }
        Request::Check(interface) => workloads.check(&interface, namespace?, &site?).map(Some),
        Request::Detach(interface) => Ok(workloads.detach(&interface.id()).map(|()| None)?),
        Request::Collect { network, keep } => {
            Ok(workloads.collect_garbage(&network, &keep).map(|()| None)?)
        }
        Request::Ready => site.map(|_| None),
        Request::Reserve => {
            let site = site?;
            let gateways = site.subnets.iter().map(|subnet| subnet.gateway());
            let addresses = workloads.reserve(&site)?.into_iter().zip(gateways).collect();
            Ok(Some(Attached { addresses, ..Attached::default() }))
        }
        Request::Release(address) => {
            workloads.release(address);
            Ok(None)
        }
        Request::Prepare(endpoint) => Ok(workloads.prepare(endpoint, &site?).map(|()| None)?),
        Request::Publish(interface, choices) if choices.is_empty() => {
            workloads.update(&interface.id(), |workload| workload.host_ports.clear());
            Ok(None)
        }
        Request::Publish(interface, choices) => {
            Ok(workloads.publish(&interface.id(), &choices, &site?).map(|()| None)?)
        }
    }
}
