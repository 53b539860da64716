//! Keeps our program last on a link's hook, so that every other program there sees every packet.
//!
//! tcx is used where the kernel has it, because it leaves the link's one ingress qdisc to others. But a qdisc's filters
//! run after tcx, so on a link that has such a qdisc ours is its last filter.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use selvedge_bpf::{Program, tcx};
use selvedge_netlink::route::{Qdisc, Routing, TcHook};

use super::programs::NAME_PREFIX;
use crate::allocations::FAST_PATH_FILTER;

/// What is attached to one hook of one link.
pub struct Hook {
    link: u32,
    pub side: TcHook,
    /// The ids of the tcx programs, in order. None if the kernel has no tcx.
    tcx: Option<Vec<u32>>,
    /// None if no qdisc has filters for this hook.
    filters: Option<Filters>,
}

struct Filters {
    /// The id of our filter's program.
    own: Option<u32>,
    has_others: bool,
}

impl Hook {
    pub fn read(routing: &mut Routing, link: u32, side: TcHook, qdiscs: &[Qdisc]) -> Result<Self> {
        let has_filters =
            qdiscs.contains(&Qdisc::Clsact) || side == TcHook::Ingress && qdiscs.contains(&Qdisc::Ingress);
        let filters = has_filters.then(|| routing.filters(link, side)).transpose()?.map(|filters| Filters {
            own: filters
                .iter()
                .find(|filter| filter.position == FAST_PATH_FILTER)
                .and_then(|filter| filter.program),
            has_others: filters.iter().any(|filter| filter.position != FAST_PATH_FILTER),
        });
        Ok(Self { link, side, tcx: tcx::programs(link, tcx_hook(side))?, filters })
    }

    /// Whether a program can be attached without adding a qdisc.
    pub fn exists(&self) -> bool {
        self.tcx.is_some() || self.filters.is_some()
    }

    pub fn has_tcx(&self) -> bool {
        self.tcx.is_some()
    }

    /// Whether a tcx program has come or gone since this was read. The kernel announces neither.
    pub fn is_outdated(&self) -> bool {
        self.has_tcx() && tcx::programs(self.link, tcx_hook(self.side)).ok().flatten() != self.tcx
    }

    pub fn has(&self, program: &Program) -> bool {
        self.own_filter() == Some(program.id) || self.tcx.iter().flatten().any(|&id| id == program.id)
    }

    /// Whether the hook has anything besides `own`.
    pub fn has_others(&self, own: &Program) -> bool {
        self.has_other_filters() || self.tcx.iter().flatten().any(|&id| id != own.id)
    }

    pub fn has_other_filters(&self) -> bool {
        self.filters.as_ref().is_some_and(|filters| filters.has_others)
    }

    /// Puts `program` last, in place of any that an earlier agent attached.
    pub fn attach(&mut self, routing: &mut Routing, program: &Program) -> Result<()> {
        let (link, hook) = (self.link, tcx_hook(self.side));
        if self.filters.is_some() {
            self.detach_from_tcx(None)?;
            if self.own_filter() != Some(program.id) {
                (routing.set_bpf_filter(link, self.side, FAST_PATH_FILTER, program.as_fd()))
                    .context("cannot add a filter, which takes CONFIG_NET_CLS_BPF")?;
                self.filters = Some(Filters { own: Some(program.id), has_others: self.has_other_filters() });
            }
            return Ok(());
        }
        let last = self.tcx.iter().flatten().last().copied();
        if last == Some(program.id) {
            return Ok(());
        }
        self.detach_from_tcx(last)?;
        match last.map(Program::by_id).transpose()?.filter(is_ours) {
            Some(old) => tcx::replace(link, hook, &old, program),
            None => tcx::append(link, hook, program),
        }
        .context("cannot attach a program")?;
        self.tcx = tcx::programs(link, hook)?;
        Ok(())
    }

    /// Removes the programs of any agent, and returns whether there were any.
    pub fn detach(&mut self, routing: &mut Routing) -> Result<bool> {
        let had_filter = self.filters.as_mut().and_then(|filters| filters.own.take()).is_some();
        if had_filter {
            routing
                .delete_bpf_filter(self.link, self.side, FAST_PATH_FILTER)
                .context("cannot delete a filter")?;
        }
        Ok(self.detach_from_tcx(None)? | had_filter)
    }

    fn own_filter(&self) -> Option<u32> {
        self.filters.as_ref()?.own
    }

    fn detach_from_tcx(&mut self, except: Option<u32>) -> Result<bool> {
        let Some(ids) = &mut self.tcx else { return Ok(false) };
        let count = ids.len();
        for id in ids.clone().into_iter().filter(|&id| Some(id) != except) {
            let program = Program::by_id(id).context("cannot read another program")?;
            if is_ours(&program) {
                tcx::detach(self.link, tcx_hook(self.side), &program).context("cannot detach a program")?;
                ids.retain(|&other| other != id);
            }
        }
        Ok(ids.len() < count)
    }
}

fn is_ours(program: &Program) -> bool {
    program.name.starts_with(NAME_PREFIX)
}

fn tcx_hook(hook: TcHook) -> tcx::Hook {
    if hook == TcHook::Ingress { tcx::Hook::Ingress } else { tcx::Hook::Egress }
}
