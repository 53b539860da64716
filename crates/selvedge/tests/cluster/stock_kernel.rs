//! Tests that need features of a distribution's kernel that a minimal kernel may lack. They run in the VM.

use anyhow::Result;
use selvedge_lab::Workload;
use selvedge_model::{Family, Protocol::Sctp};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, at},
    fast_path::uplinks::{a_bond_and_a_vlan_on_it_as_uplinks, a_vlan_on_the_nodes_own_card_as_uplink},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        sctp_is_balanced_refused_and_drained,
        a_bond_and_a_vlan_on_it_as_uplinks,
        a_vlan_on_the_nodes_own_card_as_uplink
    ]
}

fn sctp_is_balanced_refused_and_drained(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let node = &bed.nodes[0];
    let caller = bed.workload(0, "caller")?;
    bed.apply(r#"signalling: {ports: ["3868:38/sctp"]}"#)?;
    let mut paths = Vec::new();
    for &entry in &node.addresses {
        let service = bed.virtual_address("signalling", Family::of(entry))?;
        paths.extend([
            (bed.client.netns(), (entry, 3868)),
            (caller.netns(), (service, 38)),
            (node.netns(), (service, 38)),
        ]);
    }
    let start = |node, name| {
        bed.await_known(Workload::start(
            bed.plugin(node, name, "SELVEDGE_SERVICE=signalling")?,
            &[(Sctp, 38)],
        )?)
    };

    for (from, to) in &paths {
        assert!(from.is_refused(Sctp, *to), "{to:?}");
    }
    let _first = start(1, "first")?;
    for (from, to) in &paths {
        assert_eq!(from.call(Sctp, *to)?.name, "first");
    }
    let mut association = bed.client.connect(Sctp, None, at(&node.addresses, 3868))?;
    let _second = start(0, "second")?;
    bed.selvedge("drain first")?;
    bed.await_sync()?;
    for (from, to) in &paths {
        assert_eq!(from.call(Sctp, *to)?.name, "second");
    }
    assert_eq!(association.exchange(20_000)?.name, "first");
    Ok(())
}
