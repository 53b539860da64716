//! Parses the lines between listings: shell prompts, headings and omission markers.

use crate::facts::Tool;

#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub node: Option<&'a str>,
    pub sandbox: Option<&'a str>,
    pub tool: Option<Tool>,
    /// The command's iptables program, without `-save`.
    pub program: Option<&'a str>,
    /// The one device that the command lists.
    pub device: Option<&'a str>,
    /// The network that the command inspects.
    pub network: Option<&'a str>,
    /// Whether the command shows only part of the tool's output.
    pub filters_output: bool,
    /// Whether it shows only one virtual service, but all of that.
    pub selects_service: bool,
    /// Whether the command is a shell loop, so that each output line may come from a different node.
    pub is_loop: bool,
    /// Whether the command exits a shell.
    pub exits_shell: bool,
}

const PROGRAMS: [&str; 16] = [
    "nft",
    "arp",
    "route",
    "ifconfig",
    "sudo",
    "nsenter",
    "iptables",
    "ip6tables",
    "ipvsadm",
    "docker",
    "ip",
    "bridge",
    "ovs-ofctl",
    "kubectl",
    "ssh",
    "exit",
];
const FILTERS: [&str; 14] =
    ["grep", "egrep", "fgrep", "rg", "head", "tail", "awk", "sed", "jq", "wc", "cut", "less", "more", "uniq"];
const ROLES: [&str; 8] = ["node", "host", "manager", "worker", "server", "machine", "master", "swarm"];
/// Words that may appear in a heading besides the name of a node.
const FILLERS: [&str; 37] = [
    "addr", "link", "neigh", "fdb", "on", "from", "at", "in", "of", "the", "and", "for", "output", "here",
    "is", "this", "docker", "swarm", "network", "inspect", "ingress", "service", "services", "ls", "ps",
    "ipvs", "mangle", "nat", "rules", "table", "flows", "groups", "json", "text", "bash", "console", "shell",
];

/// Words that people use as a heading, and that name no host.
const CAPTIONS: [&str; 40] = [
    "before",
    "after",
    "earlier",
    "later",
    "now",
    "then",
    "first",
    "second",
    "old",
    "new",
    "good",
    "bad",
    "ok",
    "broken",
    "working",
    "failing",
    "fixed",
    "expected",
    "actual",
    "result",
    "results",
    "example",
    "note",
    "edit",
    "update",
    "also",
    "again",
    "but",
    "or",
    "vs",
    "log",
    "logs",
    "error",
    "details",
    "thanks",
    "sh",
    "yaml",
    "routes",
    "chains",
    "destination",
];

/// `user@host:~# command`, `[user@host dir]$ command`, `$ command`, or a command alone.
pub fn prompt(line: &str) -> Option<Prompt<'_>> {
    let head = &line[..line.floor_char_boundary(200)];
    let sign = head.match_indices(['#', '$', '%', '❯']).find(|(index, sign)| {
        line[index + sign.len()..].starts_with(' ') || line.len() == index + sign.len()
    });
    let remainder = |(index, sign): (usize, &str)| line[index + sign.len()..].trim();
    let node = sign.and_then(|(index, _)| {
        let bare = || {
            line[..index]
                .split_once(':')
                .filter(|(host, path)| path.starts_with(['~', '/']) && !host.contains(' '))
                .map(|(host, _)| host)
        };
        line[..index]
            .split_once('@')
            .and_then(|(_, host)| host.split([':', ' ', ']']).next())
            .or_else(bare)
            .filter(|host| !host.is_empty())
    });
    let command = sign
        .filter(|(index, _)| node.is_some() || line[..*index].split_whitespace().count() <= 2)
        .map_or(line, remainder);
    let words = Vec::from_iter(
        command.split([' ', '|', '\t', '\'', '"', ';']).filter(|word| !word.is_empty()).take(64),
    );
    let is_program = words.first().is_some_and(|first| PROGRAMS.contains(&program(first)));
    let tool = tool(&words);
    // Without a prompt sign, the line may be a sentence that begins with a program's name.
    let is_command = node.is_some()
        || sign.is_some_and(|(_, sign)| sign != "#" && command != line)
        || is_program && (command != line || tool.is_some());
    let unpiped =
        Vec::from_iter(command.split(['|', '>']).next().unwrap_or_default().split_whitespace().take(64));
    let after =
        |word: &'static str| unpiped.iter().skip_while(move |argument| **argument != word).skip(1).copied();
    let operands = |word| after(word).filter(|argument| !argument.starts_with('-'));
    let selects = match tool {
        Some(Tool::Ipvs) => after("ipvsadm").any(|argument| {
            argument.starts_with('-') && !argument.starts_with("--") && argument.ends_with(['f', 't', 'u'])
                || argument.ends_with("-service")
        }),
        Some(Tool::Flows) => {
            operands("dump-flows").filter(|operand| !operand.starts_with("OpenFlow")).count() > 1
        }
        Some(Tool::Groups) => {
            operands("dump-groups").filter(|operand| !operand.starts_with("OpenFlow")).count() > 1
        }
        _ => words.iter().any(|word| ["--filter", "--format"].contains(word)),
    };
    let is_filtered = words.first() == Some(&"for")
        || words.iter().any(|word| word.starts_with('>') || FILTERS.contains(word));
    is_command.then(|| Prompt {
        node: remote(&words).or(node),
        is_loop: words.first() == Some(&"for"),
        sandbox: sandbox(command).or_else(|| {
            operands("dump-flows")
                .chain(operands("dump-groups"))
                .find(|operand| !operand.starts_with("OpenFlow"))
        }),
        tool,
        program: words.iter().find_map(|word| {
            let name = word.rsplit('/').next()?.trim_end_matches("-save");
            let backend = name.strip_prefix("iptables").or(name.strip_prefix("ip6tables"))?;
            ["", "-nft", "-legacy"].contains(&backend).then_some(name)
        }),
        device: after("dev").next(),
        network: operands("inspect").next(),
        filters_output: selects || is_filtered,
        selects_service: selects && !is_filtered,
        exits_shell: words == ["exit"],
    })
}

