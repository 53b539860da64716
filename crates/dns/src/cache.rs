//! Keeps upstream answers for their TTL, within a fixed size that clients share fairly.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    net::IpAddr,
    ops::Range,
    time::{Duration, Instant},
};

use hickory_proto::{op::ResponseCode, rr::RecordType};

use crate::wire::{self, Section};

const MAX_TTL: u32 = 24 * 3600;
/// RFC 2308 suggests one to three hours.
const MAX_NEGATIVE_TTL: u32 = 3600;
/// Roughly what an entry's key and bookkeeping take.
const ENTRY_BYTES: usize = 768;

pub struct Cache<K> {
    capacity_bytes: usize,
    used_bytes: usize,
    next_id: u64,
    entries: HashMap<K, Entry>,
    /// Each entry is charged to the client whose query caused it. No account is empty.
    accounts: HashMap<IpAddr, Account<K>>,
}

struct Account<K> {
    bytes: usize,
    by_expiry: BTreeMap<(Instant, u64), K>,
}

struct Entry {
    answer: Answer,
    client: IpAddr,
    id: u64,
    stored: Instant,
    hits: usize,
}

struct Answer {
    bytes: Vec<u8>,
    /// The offset and the value of each TTL.
    ttls: Vec<(usize, u32)>,
    /// The lowest of the TTLs.
    lifetime: Duration,
    /// The data of the A or AAAA records that answer the question. All have one length.
    addresses: Vec<Range<usize>>,
}

impl<K: Clone + Eq + Hash> Cache<K> {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, used_bytes: 0, next_id: 0, entries: HashMap::new(), accounts: HashMap::new() }
    }

    /// Returns the answer with its TTLs counted down. Its addresses are rotated, because most clients use the first.
    pub fn get(&mut self, key: &K, now: Instant) -> Option<Vec<u8>> {
        let entry = self.entries.get_mut(key).filter(|entry| now < entry.expiry())?;
        entry.hits += 1;
        let Answer { bytes, ttls, addresses, .. } = &entry.answer;
        let age = now - entry.stored;
        let mut copy = bytes.clone();
        for &(offset, ttl) in ttls {
            copy[offset..offset + 4].copy_from_slice(&(ttl - age.as_secs() as u32).to_be_bytes());
        }
        for (index, place) in addresses.iter().enumerate() {
            let source = addresses[(index + entry.hits) % addresses.len()].clone();
            copy[place.clone()].copy_from_slice(&bytes[source]);
        }
        Some(copy)
    }

    /// Does nothing with an answer that must not be cached.
    pub fn insert(&mut self, key: K, client: IpAddr, bytes: &[u8], now: Instant) {
        let Some(answer) = Answer::read(bytes) else { return };
        self.remove(&key);
        self.next_id += 1;
        let entry = Entry { answer, client, id: self.next_id, stored: now, hits: 0 };
        let account = self.accounts.entry(client).or_insert(Account { bytes: 0, by_expiry: BTreeMap::new() });
        account.by_expiry.insert((entry.expiry(), entry.id), key.clone());
        account.bytes += entry.size();
        self.used_bytes += entry.size();
        self.entries.insert(key, entry);
        while self.used_bytes > self.capacity_bytes
            && let Some(victim) = self.victim(now)
        {
            self.remove(&victim);
        }
    }

    /// The entry to evict: an expired one, or else the next to expire of the client that uses the most space.
    fn victim(&self, now: Instant) -> Option<K> {
        let firsts = self.accounts.values().filter_map(|account| {
            let (&(expiry, _), key) = account.by_expiry.first_key_value()?;
            Some(((expiry <= now, account.bytes), key))
        });
        firsts.max_by_key(|&(rank, _)| rank).map(|(_, key)| key.clone())
    }

    fn remove(&mut self, key: &K) {
        let Some(entry) = self.entries.remove(key) else { return };
        self.used_bytes -= entry.size();
        if let Some(account) = self.accounts.get_mut(&entry.client) {
            account.bytes -= entry.size();
            account.by_expiry.remove(&(entry.expiry(), entry.id));
            if account.by_expiry.is_empty() {
                self.accounts.remove(&entry.client);
            }
        }
    }
}

impl Entry {
    fn expiry(&self) -> Instant {
        self.stored + self.answer.lifetime
    }

    fn size(&self) -> usize {
        let Answer { bytes, ttls, addresses, .. } = &self.answer;
        ENTRY_BYTES + bytes.len() + size_of_val(&ttls[..]) + size_of_val(&addresses[..])
    }
}

