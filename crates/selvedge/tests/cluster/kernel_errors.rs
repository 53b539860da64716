//! A service that the kernel rejects does not block the others. No valid input causes that, so the plan is built by
//! hand.

use std::sync::Arc;

use anyhow::Result;
use selvedge_dataplane::{Dataplane, Desired, KernelDataplane, Options};
use selvedge_lab::{Namespace, Responder};
use selvedge_model::{
    Capabilities, Family, Frontend, Masquerade, Network, Protocol::Tcp, ServiceName, Subject, Vxlan,
};
use selvedge_plan::{BackendPool, Delta, FrontendPlan, Local, Member, Plan};

use crate::{
    Test, TestEnv,
    bed::{Caller, PORTS},
};

pub fn tests() -> Vec<Test> {
    crate::list![a_rejected_service_gets_its_own_error_and_the_others_are_served]
}

fn a_rejected_service_gets_its_own_error_and_the_others_are_served(env: TestEnv) -> Result<()> {
    let node = Namespace::new(env.sandbox)?;
    let _backend = Responder::start(&node, "backend", &PORTS)?;
    let network = Network {
        workloads: vec!["10.32.0.0/12".parse()?],
        services: vec!["10.48.0.0/16".parse()?],
        vxlan: Vxlan::default(),
        capabilities: Capabilities::default(),
    };
    let overlay = Some(selvedge_plan::OverlayConfig {
        subnets: vec!["10.32.0.0/24".parse()?],
        address: "192.0.2.1".parse()?,
        mtu: 1450,
        attached: vec![],
        has_node_number: true,
        encryption: Default::default(),
        encrypted_mtu: 1370,
    });
    let local = Local {
        has_policy: false,
        families: vec![Family::V4],
        workloads: network.workloads.clone(),
        zone: None,
        network,
        overlay,
    };
    let frontend = |port| Frontend { address: [10, 48, 0, 2].into(), protocol: Tcp, port };
    let planned = |port: u16, backend: &str| {
        let members = vec![Member { address: backend.parse().unwrap(), shares: 1 }];
        Arc::new(FrontendPlan {
            service: ServiceName::new(format!("s{port}")),
            published: false,
            foreign: false,
            closed: false,
            masquerade: Masquerade::Nobody,
            preserves_client_ip: false,
            serves_for_peers: false,
            except: vec![],
            sources: None,
            affinity: None,
            inside: Arc::new(BackendPool { members, draining: vec![] }),
            outside: None,
        })
    };
    let (valid, wrong_family) = ("10.32.0.1:80", "[fd00::1]:80");

    node.enter(|| {
        let options = Options {
            no_masquerade: Vec::new(),
            workload_links: "none",
            track_overlay: false,
            fast_path: false,
            records_flows: false,
            state_dir: env.layout.0.clone(),
            run_dir: env.layout.0.clone(),
        };
        let mut dataplane = KernelDataplane::open(options, drop)?;
        let mut plan = Plan { local: Some(local), ..Plan::default() };
        for (round, bad) in [Some(3), Some(7), None].into_iter().enumerate() {
            let backend = |port| if Some(port) == bad { wrong_family } else { valid };
            plan.frontends = (1..=9).map(|port| (frontend(port), planned(port, backend(port)))).collect();
            let delta = Delta {
                policy: Default::default(),
                local: round == 0,
                peers: vec![],
                frontends: (1..=9).map(frontend).collect(),
            };
            dataplane.apply(Desired::new(&plan, &delta))?;

            let blamed: Vec<_> =
                dataplane.status(&plan).problems.into_iter().map(|problem| problem.subject).collect();
            assert_eq!(
                blamed,
                Vec::from_iter(bad.map(|port| Subject::Service(ServiceName::new(format!("s{port}")))))
            );
            for port in 1..=9 {
                assert_eq!(node.tcp(([10, 48, 0, 2], port)).is_ok(), Some(port) != bad, "port {port}");
            }
        }
        Ok(())
    })
}
