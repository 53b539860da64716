//! The limits on host ports. They are checked before any range is expanded and before any frontend is built.

use selvedge_model::{Invalid, limits};

pub fn check_workload(wanted: usize) -> Result<(), Invalid> {
    let limit = limits::HOST_PORTS_PER_WORKLOAD;
    if wanted > limit {
        return Err(Invalid(format!(
            "the container maps {wanted} host ports, and the limit is {limit}; map fewer"
        )));
    }
    Ok(())
}

/// Checks both limits. A workload without host ports is accepted even on a node that an older release overfilled.
pub fn check_node(wanted: usize, in_use: usize) -> Result<(), Invalid> {
    check_workload(wanted)?;
    let limit = limits::HOST_PORTS_PER_NODE;
    if wanted > 0 && in_use + wanted > limit {
        return Err(Invalid(format!(
            "this node's workloads already map {in_use} host ports, and {wanted} more would exceed the limit of {limit}"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_node_refuses_only_workloads_with_host_ports() {
        assert_eq!(check_node(75_000, 125_000), Ok(()));
        assert!(check_node(75_001, 0).unwrap_err().0.contains("the limit is 75000"));
        assert!(check_node(1, 200_000).unwrap_err().0.contains("the limit of 200000"));
        assert_eq!(check_node(0, 300_000), Ok(()));
    }
}
