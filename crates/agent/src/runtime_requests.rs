//! Carries out what container runtimes ask through the CNI plugin, the netavark plugin or a network driver.

use std::os::fd::BorrowedFd;

use selvedge_model::{ServiceName, Severity, Subject, WorkloadId};
use selvedge_workloads::{Attached, Failure, NodeContext, Reply, Request};

use crate::{host::Host, source::Source};

/// Returns only when the kernel is programmed, so a workload is reachable as soon as it starts.
pub fn handle<S: Source>(host: &mut Host<S>, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
    let reply = attempt(host, request.clone(), namespace);
    // A workload that has only just died may still hold the address or the host port that is wanted.
    if reply.is_err() && request.target_workload().is_some() && host.workloads.prune_dead() {
        return attempt(host, request, namespace);
    }
    reply
}

fn attempt<S: Source>(host: &mut Host<S>, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
    let attaching = request.target_workload();
    host.needs_address = request.needs_address();
    host.reconcile();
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

fn host_port_error<S>(host: &Host<S>, id: &WorkloadId) -> Option<String> {
    let subject = Subject::Service(ServiceName::of_host_ports(id));
    let mut errors = host.problems.iter().filter(|problem| problem.severity == Severity::Error);
    errors.find(|problem| problem.subject == subject).map(|problem| problem.message.clone())
}

/// Detaching works even while the node is not ready.
fn execute<S: Source>(host: &mut Host<S>, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
    let not_ready_reason = host.not_ready_reason();
    let (planner, workloads) = (&host.reconciler.planner, &mut host.workloads);
    let configured =
        planner.plan().local.as_ref().and_then(|local| Some((&local.network, local.overlay.as_ref()?)));
    let site = match (configured, not_ready_reason) {
        (Some((network, overlay)), None) => Ok(NodeContext {
            cluster: planner.cluster(),
            network,
            subnets: &overlay.subnets,
            mtu: overlay.mtu,
        }),
        (_, reason) => Err(Failure::not_ready(&reason.unwrap_or_default())),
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
