//! Finds the services in which only some containers have an allow list in their labels.

use std::collections::{BTreeSet, HashMap};

use selvedge_model::{Problem, ServiceName, Subject, policy::Direction};

use super::Directions;

#[derive(Default)]
pub struct Coverage {
    counts: HashMap<ServiceName, Counts>,
    partial: BTreeSet<ServiceName>,
}

#[derive(Default)]
struct Counts {
    workloads: isize,
    /// Of those, how many are restricted in each of [`Direction::BOTH`].
    restricted: [isize; 2],
}

impl Coverage {
    /// Counts a workload in with `step` 1, and out with -1.
    pub fn count(&mut self, services: &[ServiceName], directions: Directions, step: isize) {
        for service in services {
            let counts = self.counts.entry(service.clone()).or_default();
            counts.workloads += step;
            for (count, direction) in counts.restricted.iter_mut().zip(Direction::BOTH) {
                *count += step * isize::from(directions.has(direction));
            }
            if counts.restricted.iter().any(|&count| 0 < count && count < counts.workloads) {
                self.partial.insert(service.clone());
            } else {
                self.partial.remove(service);
            }
            if counts.workloads == 0 {
                self.counts.remove(service);
            }
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let message = "only some of its containers have selvedge.allow-from or selvedge.allow-to, and those labels \
                       do not restrict the others; `selvedge get workloads -o yaml` shows which";
        self.partial.iter().map(move |name| Problem::warning(Subject::Service(name.clone()), message))
    }
}