impl Answer {
    /// None for an error, a truncated answer, a TTL of zero, and a negative answer with no SOA record (RFC 2308).
    fn read(bytes: &[u8]) -> Option<Self> {
        let (header, query, records) = wire::parse(bytes)?;
        let code = header.metadata.response_code;
        let wanted = query.query_type();
        if header.metadata.truncation || !matches!(code, ResponseCode::NoError | ResponseCode::NXDomain) {
            return None;
        }
        // RFC 2181 reads a TTL with the highest bit set as zero.
        let seconds_at = |offset: usize| {
            Some(i32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?).try_into().unwrap_or(0u32))
        };
        let mut ttls = Vec::new();
        let mut addresses = Vec::new();
        let mut is_positive = false;
        let mut has_soa = false;
        for record in records {
            let mut ttl = seconds_at(record.ttl_at)?.min(MAX_TTL);
            match (record.section, record.kind) {
                // In place of a TTL, an OPT record has the upper bits of the response code, and flags.
                (_, RecordType::OPT) if bytes[record.ttl_at] == 0 => continue,
                (_, RecordType::OPT) => return None,
                // The SOA's last field is the TTL for negative answers.
                (Section::Authority, RecordType::SOA) if record.data.len() >= 22 => {
                    ttl = ttl.min(seconds_at(record.data.end - 4)?).min(MAX_NEGATIVE_TTL);
                    has_soa = true;
                }
                (Section::Answer, kind) if kind == wanted || wanted == RecordType::ANY => {
                    is_positive = code == ResponseCode::NoError;
                    if matches!((wanted, record.data.len()), (RecordType::A, 4) | (RecordType::AAAA, 16)) {
                        addresses.push(record.data);
                    }
                }
                _ => {}
            }
            ttls.push((record.ttl_at, ttl));
        }
        let lowest =
            ttls.iter().map(|&(_, ttl)| ttl).min().filter(|&ttl| ttl > 0 && (is_positive || has_soa))?;
        Some(Self { bytes: bytes.into(), ttls, lifetime: Duration::from_secs(lowest.into()), addresses })
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::{
        op::{Edns, Message, OpCode, Query},
        rr::{
            Name, RData, Record,
            rdata::{CNAME, SOA},
        },
    };

    use super::*;

    fn client(number: u8) -> IpAddr {
        [10, 32, 0, number].into()
    }

    fn name() -> Name {
        Name::from_ascii("example.org.").unwrap()
    }

    fn message(code: ResponseCode, answers: &[(u32, RData)], soa: Option<(u32, u32)>) -> Message {
        let mut message = Message::error_msg(1, OpCode::Query, code);
        message.add_query(Query::query(name(), RecordType::A)).set_edns(Edns::new());
        message.add_answers(answers.iter().map(|(ttl, data)| Record::from_rdata(name(), *ttl, data.clone())));
        message.add_authorities(soa.map(|(ttl, minimum)| {
            Record::from_rdata(name(), ttl, RData::SOA(SOA::new(name(), name(), 1, 1, 1, 1, minimum)))
        }));
        message
    }

    fn positive(ttl: u32) -> Message {
        message(ResponseCode::NoError, &[(ttl, client(1).into())], None)
    }

    fn after(seconds: u64, message: &Message) -> Option<Message> {
        let mut cache = Cache::new(1 << 20);
        let now = Instant::now();
        cache.insert((), client(1), &message.to_vec().unwrap(), now);
        Some(Message::from_vec(&cache.get(&(), now + Duration::from_secs(seconds))?).unwrap())
    }

    fn ttls(message: Option<Message>) -> Vec<u32> {
        message.unwrap().all_sections().map(|record| record.ttl).collect()
    }

    #[test]
    fn an_answer_is_counted_down_rotated_and_lasts_for_its_lowest_ttl() {
        let records = [(300, RData::CNAME(CNAME(name()))), (60, client(1).into()), (60, client(2).into())];
        let answer = message(ResponseCode::NoError, &records, None);
        assert_eq!(ttls(after(59, &answer)), [241, 1, 1]);
        assert_eq!(after(0, &answer).unwrap().answers[1].data, client(2).into());
        assert_eq!(after(1, &answer).unwrap().edns, answer.edns);
        assert!(after(60, &answer).is_none());
        assert_eq!(ttls(after(0, &positive(1 << 30))), [MAX_TTL]);
    }

    #[test]
    fn a_negative_answer_lasts_as_its_soa_says() {
        for code in [ResponseCode::NXDomain, ResponseCode::NoError] {
            for soa in [(30, 900), (900, 30)] {
                assert_eq!(ttls(after(10, &message(code, &[], Some(soa)))), [20]);
                assert!(after(30, &message(code, &[], Some(soa))).is_none());
            }
            assert!(after(0, &message(code, &[(60, RData::CNAME(CNAME(name())))], None)).is_none());
        }
    }

    #[test]
    fn errors_and_partial_answers_are_not_kept() {
        let mut truncated = positive(60);
        truncated.metadata.truncation = true;
        let failures =
            [ResponseCode::ServFail, ResponseCode::BADVERS].map(|code| message(code, &[], Some((9, 9))));
        for answer in [truncated, positive(0), positive(1 << 31)].iter().chain(&failures) {
            assert!(after(0, answer).is_none(), "{answer}");
        }
        let bytes = positive(60).to_vec().unwrap();
        assert!((0..bytes.len()).all(|len| Answer::read(&bytes[..len]).is_none()));
    }

    #[test]
    fn a_client_that_fills_the_cache_pushes_out_only_its_own_entries() {
        let mut cache = Cache::new(20 * ENTRY_BYTES);
        let now = Instant::now();
        cache.insert(0, client(1), &positive(5).to_vec().unwrap(), now);
        for key in 1..1000 {
            cache.insert(key, client(2), &positive(600).to_vec().unwrap(), now);
        }
        assert!(cache.get(&0, now).is_some() && cache.get(&999, now).is_some());
        assert!(cache.entries.len() < 20);
    }
}
