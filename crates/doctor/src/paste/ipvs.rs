//! `ipvsadm -L` and `ipvsadm -S`, with or without `-n`.

use super::Line;
use crate::facts::{Backend, Host, Location, Tool, VirtualService};

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    let virtual_service = |mark| Line::VirtualService(VirtualService { at, mark, backends: Vec::new() });
    let backend = |socket: &'a str, weight, mark| {
        // ipvsadm truncates a long host name, and then omits the port.
        let host = Host::parse(socket.rsplit_once(':').map_or(socket, |(host, _)| host));
        Line::Backend(Backend { at, host, weight }, mark)
    };
    let value = |flag: &str| words.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1]);
    let is_scheduler = |word: &str| word.len() <= 5 && word.bytes().all(|byte| byte.is_ascii_lowercase());
    Some(match words {
        ["IP", "Virtual", "Server", "version", ..] => Line::Header(Tool::Ipvs),
        ["Prot", "LocalAddress:Port", ..] | ["->", "RemoteAddress:Port", ..] => Line::Other(Tool::Ipvs),
        ["FWM", mark] | ["FWM", mark, _, ..]
            if words.get(2).is_none_or(|word| is_scheduler(word) || *word == "IPv6") =>
        {
            virtual_service(Some(mark.parse().ok()?))
        }
        ["TCP" | "UDP" | "SCTP", socket, scheduler, ..]
            if socket.contains(':') && is_scheduler(scheduler) =>
        {
            virtual_service(None)
        }
        ["->", socket, "Masq" | "Route" | "Tunnel" | "Local", weight, ..] => {
            backend(socket, weight.parse().ok()?, None)
        }
        // With `--stats` and `--rate`, there are counts in place of the weights.
        ["FWM" | "TCP" | "UDP" | "SCTP" | "->", _, count, _, _, _, _]
            if count.starts_with(|character: char| character.is_ascii_digit()) =>
        {
            Line::Unusable(Tool::Ipvs)
        }
        ["-A", "-f", mark, ..] => virtual_service(Some(mark.parse().ok()?)),
        ["-A", "-t" | "-u" | "--sctp-service", ..] => virtual_service(None),
        ["-a", "-f" | "-t" | "-u" | "--sctp-service", ..] => backend(
            value("-r")?,
            value("-w").map_or(Some(1), |weight| weight.parse().ok())?,
            value("-f").and_then(|mark| mark.parse().ok()),
        ),
        _ => return None,
    })
}
