//! The names that each Compose project has, including those of containers that have stopped.
//!
//! A stopped container is not a workload. If its name were forgotten with it, the project's lookups would find another
//! project's container of that name.

use std::collections::{HashMap, HashSet};

use selvedge_model::Workload;

/// Bounds the memory of a project that keeps inventing names.
const MAX_NAMES_IN_PROJECT: usize = 4096;

#[derive(Default)]
pub struct ProjectNames(HashMap<String, Project>);

/// It is forgotten with its last workload.
#[derive(Default)]
struct Project {
    workloads: usize,
    /// Each is `NAME.PROJECT`.
    names: HashSet<String>,
}

impl ProjectNames {
    pub fn add(&mut self, workload: &Workload) {
        let Some(name) = &workload.project else { return };
        let project = self.0.entry(name.clone()).or_default();
        project.workloads += 1;
        let room = MAX_NAMES_IN_PROJECT.saturating_sub(project.names.len());
        project.names.extend(shared_names(workload).take(room).map(str::to_owned));
    }

    pub fn remove(&mut self, workload: &Workload) {
        let Some(name) = &workload.project else { return };
        let Some(project) = self.0.get_mut(name) else { return };
        project.workloads -= 1;
        if project.workloads == 0 {
            self.0.remove(name);
        }
    }

    pub fn contains(&self, project: &str, full_name: &str) -> bool {
        self.0.get(project).is_some_and(|project| project.names.contains(full_name))
    }
}

/// The aliases and services of a workload.
pub fn shared_names(workload: &Workload) -> impl Iterator<Item = &str> {
    let services = workload.services.iter().chain(&workload.counts_as).map(|service| service.as_str());
    workload.aliases.iter().map(String::as_str).chain(services)
}
