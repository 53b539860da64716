//! Builds the response to a query from the directory. Nothing here blocks or does I/O.

use std::{
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use hickory_proto::{
    op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{
        DNSClass, Name, RData, Record, RecordType,
        rdata::{PTR, SOA, SRV},
    },
    serialize::binary::{BinEncodable, BinEncoder},
};
use selvedge_model::{DOMAIN, Networks, Protocol};

use crate::{
    directory::Directory,
    lookup::Target,
    reserved::{self, address_name, named_address},
    visibility::View,
};

/// In seconds. It also applies to negative responses.
const TTL: u32 = 1;
/// The largest UDP payload that crosses any path without fragmentation.
pub const MAX_DATAGRAM_BYTES: u16 = 1232;

pub enum Verdict {
    Reply(Message),
    /// The name does not belong to the cluster.
    Forward,
    /// The client may not learn about the name from the cluster or through it. A container on one of the client's other
    /// networks may still have the name.
    Withhold,
}

/// Returns None for a message that must get no response: one that is too short, or is itself a response.
pub fn parse(bytes: &[u8]) -> Option<Message> {
    let is_question = bytes.len() >= 12 && bytes[2] & 0x80 == 0;
    // An unreadable query becomes a message without a question section, which gets FORMERR.
    let unreadable =
        || Message::new(u16::from_be_bytes([bytes[0], bytes[1]]), MessageType::Query, OpCode::Query);
    is_question.then(|| Message::from_vec(bytes).unwrap_or_else(|_| unreadable()))
}

pub fn reply(request: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&request.metadata);
    (reply.metadata.response_code, reply.metadata.recursion_available) = (code, true);
    reply.queries = request.queries.iter().take(1).cloned().collect();
    reply.edns = request.edns.as_ref().map(|_| {
        let mut edns = Edns::new();
        edns.set_max_payload(MAX_DATAGRAM_BYTES);
        edns
    });
    reply
}

/// Encodes as many whole records as fit, and sets the truncation flag if some are left out.
pub fn encode(reply: &Message, request: &Message, over_tcp: bool) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.set_max_size(if over_tcp {
        u16::MAX
    } else {
        request.max_payload().clamp(512, MAX_DATAGRAM_BYTES)
    });
    reply.emit(&mut encoder).ok()?;
    let len = encoder.offset();
    bytes.truncate(len);
    Some(bytes)
}

/// `host_domains` are the search domains of the host.
pub fn answer(directory: &Directory, host_domains: &[String], client: IpAddr, request: &Message) -> Verdict {
    let refuse = |code| Verdict::Reply(reply(request, code));
    let query = match &request.queries[..] {
        _ if request.metadata.op_code != OpCode::Query => return refuse(ResponseCode::NotImp),
        _ if request.edns.as_ref().is_some_and(|edns| edns.version() > 0) => {
            return refuse(ResponseCode::BADVERS);
        }
        [query]
            if query.query_class() != DNSClass::IN
                || matches!(query.query_type(), RecordType::AXFR | RecordType::IXFR) =>
        {
            return refuse(ResponseCode::Refused);
        }
        [query] => query,
        _ => return refuse(ResponseCode::FormErr),
    };
    let workload = directory.member_at(client).map(|member| &member.workload);
    if workload.is_none() && !directory.is_gateway(client) {
        return refuse(ResponseCode::ServFail);
    }
    let networks = workload.map(|workload| workload.networks());
    let project = workload.and_then(|workload| workload.project.as_deref());
    let view = View { directory, host_domains, project, networks: networks.as_ref() };
    let labels: Vec<_> = query.name().iter().map(String::from_utf8_lossy).collect();
    let name = labels.join(".").to_lowercase();
    let client = directory.local.clients.get(&client);
    let linked = client.and_then(|client| client.links.get(&name));
    let name = linked.or(directory.local.names_by_id.get(&name)).unwrap_or(&name);
    let (is_ours, found) = look_up(&view, query, name);
    let mut reply = match found {
        Some(_) => reply(request, ResponseCode::NoError),
        None if is_ours => reply(request, ResponseCode::NXDomain),
        None if view.networks.is_some_and(Networks::is_internal)
            && !client.is_some_and(|client| client.has_foreign_way_out) =>
        {
            return Verdict::Withhold;
        }
        None if !asks_about_a_zone(query) && view.is_hidden(name) => return Verdict::Withhold,
        None => return Verdict::Forward,
    };
    let mut found = found.unwrap_or_default();
    found.retain(|data| [data.record_type(), RecordType::ANY].contains(&query.query_type()));
    // The records are shuffled, because most clients use the first.
    let order = RandomState::new();
    found.sort_by_cached_key(|data| order.hash_one(data));
    found.dedup();
    reply.metadata.authoritative = true;
    reply.answers =
        found.into_iter().map(|data| Record::from_rdata(query.name().clone(), TTL, data)).collect();
    if reply.answers.is_empty() {
        reply
            .authorities
            .extend(in_domain("").zip(soa_record()).map(|(zone, data)| Record::from_rdata(zone, TTL, data)));
    }
    Verdict::Reply(reply)
}

