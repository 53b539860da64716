//! Parses pasted output. Each line is tried with every tool's parser, so no header is needed. Prompts, headings and
//! prose only mark where a listing ends, and which node and namespace the next one belongs to.

mod context;
mod damage;
mod docker;
mod firewall;
mod inspect;
mod interfaces;
mod iptables;
mod ipvs;
mod neighbours;
mod nftables;
mod ovs;
mod reader;
mod routes;
mod words;

use self::{damage::Damage, firewall::FirewallRule, interfaces::Details};
use crate::{
    Report, Text,
    facts::{
        Backend, Facts, FdbEntry, Flow, Group, Location, Neighbour, Route, Service, Task, Tool,
        VirtualService,
    },
};

/// The meaning of one line.
enum Line<'a> {
    /// The first line of a listing.
    Header(Tool),
    /// The first line of a listing whose end is marked too.
    Table(Tool),
    /// The end of a table of `iptables-save`.
    Commit,
    /// A recognised line that no rule needs.
    Other(Tool),
    /// A line in a format that omits what the rules need.
    Unusable(Tool),
    /// The start of a line, without its end.
    Incomplete(Tool),
    Damaged(Tool, Damage),
    /// The header above a chain's rules.
    Chain(Tool, &'a str),
    /// A chain of iptables whose rules come later.
    Declaration(&'a str),
    Rule(Tool, FirewallRule<'a>),
    VirtualService(VirtualService<'a>),
    /// An IPVS backend, with the mark of its virtual service if the line includes it.
    Backend(Backend<'a>, Option<u32>),
    Service(Service<'a>),
    Task(Task<'a>),
    Interface(Details<'a>),
    Route(Route<'a>),
    Neighbour(Neighbour<'a>),
    FdbEntry(FdbEntry<'a>),
    Flow(Flow<'a>),
    Group(Group<'a>),
}

/// The report has only what could not be read.
pub fn read(texts: &[Text]) -> (Facts<'_>, Report) {
    let (mut facts, mut report) = (Facts::default(), Report::default());
    for (file, text) in texts.iter().enumerate() {
        reader::read(file, text, &mut facts, &mut report);
    }
    firewall::add_virtual_services(&mut facts);
    (facts, report)
}

fn parse(at: Location<'_>) -> Option<Line<'_>> {
    let words = words::split(at.text);
    let parsers = [
        iptables::read,
        nftables::read,
        ipvs::read,
        ovs::read,
        neighbours::read,
        routes::read,
        interfaces::read,
        docker::read,
    ];
    parsers.into_iter().find_map(|read| read(at, &words))
}

impl Line<'_> {
    fn tool(&self) -> Tool {
        match *self {
            Self::Header(tool)
            | Self::Table(tool)
            | Self::Other(tool)
            | Self::Unusable(tool)
            | Self::Incomplete(tool)
            | Self::Damaged(tool, _)
            | Self::Chain(tool, _)
            | Self::Rule(tool, _) => tool,
            Self::Commit | Self::Declaration(_) => Tool::Iptables,
            Self::VirtualService(_) | Self::Backend(..) => Tool::Ipvs,
            Self::Service(_) => Tool::ServiceLs,
            Self::Task(_) => Tool::ServicePs,
            Self::Interface(_) => Tool::Interfaces,
            Self::Route(_) => Tool::Routes,
            Self::Neighbour(_) => Tool::Neighbours,
            Self::FdbEntry(_) => Tool::Fdb,
            Self::Flow(_) => Tool::Flows,
            Self::Group(_) => Tool::Groups,
        }
    }
}
