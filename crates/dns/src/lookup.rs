//! Decides which service or workload owns a name.
//!
//! Services from the administrator's files may have any name. A name that comes from a container (its own name, an
//! alias, or a service that it joins or declares by labels) is withheld if it is [reserved](crate::reserved) or
//! belongs to someone else. On a network other than the default, whose members have chosen each other, a container's
//! name and aliases may also be external names.

use std::net::IpAddr;

use selvedge_model::{Workload, words::quoted};

use crate::{
    project_names::shared_names,
    reserved::{address_name, is_localhost, is_original_domain, is_outside},
    visibility::View,
};

/// What a query refers to. Each variant holds a full name in the [`Directory`](crate::Directory).
#[derive(Debug, PartialEq)]
pub enum Target {
    Name(String),
    /// `tasks.NAME`
    Tasks(String),
}

impl View<'_> {
    /// What `[tasks.]NAME` can mean: first in the client's own project, then on its networks, and then as a full name.
    pub fn targets(&self, name: &str) -> impl Iterator<Item = Target> {
        let own = self.project.and_then(|project| self.target(name, |name| self.in_project(name, project)));
        own.into_iter()
            .chain(self.target(name, |name| self.on_networks(name)))
            .chain(self.target(name, |name| self.in_cluster(name)))
    }

    /// Whether a name that has no target is the cluster's all the same, so that no other resolver may answer it. A
    /// single label on somebody else's network is not, or any container could hide a host of the local network.
    pub fn is_hidden(&self, name: &str) -> bool {
        let name = name.strip_prefix("tasks.").unwrap_or(name);
        let everything = Self { networks: None, project: None, ..*self };
        self.belongs_to_own_project(name) || name.contains('.') && everything.in_cluster(name).is_some()
    }

    /// Such a name never means anything else, even while its containers are stopped or on other networks.
    fn belongs_to_own_project(&self, name: &str) -> bool {
        self.project.is_some_and(|project| self.directory.project_has(project, name))
            && !self.is_outside(name)
    }

    /// `find` maps a name to its full name in the directory.
    fn target(&self, name: &str, find: impl Fn(&str) -> Option<String>) -> Option<Target> {
        let plain = find(name);
        let is_from_file = |name: &str| self.is_from_file(name);
        if !plain.as_deref().is_some_and(is_from_file)
            && let Some(owner) = name.strip_prefix("tasks.")
            && let Some(found) = find(owner)
            && (!is_original_domain(owner) || is_from_file(&found))
        {
            return Some(Target::Tasks(found));
        }
        plain.map(Target::Name)
    }

    fn is_from_file(&self, name: &str) -> bool {
        self.service(name).is_some_and(|service| !service.by_labels)
    }

    fn in_cluster(&self, name: &str) -> Option<String> {
        let exists = self.is_service(name) || self.named(name).next().is_some();
        let is_allowed = || self.is_from_file(name) || !self.is_outside(name);
        // A project reaches its own containers by their full names, whatever it is called.
        let is_own = || {
            self.project
                .is_some_and(|project| self.is_allowed_in(name, project) && self.is_in_project(name, project))
        };
        let is_short_name =
            || self.belongs_to_own_project(name) || self.is_short_name_of_another_project(name);
        (exists && (is_allowed() || is_own()) && !is_short_name()).then(|| name.to_owned())
    }

    /// Whether `name` is a container's, only because another project names it after its service with `container_name`.
    fn is_short_name_of_another_project(&self, name: &str) -> bool {
        let is_other = |workload: &Workload| {
            workload.project.as_deref().is_some_and(|project| {
                let full = format!("{name}.{project}");
                Some(project) != self.project && shared_names(workload).any(|shared| shared == full)
            })
        };
        self.project.is_some()
            && !self.is_service(name)
            && self.named(name).any(|(_, member)| is_other(&member.workload))
    }

    /// A container outside `project` cannot get into its names by calling itself `db.PROJECT`.
    fn in_project(&self, name: &str, project: &str) -> Option<String> {
        let full = format!("{name}.{project}");
        let exists = self.is_service(&full) || self.is_in_project(&full, project);
        (exists && (self.is_from_file(&full) || !self.is_outside(name))).then_some(full)
    }

    /// Finds `NAME[.NETWORK]` as Docker does, among the containers of any project. The client's own project comes first.
    fn on_networks(&self, name: &str) -> Option<String> {
        let stands_for_address = is_localhost(name) || !name.contains('.') && self.is_outside(name);
        if stands_for_address {
            return None;
        }
        let candidates = self.named_networks().flat_map(|network| {
            let suffix = format!(".{network}").to_lowercase();
            let short = name.strip_suffix(&suffix).unwrap_or(name);
            self.directory.on_network(network, short).filter_map(move |(_, member)| {
                let project = member.workload.project.as_deref();
                let is_foreign = project != self.project;
                let alias = project.map(|project| format!("{short}.{project}"));
                let full = alias.filter(|alias| shared_names(&member.workload).any(|shared| shared == alias));
                (!is_foreign || !self.belongs_to_own_project(short))
                    .then(|| (is_foreign, project, full.unwrap_or_else(|| short.to_owned())))
            })
        });
        candidates.min().map(|(.., full)| full)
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
            Some(name) => {
                self.service(name)?;
                (name, self.targets(name).any(|target| target == Target::Name(name.into())))
            }
            None => {
                let workload = &self
                    .directory
                    .member_at(address)
                    .filter(|member| self.reaches(&member.workload))?
                    .workload;
                (
                    workload.name.as_str(),
                    self.withholding_reason(&workload.name.to_lowercase(), workload).is_none(),
                )
            }
        };
        Some(if is_answered { name.to_owned() } else { address_name(address) })
    }

    /// Returns an explanation for each name of a workload that does not resolve to it for every client on its networks.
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
        let networks = workload.networks();
        let view = View { project: None, networks: Some(&networks), ..*self };
        let project = workload.project.as_deref();
        let is_alias =
            !workload.network.name.is_default() && workload.aliases.iter().any(|alias| alias == name);
        let owner = match view.targets(name).next() {
            // It resolves on its network without the project.
            None if project.is_some() && is_alias => return None,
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
            // Another workload of its container serves it.
            _ if !workload.other_networks.is_empty()
                && workload.counts_as.iter().any(|service| service.as_str() == name) =>
            {
                return None;
            }
            _ if view.is_service(name) => "belongs to a service that the workload is not in".into(),
            _ => {
                let (_, last) = name.rsplit_once('.').filter(|&(_, last)| Some(last) != project)?;
                view.is_in_project(name, last).then(|| format!("belongs to project {}", quoted(last)))?
            }
        };
        Some(format!(", because that name {owner}; choose another"))
    }
}

#[cfg(test)]
mod tests;
