//! `ipvsadm -L` and `ipvsadm -S`, with or without `-n`.

use super::{Line, firewall::port, words::value};
use crate::facts::{Backend, Host, Location, Subject, Tool, VirtualService};

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    let service = |mark, frontend| {
        Line::VirtualService(VirtualService { at, mark, frontend, backends: Vec::new(), is_complete: false })
    };
    let by_address = |protocol: &str, socket: &'a str| {
        let port = socket.rsplit_once(':').and_then(|(_, word)| port(word));
        let port = port.zip(protocol.to_ascii_lowercase().parse().ok());
        service(None, Some(Subject { host: Some(Host::of_socket(socket)), port }))
    };
    // ipvsadm truncates a long host name, and then omits the port.
    let backend =
        |socket, weight, mark| Line::Backend(Backend { at, host: Host::of_socket(socket), weight }, mark);
    let is_scheduler = |word: &str| word.len() <= 5 && word.bytes().all(|byte| byte.is_ascii_lowercase());
    Some(match *words {
        ["IP", "Virtual", "Server", "version", ..] => Line::Header(Tool::Ipvs),
        ["Prot", "LocalAddress:Port", ..] | ["->", "RemoteAddress:Port", ..] => Line::Other(Tool::Ipvs),
        ["FWM", mark] | ["FWM", mark, _, ..]
            if words.get(2).is_none_or(|word| is_scheduler(word) || *word == "IPv6") =>
        {
            service(Some(mark.parse().ok()?), None)
        }
        [protocol @ ("TCP" | "UDP" | "SCTP"), socket, scheduler, ..]
            if socket.contains(':') && is_scheduler(scheduler) =>
        {
            by_address(protocol, socket)
        }
        ["->", socket, "Masq" | "Route" | "Tunnel" | "Local", weight, _, _, ..] => {
            backend(socket, weight.parse().ok()?, None)
        }
        // With `--stats` and `--rate`, there are counts in place of the weights.
        ["FWM" | "TCP" | "UDP" | "SCTP" | "->", _, count, _, _, _, _]
            if count.starts_with(|character: char| character.is_ascii_digit()) =>
        {
            Line::Unusable(Tool::Ipvs)
        }
        ["->", socket, ref rest @ ..] if Host::of_socket(socket).address().is_some() => {
            let has_counts = rest.len() >= 4 && rest[0].parse::<u64>().is_ok();
            if has_counts { Line::Unusable(Tool::Ipvs) } else { Line::Incomplete(Tool::Ipvs) }
        }
        ["-A", "-f", mark, ..] => service(Some(mark.parse().ok()?), None),
        ["-A", "-t", socket, ..] => by_address("tcp", socket),
        ["-A", "-u", socket, ..] => by_address("udp", socket),
        ["-A", "--sctp-service", socket, ..] => by_address("sctp", socket),
        ["-a", "-f" | "-t" | "-u" | "--sctp-service", ..] => {
            let mark = value(words, "-f").and_then(|mark| mark.parse().ok());
            match (value(words, "-r"), value(words, "-w").and_then(|weight| weight.parse().ok())) {
                (Some(socket), Some(weight)) => backend(socket, weight, mark),
                _ => Line::Incomplete(Tool::Ipvs),
            }
        }
        _ => return None,
    })
}
