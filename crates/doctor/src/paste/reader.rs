//! Reads one file line by line, and divides it into listings.

use std::collections::BTreeMap;

use selvedge_model::words::counted;

use super::{
    Line,
    context::{self, Prompt},
    damage::{self, Damage, Edge},
    inspect::{self, InspectParser},
    interfaces::{Interface, is_tunnel},
    parse, words,
};
use crate::{
    Report, Text, Unread,
    facts::{
        Backend, End, Facts, FdbEntry, Flow, Group, Listing, Location, Neighbour, Node, Route, Scope,
        Service, Task, Tool, VirtualService,
    },
};

/// The maximum number of ranges of unrecognised lines that are reported for one file.
const MAX_UNREAD_RANGES: usize = 12;

pub fn read<'a>(file: usize, text: &'a Text, facts: &mut Facts<'a>, report: &mut Report) {
    let scope = Scope {
        node: context::node_of_file(&text.name).map_or(Node::Unnamed(&text.directory), Node::Named),
        sandbox: context::sandbox(text.name.rsplit('/').next().unwrap_or_default()),
    };
    let mut reader = Reader {
        first: facts.listings.len(),
        facts,
        file,
        scope,
        edge: Edge::of(&text.content),
        raw: "",
        next: "",
        prompt: None,
        open: None,
        is_named: false,
        has_rows: false,
        has_prefix: false,
        interrupted: None,
        is_introduced: false,
        was_blank: true,
        chain: None,
        chains: Vec::new(),
        depth: 0,
        inspection: InspectParser::default(),
        interfaces: Vec::new(),
        tables: Vec::new(),
        damage: BTreeMap::new(),
        unread: Unread { file: text.name.clone(), count: 0, lines: Vec::new() },
    };
    let (mut rest, mut number) = (&text.content[..], 1);
    while let Some(line) = damage::wrapped_rule(rest).or_else(|| rest.split_inclusive('\n').next()) {
        rest = &rest[line.len()..];
        (reader.raw, reader.next) = (line.trim_end_matches('\n'), rest.lines().next().unwrap_or_default());
        reader.read(number, line);
        number += line.matches('\n').count();
    }
    reader.finish(text, report);
}

struct Reader<'a, 'f> {
    facts: &'f mut Facts<'a>,
    file: usize,
    /// The index of the file's first listing.
    first: usize,
    scope: Scope<'a>,
    edge: Edge,
    /// The present line and the one after it, as they are in the file.
    raw: &'a str,
    next: &'a str,
    /// The command whose output is being read.
    prompt: Option<Prompt<'a>>,
    /// The tool of the last listing, while lines are still being added to it.
    open: Option<Tool>,
    /// Whether a node was named since the last listing began.
    is_named: bool,
    /// Whether the last listing has any line other than headers.
    has_rows: bool,
    /// Whether the last line of output began with a line number or a node's name.
    has_prefix: bool,
    /// The tool of the last listing, if prose ended that listing.
    interrupted: Option<Tool>,
    /// Whether that prose ends in a colon, and so announces another listing.
    is_introduced: bool,
    was_blank: bool,
    chain: Option<&'a str>,
    /// The chains seen so far in the current listing.
    chains: Vec<&'a str>,
    /// How many of nft's braces are open.
    depth: usize,
    inspection: InspectParser<'a>,
    interfaces: Vec<Interface<'a>>,
    /// The first line of each table whose end is marked.
    tables: Vec<Location<'a>>,
    /// For each kind, the first line that has it and the number of lines.
    damage: BTreeMap<Damage, (usize, usize)>,
    unread: Unread,
}