/// The machine that a command is run on by `ssh` or `docker -H`.
fn remote<'a>(words: &[&'a str]) -> Option<&'a str> {
    let takes_value = |flag: &str| ["-i", "-p", "-o", "-l", "-J", "-F"].contains(&flag);
    let of_ssh = words.iter().position(|word| *word == "ssh").and_then(|start| {
        words[start..].windows(2).find(|pair| !takes_value(pair[0]) && !pair[1].starts_with('-'))
    });
    let of_docker = || words.windows(2).find(|pair| ["-H", "--host", "--context"].contains(&pair[0]));
    of_ssh.or_else(of_docker)?[1].rsplit(['@', '/']).next().filter(|host| !host.starts_with('$'))
}

/// `node1` for `dumps/node1-mangle.txt`.
pub fn node_of_file(path: &str) -> Option<&str> {
    let name = path.rsplit('/').next()?;
    let rest = ROLES.iter().find_map(|role| name.strip_prefix(role))?.trim_start_matches(['-', '_']);
    let remainder = rest.trim_start_matches(|character: char| character.is_ascii_digit());
    (remainder.len() < rest.len()).then(|| &name[..name.len() - remainder.len()])
}

/// `iptables` for `/sbin/iptables-legacy-save`.
fn program(word: &str) -> &str {
    let name = word.rsplit('/').next().unwrap_or(word);
    ["iptables", "ip6tables", "ipvsadm"].into_iter().find(|known| name.starts_with(known)).unwrap_or(name)
}

fn tool(words: &[&str]) -> Option<Tool> {
    let has = |word: &str| words.contains(&word);
    let lists = |letters: &[char]| {
        words.iter().any(|word| {
            word.starts_with("--list")
                || word.ends_with("-save")
                || word.starts_with('-') && !word.starts_with("--") && word.contains(letters)
        })
    };
    words.iter().enumerate().find_map(|(index, word)| {
        match (program(word), words.get(index + 1).copied().unwrap_or_default()) {
            ("iptables" | "ip6tables", _) if lists(&['L', 'S']) => Some(Tool::Iptables),
            ("ipvsadm", next) if next.is_empty() || FILTERS.contains(&next) || lists(&['L', 'l', 'S']) => {
                Some(Tool::Ipvs).filter(|_| !has("-c") && !has("-lnc") && !has("-Lnc"))
            }
            ("network", "inspect") => Some(Tool::NetworkInspect),
            ("service", "ls" | "list") | ("stack", "services") => Some(Tool::ServiceLs),
            ("service" | "stack" | "node", "ps") => Some(Tool::ServicePs),
            ("nft", _) if has("list") => Some(Tool::Nftables),
            ("ip", _) if !["add", "del", "delete", "replace", "set", "flush", "get"].into_iter().any(has) => {
                let object = words[index + 1..].iter().find(|word| !word.starts_with('-'))?;
                let objects = [
                    ("address", Tool::Interfaces),
                    ("link", Tool::Interfaces),
                    ("route", Tool::Routes),
                    ("neighbour", Tool::Neighbours),
                    ("neighbor", Tool::Neighbours),
                ];
                objects.into_iter().find(|(name, _)| name.starts_with(object)).map(|(_, tool)| tool)
            }
            ("arp", next) if next.is_empty() || next.starts_with('-') => Some(Tool::Neighbours),
            ("route", "-n") => Some(Tool::Routes),
            ("ifconfig", _) => Some(Tool::Interfaces),
            ("bridge", _) if has("fdb") => Some(Tool::Fdb),
            ("dump-flows", _) => Some(Tool::Flows),
            ("dump-groups", _) => Some(Tool::Groups),
            _ => None,
        }
    })
}

