//! Carries out what container runtimes ask through the CNI plugin, the netavark plugin or a network driver.

use std::{net::IpAddr, os::fd::BorrowedFd};

use selvedge_model::{Membership, ServiceName, Severity, Subject, WorkloadId};
use selvedge_plan::Planner;
use selvedge_workloads::{Attach, Attached, Failure, NodeContext, Placement, Reply, Request, Workloads};

use crate::{host::Host, source::Source};

/// Returns only when the kernel is programmed, so a workload is reachable as soon as it starts.
pub fn handle<S: Source>(host: &mut Host<S>, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
    let reply = attempt(host, request.clone(), namespace);
    // A workload that has only just died may still hold the address or the host port that is wanted.
    if reply.is_err()
        && (request.needs_address() || request.target_workload().is_some())
        && host.workloads.prune_dead()
    {
        return attempt(host, request, namespace);
    }
    reply
}

fn attempt<S: Source>(host: &mut Host<S>, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
    let attaching = request.target_workload();
    host.needs_address = request.needs_address();
    host.reconcile();
    if let Some(Membership { name, .. }) = request.named_network()
        && host.not_ready_reason().is_none()
        && let Some(reason) = host.source.network_refusal(name)
    {
        return Err(Failure::Refused(format!("network {:?} cannot be isolated: {reason}", name.as_str())));
    }
    let reply = execute(host, request, namespace);
    host.reconcile();
    if let Some(id) = attaching.filter(|_| reply.is_ok())
        && let Some(error) = host_port_error(host, &id)
    {
        let detached = host.workloads.detach(&id);
        host.reconcile();
        detached?;
        return Err(Failure::Refused(error));
    }
    reply
}

fn host_port_error<S: Source>(host: &Host<S>, id: &WorkloadId) -> Option<String> {
    let subject = Subject::Service(ServiceName::of_host_ports(id));
    let mut errors = host.problems.iter().filter(|problem| problem.severity == Severity::Error);
    errors.find(|problem| problem.subject == subject).map(|problem| problem.message.clone())
}

fn context(planner: &Planner, not_ready_reason: Option<String>) -> Result<NodeContext<'_>, Failure> {
    let configured =
        planner.plan().local.as_ref().and_then(|local| Some((&local.network, local.overlay.as_ref()?)));
    match (configured, not_ready_reason) {
        (Some((network, overlay)), None) => Ok(NodeContext {
            cluster: planner.cluster(),
            network,
            subnets: &overlay.subnets,
            mtu: overlay.mtu,
        }),
        (_, reason) => Err(Failure::not_ready(&reason.unwrap_or_default())),
    }
}

fn attach<S: Source>(
    host: &mut Host<S>,
    attach: Attach,
    placement: Placement,
    namespace: BorrowedFd<'_>,
) -> Reply {
    let (interface, name) = (attach.interface.clone(), attach.name.clone());
    let is_isolated = !placement.network.name.is_default();
    let site = context(&host.reconciler.planner, host.not_ready_reason())?;
    host.workloads.register(attach, placement, namespace, &site)?;
    // The container may be running, so the kernel must know its network before its link exists.
    if is_isolated {
        host.reconcile();
    }
    let attached = context(&host.reconciler.planner, host.not_ready_reason())
        .and_then(|site| Ok(host.workloads.connect(&interface, namespace, &site)?));
    match &attached {
        Ok(attached) => tracing::info!("workload {name:?} has {}", attached.addresses[0].0),
        Err(_) => host.workloads.detach(&interface.id())?,
    }
    attached.map(Some)
}

fn reserve(workloads: &mut Workloads, chosen: Option<IpAddr>, site: &NodeContext<'_>) -> Reply {
    let gateways = site.subnets.iter().map(|subnet| subnet.gateway());
    let addresses = workloads.reserve(chosen, site)?.into_iter().zip(gateways).collect();
    Ok(Some(Attached { addresses, ..Attached::default() }))
}

/// Detaching works even while the node is not ready.
fn execute<S: Source>(host: &mut Host<S>, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
    let site = context(&host.reconciler.planner, host.not_ready_reason());
    let workloads = &mut host.workloads;
    let namespace =
        namespace.ok_or_else(|| Failure::Refused("the request came without a network namespace".into()));
    match request {
        Request::Attach(request) => attach(host, request, Placement::default(), namespace?),
        Request::AttachAt(request, placement) => attach(host, request, *placement, namespace?),
        Request::Check(interface) => workloads.check(&interface, namespace?, &site?).map(Some),
        Request::Detach(interface) => Ok(workloads.detach(&interface.id()).map(|()| None)?),
        Request::Collect { network, keep } => {
            Ok(workloads.collect_garbage(&network, &keep).map(|()| None)?)
        }
        Request::Ready => site.map(|_| None),
        Request::Reserve => reserve(workloads, None, &site?),
        Request::ReserveAddress(address) => reserve(workloads, Some(address), &site?),
        Request::Release(address) => {
            workloads.release(address);
            Ok(None)
        }
        Request::Prepare(endpoint) => Ok(workloads.prepare(endpoint, &site?).map(|()| None)?),
        Request::Join(join) => Ok(Some(workloads.join(join, &site?)?)),
        Request::Publish(interface, choices) if choices.is_empty() => {
            workloads.update(&interface.id(), |workload| workload.host_ports.clear());
            Ok(None)
        }
        Request::Publish(interface, choices) => {
            Ok(workloads.publish(&interface.id(), &choices, &site?).map(|()| None)?)
        }
    }
}
