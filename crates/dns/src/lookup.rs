//! Decides which service or workload owns a name.
//!
//! Services from the administrator's files may have any name. A name that comes from a container (its own name, an
//! alias, or a service that it joins or declares by labels) is withheld if it is [reserved](crate::reserved) or
//! belongs to someone else.

use std::net::IpAddr;

use selvedge_model::{Workload, words::quoted};

use crate::{
    directory::Directory,
    reserved::{address_name, is_original_domain, is_outside},
};

/// What a query refers to. Each variant holds a full name in the [`Directory`].
#[derive(Debug, PartialEq)]
pub enum Target {
    Name(String),
    /// `tasks.NAME`
    Tasks(String),
}

/// The directory as one client sees it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub directory: &'a Directory,
    /// The search domains of the host.
    pub host_domains: &'a [String],
    /// The client's Compose project.
    pub project: Option<&'a str>,
}

impl View<'_> {
    /// What `[tasks.]NAME` can mean: first in the client's own project, and then in the whole cluster.
    pub fn targets(&self, name: &str) -> impl Iterator<Item = Target> {
        let own = self.project.and_then(|project| self.target(name, |name| self.in_project(name, project)));
        own.into_iter().chain(self.target(name, |name| self.in_cluster(name)))
    }

    /// `find` maps a name to its full name in the directory.
    fn target(&self, name: &str, find: impl Fn(&str) -> Option<String>) -> Option<Target> {
        let plain = find(name);
        let is_from_file = |name: &str| self.directory.is_from_file(name);
        if !plain.as_deref().is_some_and(is_from_file)
            && let Some(owner) = name.strip_prefix("tasks.")
            && let Some(found) = find(owner)
            && (!is_original_domain(owner) || is_from_file(&found))
        {
            return Some(Target::Tasks(found));
        }
        plain.map(Target::Name)
    }

    fn in_cluster(&self, name: &str) -> Option<String> {
        let exists = self.directory.is_service(name) || self.directory.is_container(name);
        let is_allowed = || self.directory.is_from_file(name) || !self.is_outside(name);
        // A project reaches its own containers by their full names, whatever it is called.
        let is_own = || {
            self.project.is_some_and(|project| {
                self.is_allowed_in(name, project) && self.directory.is_in_project(name, project)
            })
        };
        (exists && (is_allowed() || is_own())).then(|| name.to_owned())
    }

    /// A container outside `project` cannot get into its names by calling itself `db.PROJECT`.
    fn in_project(&self, name: &str, project: &str) -> Option<String> {
        let full = format!("{name}.{project}");
        let exists = self.directory.is_service(&full) || self.directory.is_in_project(&full, project);
        (exists && (self.directory.is_from_file(&full) || !self.is_outside(name))).then_some(full)
    }

    /// Whether `full` is `NAME.project`, with a `NAME` that containers may have.
    fn is_allowed_in(&self, full: &str, project: &str) -> bool {
        full.rsplit_once('.').is_some_and(|(name, last)| last == project && !self.is_outside(name))
    }

    fn is_outside(&self, name: &str) -> bool {
        is_outside(name, self.host_domains)
    }

    /// The name for a PTR record. An address whose owner's name is withheld is named after itself.
    pub fn name_at(&self, address: IpAddr) -> Option<String> {
        let (name, is_answered) = match self.directory.service_at(address) {
            Some(name) => (name, self.targets(name).any(|target| target == Target::Name(name.into()))),
            None => {
                let workload = &self.directory.member_at(address)?.workload;
                (
                    workload.name.as_str(),
                    self.withholding_reason(&workload.name.to_lowercase(), workload).is_none(),
                )
            }
        };
        Some(if is_answered { name.to_owned() } else { address_name(address) })
    }

    /// Returns an explanation for each name of a workload that does not resolve to it for every client.
    pub fn withheld(&self, workload: &Workload) -> Vec<String> {
        let names = (workload.aliases.iter().chain([&workload.name]).map(|name| name.to_lowercase()))
            .chain(workload.services.iter().map(ToString::to_string));
        let explain = |name: String| {
            let reason = self.withholding_reason(&name, workload)?;
            Some(format!(
                "DNS withholds the name {} of workload {}{reason}",
                quoted(&name),
                quoted(&workload.name)
            ))
        };
        names.filter_map(explain).collect()
    }

    fn withholding_reason(&self, name: &str, workload: &Workload) -> Option<String> {
        let directory = self.directory;
        let project = workload.project.as_deref();
        let owner = match (Self { project: None, ..*self }).targets(name).next() {
            None if project.is_some_and(|project| self.is_allowed_in(name, project)) => {
                let reason = " outside its own project, because it could hide a name outside the cluster; \
                           rename the project, or declare the service in a services file";
                return Some(reason.into());
            }
            None => {
                let reason = ", because it could hide a name outside the cluster; \
                           choose another, or declare a service of that name in a services file";
                return Some(reason.into());
            }
            Some(Target::Tasks(owner)) => format!("lists the backends of {}", quoted(&owner)),
            _ if workload.services.iter().any(|service| service.as_str() == name) => return None,
            _ if directory.is_service(name) => "belongs to a service that the workload is not in".into(),
            _ => {
                let (_, last) = name.rsplit_once('.').filter(|&(_, last)| Some(last) != project)?;
                directory.is_in_project(name, last).then(|| format!("belongs to project {}", quoted(last)))?
            }
        };
        Some(format!(", because that name {owner}; choose another"))
    }
}

#[cfg(test)]
mod tests;