/// Docker's name of a network namespace, anywhere in the text.
pub fn sandbox(text: &str) -> Option<&str> {
    let is_id = |id: &str| id.len() >= 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let is_sandbox = |word: &&str| {
        *word == "ingress_sbox" || word.strip_prefix("lb_").or(word.strip_prefix("1-")).is_some_and(is_id)
    };
    text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_' && character != '-')
        .take(200)
        .find(is_sandbox)
        .or_else(|| {
            let (_, path) = text.split_once("netns/")?;
            path.split(|character: char| !character.is_ascii_alphanumeric()).next().filter(|name| is_id(name))
        })
}

/// The node that a short line names, as in `atlas:`, `### worker-2`, `On host db1 (broken):` or `==> a.txt <==`.
pub fn heading(line: &str) -> Option<&str> {
    // Ansible prints `NODE | CHANGED | rc=0 >>`.
    if let Some((node, _)) = line.split_once(" | ").filter(|_| line.ends_with(">>")) {
        return Some(node);
    }

    let is_part = |character: char| character.is_alphanumeric() || matches!(character, '-' | '_' | '.');
    let plain = line.split('(').next().filter(|_| line.len() < 160)?;
    let words = plain.split(|character| !is_part(character)).map(|word| word.trim_matches(['-', '.', '_']));
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    let is = |word: &str, list: &[&str]| list.iter().any(|known| known.eq_ignore_ascii_case(word));
    let is_filler = |word: &str| {
        is(word, &FILLERS)
            || is(program(word), &PROGRAMS)
            || sandbox(word).is_some()
            || word.ends_with(".txt")
            || word.ends_with(".json")
    };
    let is_machine = |word: &&str| {
        word.contains(|character: char| character.is_ascii_digit())
            && (word.starts_with(char::is_alphabetic) || word.parse::<std::net::IpAddr>().is_ok())
    };
    let is_title = line.trim_end_matches(['*', '_']).ends_with(':')
        || line.starts_with(['#', '*', '=', '-', '['])
        || words.len() <= 2;

    let after_role = words
        .windows(2)
        .find(|pair| {
            is(pair[0], &ROLES)
                && (is_machine(&pair[1]) || pair[1].len() == 1 || pair[1].parse::<u16>().is_ok())
        })
        .map(|pair| pair[1]);
    let rest = Vec::from_iter(words.iter().copied().filter(|word| !is_filler(word)));
    let after_place = words
        .windows(2)
        .find(|pair| is(pair[0], &["on", "from"]) && is_machine(&pair[1]) && !is_filler(pair[1]))
        .map(|pair| pair[1]);
    let alone = match rest[..] {
        [name] => Some(name).filter(|name| {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_lowercase()) && !is(name, &CAPTIONS);
            is_machine(name) || is(name, &ROLES) || is_plain || name.contains(['-', '.']) && words.len() == 1
        }),
        [role, name] => Some(name).filter(|_| is(role, &ROLES) && line.ends_with(':')),
        _ => None,
    };
    after_role.or(after_place).or(alone).filter(|_| is_title)
}

/// Whether the line marks omitted output, such as `...` or `[snip]`.
pub fn is_gap(line: &str) -> bool {
    let inner = line.trim_matches(['[', ']', '<', '>', '(', ')', ' ', ',']);
    let is_remark = line.starts_with(['(', '[', '<'])
        && line.ends_with([')', ']', '>'])
        && inner.contains(' ')
        && !inner.contains('@');
    is_remark
        || inner.starts_with('^')
        || inner == "--"
        || inner.starts_with("...")
        || inner.starts_with('…')
        || ["snip", "truncated", "omitted"].contains(&inner)
}

/// Removes the line number that `cat -n` adds, or the time that a log adds.
pub fn without_margin(line: &str) -> &str {
    let text = line.trim_start();
    let has_shape = |word: &str, shape: &str| {
        let fits =
            |(byte, wanted): (u8, u8)| if wanted == b'0' { byte.is_ascii_digit() } else { byte == wanted };
        word.len() >= shape.len() && word.bytes().zip(shape.bytes()).all(fits)
    };
    let after_word = |text| str::split_once(text, char::is_whitespace).map_or("", |(_, rest)| rest);
    if has_shape(text, "0000-00-00T00:00:00") {
        after_word(text)
    } else if has_shape(text, "0000-00-00 00:00:00") {
        after_word(after_word(text))
    } else {
        let numbered = line.split_once('\t').filter(|(number, _)| number.len() == 6);
        numbered.filter(|(number, _)| number.trim().parse::<u32>().is_ok()).map_or(line, |(_, rest)| rest)
    }
}

/// Splits a line into a leading label, such as a line number or a host name, and the rest.
pub fn prefix(line: &str) -> Option<(&str, &str)> {
    let digits = line.len() - line.trim_start_matches(|character: char| character.is_ascii_digit()).len();
    let is_part =
        |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_' | '.' | '/');
    let end = if digits > 0 && line[digits..].starts_with('-') {
        digits
    } else {
        line.find(|character| !is_part(character))?
    };
    let (label, rest) = line.split_at(end);
    Some((label, rest.trim_start().strip_prefix([':', '|', '-'])?.trim_start()))
        .filter(|(label, remainder)| !label.is_empty() && !remainder.is_empty())
}
