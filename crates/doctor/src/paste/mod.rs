//! Parses pasted output. Each line is tried with every tool's parser, so no header is needed. Prompts, headings and
//! prose only mark where a listing ends, and which node and namespace the next one belongs to.

mod context;
mod docker;
mod inspect;
mod iptables;
mod ipvs;
mod neighbours;
mod ovs;

use self::{context::Prompt, inspect::InspectParser};
use crate::{
    Text, Unread,
    facts::{
        Backend, Claim, Facts, FdbEntry, Flow, Group, Listing, Location, Neighbour, Node, Scope, Service,
        Task, Tool, VirtualService,
    },
};

/// The maximum number of ranges of unrecognised lines that are reported for one file.
const MAX_UNREAD_RANGES: usize = 12;

/// The meaning of one line.
enum Line<'a> {
    /// The first line of a listing.
    Header(Tool),
    /// A recognised line that no rule needs.
    Other(Tool),
    /// A line in a format that omits what the rules need.
    Unusable(Tool),
    Chain(&'a str),
    Claim(Claim<'a>),
    VirtualService(VirtualService<'a>),
    /// An IPVS backend, with the mark of its virtual service if the line includes it.
    Backend(Backend<'a>, Option<u32>),
    Service(Service<'a>),
    Task(Task<'a>),
    Neighbour(Neighbour<'a>),
    FdbEntry(FdbEntry<'a>),
    Flow(Flow<'a>),
    Group(Group<'a>),
}

pub fn read(texts: &[Text]) -> (Facts<'_>, Vec<Unread>) {
    let mut facts = Facts::default();
    let mut unread = Vec::new();
    for (file, text) in texts.iter().enumerate() {
        let scope = Scope {
            node: context::node_of_file(&text.name).map_or(Node::Unnamed(&text.directory), Node::Named),
            sandbox: context::sandbox(text.name.rsplit('/').next().unwrap_or_default()),
        };
        let mut reader = Reader {
            first: facts.listings.len(),
            facts: &mut facts,
            file,
            scope,
            prompt: None,
            open: None,
            is_named: false,
            has_rows: false,
            interrupted: None,
            chain: None,
            chains: Vec::new(),
            inspection: InspectParser::default(),
            unread: Unread { file: text.name.clone(), count: 0, lines: Vec::new() },
        };
        for (line, number) in text.content.lines().zip(1..) {
            reader.read(number, line.trim());
        }
        unread.extend(Some(reader.finish()).filter(|lines| lines.count > 0));
    }
    (facts, unread)
}

struct Reader<'a, 'f> {
    facts: &'f mut Facts<'a>,
    file: usize,
    /// The index of the file's first listing.
    first: usize,
    scope: Scope<'a>,
    /// The command whose output is being read.
    prompt: Option<Prompt<'a>>,
    /// The tool of the last listing, while lines are still being added to it.
    open: Option<Tool>,
    /// Whether a node was named since the last listing began.
    is_named: bool,
    /// Whether the last listing has any line other than headers.
    has_rows: bool,
    /// The tool of the last listing, if prose ended that listing.
    interrupted: Option<Tool>,
    chain: Option<&'a str>,
    /// The chains seen so far in the current listing.
    chains: Vec<&'a str>,
    inspection: InspectParser<'a>,
    unread: Unread,
}

impl<'a> Reader<'a, '_> {
    fn read(&mut self, number: usize, text: &'a str) {
        let text = text.trim_start_matches(['>', ' ']).trim_matches('`');
        if text.is_empty() || self.take(number, text) {
            return;
        }
        if context::is_gap(text) {
            return self.mark_partial();
        }
        if let Some(prompt) = context::prompt(text) {
            return self.handle_prompt(prompt);
        }
        // Strips the prefixes that `grep -n`, `grep -r` and parallel shells add.
        let scope = self.scope;
        let mut rest = text;
        while let Some((label, remainder)) = context::prefix(rest).filter(|_| text.len() - rest.len() < 200) {
            let is_number = label.bytes().all(|byte| byte.is_ascii_digit());
            if !is_number {
                self.scope.node = Node::Named(label);
            }
            if self.take(number, remainder) {
                if let Some(listing) = self.facts.listings.last_mut() {
                    listing.is_partial |= is_number || label.contains('.');
                }
                return;
            }
            rest = remainder;
        }
        self.scope = scope;
        let node = context::heading(text);
        let sandbox = context::sandbox(text);
        let is_prose = node.is_none() && sandbox.is_none() && text.contains(char::is_alphanumeric);
        // Prose in place of a command's output is most likely its error message.
        if is_prose && !self.has_rows && self.facts.listings.last().is_some_and(|listing| !listing.has_header)
        {
            self.mark_partial();
        }
        self.interrupted = self.open.or(self.interrupted).filter(|_| is_prose);
        self.close();
        self.prompt = None;
        self.move_to(node, sandbox);
        if is_prose {
            self.note_unread(number);
        }
    }

    fn mark_partial(&mut self) {
        if self.open.is_some()
            && let Some(listing) = self.facts.listings.last_mut()
        {
            listing.is_partial = true;
        }
    }

    fn move_to(&mut self, node: Option<&'a str>, sandbox: Option<&'a str>) {
        self.is_named |= node.is_some();
        if let Some(node) = node.map(Node::Named).filter(|&node| node != self.scope.node) {
            self.scope = Scope {
                node,
                sandbox: self.scope.sandbox.filter(|_| matches!(self.scope.node, Node::Unnamed(_))),
            };
        }
        self.scope.sandbox = sandbox.or(self.scope.sandbox);
    }

    fn handle_prompt(&mut self, prompt: Prompt<'a>) {
        self.interrupted = None;
        self.close();
        self.move_to(prompt.node, None);
        // A command that only enters a namespace starts a shell there, so later commands run in that namespace too.
        if prompt.tool.is_none() {
            self.scope.sandbox = prompt.sandbox.or(self.scope.sandbox).filter(|_| !prompt.exits_shell);
        }
        self.prompt = Some(prompt);
        // The listing is opened now, because empty output is a fact too.
        if let Some(tool) = prompt.tool {
            self.open(tool);
        }
    }

    fn close(&mut self) {
        std::mem::take(&mut self.inspection).finish(self.facts);
        (self.open, self.chain) = (None, None);
        self.chains.clear();
    }

    fn current_scope(&self) -> Scope<'a> {
        Scope { sandbox: self.prompt.and_then(|prompt| prompt.sandbox).or(self.scope.sandbox), ..self.scope }
    }

    /// Starts a listing, unless the current one is of the same tool and scope.
    fn open(&mut self, tool: Tool) {
        let scope = self.current_scope();
        if self.open != Some(tool) || self.facts.listings.last().is_none_or(|listing| listing.scope != scope)
        {
            self.close();
            let (has_clear_bounds, is_partial) = self
                .prompt
                .map_or((false, false), |prompt| (prompt.tool == Some(tool), prompt.filters_output));
            self.facts.listings.push(Listing {
                file: self.file,
                tool,
                scope,
                names_node: std::mem::take(&mut self.is_named),
                has_header: false,
                has_clear_bounds,
                is_partial,
            });
            self.inspection.network.name = self.prompt.and_then(|prompt| prompt.network);
            (self.open, self.has_rows, self.interrupted) = (Some(tool), false, None);
        }
    }

    /// Parses a line as tool output. Returns whether any parser recognised it.
    fn take(&mut self, number: usize, text: &'a str) -> bool {
        let mut at = Location { listing: 0, line: number, text };
        if inspect::is_json(text, self.open == Some(Tool::NetworkInspect)) {
            self.open(Tool::NetworkInspect);
            at.listing = self.facts.listings.len() - 1;
            self.inspection.read(at, self.facts);
            return true;
        }
        // People annotate lines with remarks such as `<-- stale`.
        let is_remark =
            |word: &&str| ["<-", "<=", "<<", "←", "//", "#"].iter().any(|marker| word.starts_with(marker));
        let mut words = Vec::from_iter(text.split_whitespace().take(64));
        words.truncate(words.iter().skip(1).position(is_remark).map_or(usize::MAX, |index| index + 1));
        let readers = [iptables::read, ipvs::read, ovs::read, neighbours::read, docker::read];
        let Some(line) = readers.into_iter().find_map(|read| read(at, &words)) else { return false };
        let tool = match &line {
            Line::Header(tool) | Line::Other(tool) | Line::Unusable(tool) => *tool,
            Line::Chain(_) | Line::Claim(_) => Tool::Iptables,
            Line::VirtualService(_) | Line::Backend(..) => Tool::Ipvs,
            Line::Service(_) => Tool::ServiceLs,
            Line::Task(_) => Tool::ServicePs,
            Line::Neighbour(_) => Tool::Neighbours,
            Line::FdbEntry(_) => Tool::Fdb,
            Line::Flow(_) => Tool::Flows,
            Line::Group(_) => Tool::Groups,
        };
        let starts_new_listing = match line {
            // A long reply of Open vSwitch has a header for each part.
            Line::Header(Tool::Flows | Tool::Groups) => false,
            Line::Header(_) => self
                .facts
                .listings
                .last()
                .is_some_and(|listing| listing.has_header || !listing.has_clear_bounds),
            Line::Chain(name) => self.chains.contains(&name),
            _ => false,
        };
        // The prose may have been a remark inside one listing, so the part before it is not complete.
        if self.interrupted == Some(tool)
            && !matches!(line, Line::Header(_) | Line::Chain(_))
            && let Some(listing) = self.facts.listings.last_mut()
        {
            listing.is_partial = true;
        }
        if starts_new_listing || self.prompt.is_some_and(|prompt| prompt.is_loop) {
            self.close();
        }
        self.open(tool);
        at.listing = self.facts.listings.len() - 1;
        self.add(at, line);
        true
    }

    fn add(&mut self, at: Location<'a>, line: Line<'a>) {
        self.has_rows |= !matches!(line, Line::Header(_));
        let facts = &mut *self.facts;
        match line {
            Line::Unusable(_) => facts.listings[at.listing].is_partial = true,
            Line::Header(_) => facts.listings[at.listing].has_header = true,
            Line::Other(_) => facts.others += 1,
            Line::Chain(name) => {
                // A repeated chain shows that a new listing has begun. The built-in chains suffice for that, and they
                // come first.
                if self.chains.len() < 16 {
                    self.chains.push(name);
                }
                (self.chain, facts.listings[at.listing].has_header) = (Some(name), true);
            }
            Line::Claim(claim) => facts.claims.push(Claim { at, chain: claim.chain.or(self.chain), ..claim }),
            Line::VirtualService(virtual_service) => {
                facts.virtual_services.push(VirtualService { at, ..virtual_service })
            }
            Line::Backend(backend, mark) => {
                if facts.virtual_services.last().is_none_or(|virtual_service| {
                    virtual_service.at.listing != at.listing || mark.is_some() && virtual_service.mark != mark
                }) {
                    facts.listings[at.listing].is_partial = true;
                    facts.virtual_services.push(VirtualService { at, mark, backends: Vec::new() });
                }
                if let Some(virtual_service) = facts.virtual_services.last_mut() {
                    virtual_service.backends.push(Backend { at, ..backend });
                }
            }
            Line::Service(service) => facts.services.push(Service { at, ..service }),
            Line::Task(task) => facts.tasks.push(Task { at, ..task }),
            Line::Neighbour(neighbour) => facts.neighbours.push(Neighbour { at, ..neighbour }),
            Line::FdbEntry(remote) => facts.remotes.push(FdbEntry { at, ..remote }),
            Line::Flow(flow) => facts.flows.push(Flow { at, ..flow }),
            Line::Group(group) => facts.groups.push(Group { at, ..group }),
        }
    }

    fn note_unread(&mut self, number: usize) {
        let Unread { count, lines, .. } = &mut self.unread;
        *count += 1;
        let has_room = lines.len() < MAX_UNREAD_RANGES;
        match lines.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ if has_room => lines.push((number, number)),
            _ => {}
        }
    }

    fn finish(mut self) -> Unread {
        self.close();
        // `ip neigh` and `bridge fdb` have no header, so they count as complete if they are the file's only content.
        if let [only] = &mut self.facts.listings[self.first..] {
            only.has_clear_bounds |=
                self.unread.count == 0 && matches!(only.tool, Tool::Neighbours | Tool::Fdb);
        }
        self.unread
    }
}