impl<'a> Reader<'a, '_> {
    fn read(&mut self, number: usize, line: &'a str) {
        let text = context::without_margin(line).trim().trim_start_matches(['>', ' ']).trim_matches('`');
        let follows_blank = std::mem::replace(&mut self.was_blank, text.is_empty());
        if text.is_empty() {
            if line.trim().starts_with("```") && self.has_rows && self.open.is_some() {
                (self.interrupted, self.is_introduced) = (self.open, false);
                self.close();
                self.prompt = None;
            }
            return;
        }
        if let Some(damage) = damage::of_text(text).filter(|_| context::prompt(text).is_none()) {
            return self.note_damage(number, damage);
        }
        if self.take(number, text) {
            return self.has_prefix = false;
        }
        if context::is_gap(text) {
            return self.mark_partial();
        }
        if let Some(prompt) = context::prompt(text) {
            return self.handle_prompt(prompt);
        }
        // An element of a map of nftables looks like a line with a prefix.
        if (self.depth == 0 || self.has_prefix) && self.take_prefixed(number, text) {
            return self.has_prefix = true;
        }
        if self.depth > 0 {
            return self.add_line(Location { listing: 0, line: number, text }, Line::Other(Tool::Nftables));
        }
        if damage::has_trace(text) {
            return self.note_damage(number, Damage::Incomplete);
        }
        // A lone word right below a line of output may be the end of that line.
        let is_stray =
            self.open.is_some() && !follows_blank && text.bytes().all(|byte| byte.is_ascii_lowercase());
        let node = context::heading(text).filter(|_| !is_stray);
        let sandbox = context::sandbox(text);
        let is_prose = node.is_none() && sandbox.is_none() && text.contains(char::is_alphanumeric);
        // Prose in place of a command's output is most likely its error message.
        if is_prose && !self.has_rows && self.facts.listings.last().is_some_and(|listing| !listing.has_header)
        {
            self.mark_partial();
        }
        self.interrupted = self.open.or(self.interrupted).filter(|_| is_prose);
        self.is_introduced = text.trim_end_matches(['*', '_']).ends_with(':');
        self.close();
        self.prompt = None;
        self.move_to(node, sandbox);
        if is_prose {
            self.note_unread(number);
        }
    }

    /// Takes a line after the prefixes that `grep -n`, `grep -r` and parallel shells add.
    fn take_prefixed(&mut self, number: usize, text: &'a str) -> bool {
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
                return true;
            }
            rest = remainder;
        }
        self.scope = scope;
        false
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
        (self.open, self.chain, self.depth) = (None, None, 0);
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
                end: End::Unmarked,
                program: self.prompt.and_then(|prompt| prompt.program),
                device: self.prompt.and_then(|prompt| prompt.device),
            });
            self.inspection.network.name = self.prompt.and_then(|prompt| prompt.network);
            (self.open, self.has_rows, self.interrupted) = (Some(tool), false, None);
        }
    }

    /// Parses a line as tool output. Returns whether any parser recognised it.
    fn take(&mut self, number: usize, text: &'a str) -> bool {
        let mut at = Location { listing: 0, line: number, text };
        if self.depth == 0 && inspect::is_json(text, self.open == Some(Tool::NetworkInspect)) {
            self.open(Tool::NetworkInspect);
            at.listing = self.facts.listings.len() - 1;
            match words::has_open_string(text) {
                true => self.add(at, Line::Incomplete(Tool::NetworkInspect)),
                false => self.inspection.read(at, self.facts),
            }
            return true;
        }
        let closing_brace = (self.depth > 0 && text == "}").then_some(Line::Other(Tool::Nftables));
        let Some(line) = parse(at).or(closing_brace) else { return false };
        match self.edge.may_have_cut(self.raw, &line, self.next) {
            true => self.add_line(at, Line::Damaged(line.tool(), Damage::CutAt(self.edge.column))),
            false => self.add_line(at, line),
        }
        true
    }

    /// Adds a line to the last listing, or to a new one.
    fn add_line(&mut self, mut at: Location<'a>, line: Line<'a>) {
        let tool = line.tool();
        let starts_new_listing = match line {
            // A long reply of Open vSwitch has a header for each part.
            Line::Header(Tool::Flows | Tool::Groups) => false,
            Line::Header(_) | Line::Table(_) => self
                .facts
                .listings
                .last()
                .is_some_and(|listing| listing.has_header || !listing.has_clear_bounds),
            Line::Chain(_, name) => self.chains.contains(&name),
            _ => false,
        };
        // The prose may have been a remark inside one listing, so the part before it is not complete.
        if self.interrupted == Some(tool)
            && !matches!(line, Line::Header(_) | Line::Table(_) | Line::Chain(..))
            && let Some(listing) = self.facts.listings.last_mut()
        {
            listing.is_partial = true;
            if !self.is_introduced {
                self.note_damage(at.line, Damage::Interrupted);
            }
        }
        if starts_new_listing || self.prompt.is_some_and(|prompt| prompt.is_loop) {
            self.close();
        }
        self.open(tool);
        at.listing = self.facts.listings.len() - 1;
        self.add(at, line);
        if tool == Tool::Nftables {
            self.follow_braces(at);
        }
    }

    fn follow_braces(&mut self, at: Location<'a>) {
        let was_open = self.depth > 0;
        self.depth = (self.depth + at.text.matches('{').count()).saturating_sub(at.text.matches('}').count());
        if at.text.starts_with('}') {
            self.chain = None;
        }
        if was_open && self.depth == 0 {
            self.end_table(at);
        }
    }

    fn end_table(&mut self, at: Location<'a>) {
        let listing = &mut self.facts.listings[at.listing];
        if listing.end == End::Missing {
            listing.end = End::Seen;
        }
    }

    fn add(&mut self, at: Location<'a>, line: Line<'a>) {
        self.has_rows |= !matches!(line, Line::Header(_) | Line::Table(_));
        let device = self.facts.listing(at).device;
        let facts = &mut *self.facts;
        match line {
            Line::Unusable(_) => facts.listings[at.listing].is_partial = true,
            Line::Header(_) => facts.listings[at.listing].has_header = true,
            Line::Table(_) => {
                let listing = &mut facts.listings[at.listing];
                (listing.has_header, listing.end) = (true, End::Missing);
                self.tables.push(at);
            }
            Line::Commit => self.end_table(at),
            Line::Other(_) => facts.others += 1,
            Line::Incomplete(_) => self.note_damage(at.line, Damage::Incomplete),
            Line::Damaged(_, damage) => self.note_damage(at.line, damage),
            Line::Declaration(name) => {
                facts.chains.declare(at.listing, name);
                facts.others += 1;
            }
            Line::Chain(_, name) => {
                facts.chains.declare(at.listing, name);
                // A repeated chain shows that a new listing has begun. The built-in chains suffice for that, and they
                // come first.
                if self.chains.len() < 16 {
                    self.chains.push(name);
                }
                (self.chain, facts.listings[at.listing].has_header) = (Some(name), true);
            }
            Line::Rule(_, rule) => rule.add_to(facts, at, self.chain),
            Line::VirtualService(virtual_service) => {
                let is_complete = self.prompt.is_some_and(|prompt| prompt.selects_service);
                facts.virtual_services.push(VirtualService { at, is_complete, ..virtual_service })
            }
            Line::Backend(backend, mark) => {
                if facts.virtual_services.last().is_none_or(|virtual_service| {
                    virtual_service.at.listing != at.listing || mark.is_some() && virtual_service.mark != mark
                }) {
                    facts.listings[at.listing].is_partial = true;
                    facts.virtual_services.push(VirtualService {
                        at,
                        mark,
                        frontend: None,
                        backends: Vec::new(),
                        is_complete: false,
                    });
                }
                if let Some(virtual_service) = facts.virtual_services.last_mut() {
                    virtual_service.backends.push(Backend { at, ..backend });
                }
            }
            Line::Service(service) => facts.services.push(Service { at, ..service }),
            Line::Task(task) => facts.tasks.push(Task { at, ..task }),
            Line::Interface(details) => {
                details.add_to(&mut self.interfaces, at);
                facts.others += 1;
            }
            Line::Route(route) => facts.routes.push(Route { at, ..route }),
            Line::Neighbour(neighbour) => match neighbour.device.or(device) {
                Some(device) if !is_tunnel(device) => facts.others += 1,
                device => facts.neighbours.push(Neighbour { at, device, ..neighbour }),
            },
            Line::FdbEntry(remote) => {
                facts.remotes.push(FdbEntry { at, device: remote.device.or(device), ..remote })
            }
            Line::Flow(flow) => facts.flows.push(Flow { at, ..flow }),
            Line::Group(group) => facts.groups.push(Group { at, ..group }),
        }
    }

    fn note_damage(&mut self, number: usize, damage: Damage) {
        let is_cut = damage == Damage::Incomplete && self.edge.is_reached_by(self.raw);
        let damage = if is_cut { Damage::CutAt(self.edge.column) } else { damage };
        self.damage.entry(damage).or_insert((number, 0)).1 += 1;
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

    fn finish(mut self, text: &Text, report: &mut Report) {
        self.close();
        for interface in std::mem::take(&mut self.interfaces) {
            // Docker's namespaces have the same addresses on every node.
            if self.facts.listing(interface.at).scope.sandbox.is_none() {
                self.facts.routes.extend(interface.routes());
                self.facts.endpoints.extend(interface.into_endpoints());
            }
        }
        for at in &self.tables {
            let listing = self.facts.listing(*at);
            if listing.end == End::Missing && !listing.is_partial {
                self.damage.entry(Damage::Unfinished).or_insert((at.line, 0)).1 += 1;
            }
        }
        // `ip neigh` and `bridge fdb` have no header, so they count as complete if they are the file's only content.
        if let [only] = &mut self.facts.listings[self.first..] {
            only.has_clear_bounds |=
                self.unread.count == 0 && matches!(only.tool, Tool::Neighbours | Tool::Fdb);
        }
        let name = &text.name;
        if self.damage.keys().any(|&damage| damage != Damage::Interrupted) {
            self.distrust();
        } else if text.content.trim().is_empty() {
            report.skip(format!("{name} is empty"));
        } else if self.facts.listings.len() == self.first {
            report.skip(format!("{name} has no supported output"));
        }
        for (damage, &(first, count)) in &self.damage {
            let others =
                if count > 1 { format!(" and {}", counted(count - 1, "other line")) } else { String::new() };
            report.skip(format!("{name}:{first}{others}: {damage}"));
        }
        report.unread.extend(Some(self.unread).filter(|lines| lines.count > 0));
    }

    /// Withdraws what rests on more than one line of a damaged file.
    fn distrust(&mut self) {
        let (first, facts) = (self.first, &mut *self.facts);
        facts.listings[first..].iter_mut().for_each(|listing| listing.is_partial = true);
        let is_trusted = |at: Location<'_>| at.listing < first;
        facts.services.truncate(facts.services.partition_point(|service| is_trusted(service.at)));
        facts.endpoints.truncate(facts.endpoints.partition_point(|endpoint| is_trusted(endpoint.at)));
        // A backend may have ended up under the wrong service.
        let kept = facts.virtual_services.partition_point(|service| is_trusted(service.at));
        facts.virtual_services.truncate(kept);
    }
}