/// Returns whether only the cluster can be authoritative for the name, and all of its records if it exists.
fn look_up(view: &View<'_>, query: &Query, name: &str) -> (bool, Option<Vec<RData>>) {
    if let Ok(net) = query.name().parse_arpa_name() {
        let mut ranges = view.directory.network.iter().flat_map(|network| network.ranges());
        if !ranges.any(|(_, range)| range.net().contains(&net)) {
            return (false, None);
        }
        if net.prefix_len() < net.max_prefix_len() {
            return (true, Some(Vec::new()));
        }
        let name = view.name_at(net.addr()).and_then(|name| in_domain(&name));
        return (true, name.map(|name| vec![RData::PTR(PTR(name))]));
    }
    match name.strip_suffix(DOMAIN).map(|rest| (rest, rest.strip_suffix('.'))) {
        Some(("", _)) => (true, Some(Vec::from_iter(soa_record()))),
        Some((_, Some(name))) => {
            let found =
                named_address(name).map(|address| vec![address.into()]).or_else(|| records(view, name));
            (true, found.or_else(|| is_empty_non_terminal(view, name).then(Vec::new)))
        }
        _ if asks_about_a_zone(query) => (false, None),
        _ => {
            let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(RData::from);
            (false, records(view, name).or_else(|| reserved::is_localhost(name).then(|| loopback.into())))
        }
    }
}

/// A container called `com` must not hide that zone from a workload that runs a resolver of its own.
fn asks_about_a_zone(query: &Query) -> bool {
    matches!(query.query_type(), RecordType::NS | RecordType::SOA | RecordType::DS | RecordType::DNSKEY)
        && query.name().iter().count() == 1
}

/// `_tcp.web` is one because of `_80._tcp.web`, and `shop` because of `db.shop`.
fn is_empty_non_terminal(view: &View<'_>, name: &str) -> bool {
    let has_srv_records = |(protocol, owner): (&str, &str)| {
        let is_wanted = |(found, _)| protocol.parse() == Ok(found);
        view.targets(owner).any(|target| !ports(view, &target, is_wanted).is_empty())
    };
    name.strip_prefix('_').and_then(|rest| rest.split_once('.')).is_some_and(has_srv_records)
        || name == "tasks"
        || view.has_names_beneath(name)
}

/// `name` is `[_PORT._PROTOCOL.][tasks.]NAME`.
fn records(view: &View<'_>, name: &str) -> Option<Vec<RData>> {
    if let Some((port, rest)) = name.strip_prefix('_').and_then(|rest| rest.split_once("._")) {
        let (protocol, name) = rest.split_once('.')?;
        let wanted = (protocol.parse().ok()?, port.parse().ok()?);
        let mut found = view.targets(name).map(|target| ports(view, &target, |port| port == wanted));
        return found.find(|records| !records.is_empty());
    }
    let target = view.targets(name).next()?;
    let addresses = match &target {
        Target::Name(name) => view.addresses(name),
        Target::Tasks(name) => view.backends(name).iter().map(|backend| backend.address).collect(),
    };
    Some(addresses.into_iter().map(RData::from).chain(ports(view, &target, |_| true)).collect())
}

/// The SRV records of a service, or of its tasks. Of a port range, only the first port is listed unless the query
/// names another.
fn ports(view: &View<'_>, target: &Target, is_wanted: impl Fn((Protocol, u16)) -> bool) -> Vec<RData> {
    let (Target::Name(name) | Target::Tasks(name)) = target;
    let mappings = view.service(name).into_iter().flat_map(|service| &service.ports);
    let ports = mappings
        .filter_map(|mapping| mapping.target.ports().find(|&port| is_wanted((mapping.protocol, port))));
    let record = |weight, port, host: &str| Some(RData::SRV(SRV::new(0, weight, port, in_domain(host)?)));
    if let Target::Name(_) = target {
        return ports.filter_map(|port| record(1, port, name)).collect();
    }
    let backends = view.backends(name);
    let pairs = ports.flat_map(|port| backends.iter().map(move |backend| (port, backend)));
    (pairs.take(MAX_RECORDS))
        .filter_map(|(port, backend)| {
            record(backend.weight, backend.port.unwrap_or(port), &address_name(backend.address))
        })
        .collect()
}

/// More records than fit in any DNS message.
const MAX_RECORDS: usize = 4096;

/// Appends the cluster's domain to `name`. Returns None if the result is not a valid DNS name, as when it is too
/// long.
fn in_domain(name: &str) -> Option<Name> {
    Name::from_labels(
        name.split('.').chain(DOMAIN.split('.')).filter(|label| !label.is_empty()).map(str::as_bytes),
    )
    .ok()
}

fn soa_record() -> Option<RData> {
    Some(RData::SOA(SOA::new(in_domain("")?, in_domain("")?, 1, 3600, 600, 86_400, TTL)))
}
