//! Remembers who had each port of the node first: the service that published it, or a user who listened on it.
//! It does no I/O and takes the time as an argument.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use selvedge_files::Stored;
use selvedge_model::{Frontend, Protocol};
use serde::{Deserialize, Serialize};

/// How long a port that is no longer published still counts as served. It covers a service that is deleted and created
/// again, and a container that restarts or starts late after a reboot.
const PORT_MEMORY: Duration = Duration::from_secs(10 * 60);
/// How long a user who had a port first can come back to it. It covers a server that restarts or starts late, and it ends
/// so that a server which was stopped to make way for the service cannot take the port at any later time.
const HOLDER_MEMORY: Duration = Duration::from_secs(60 * 60);

/// A socket of the host that waits for clients.
#[derive(Clone, Debug)]
pub struct Socket {
    pub bound: Frontend,
    pub uid: u32,
    /// The node's addresses of its family, if it is bound to the wildcard address.
    pub covered: Vec<IpAddr>,
}

impl Socket {
    /// Every address and port at which the socket can be reached.
    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.covered.iter().map(|&address| Frontend { address, ..self.bound }).chain([self.bound])
    }
}

#[derive(Default)]
pub struct History {
    /// The frontends that are published, or were until a short time ago.
    ports: BTreeSet<Frontend>,
    /// When each frontend that is no longer published is forgotten.
    withdrawn: HashMap<Frontend, Instant>,
    /// A lower bound for the earliest of those times.
    next_expiry: Option<Instant>,
    /// Where users listened before the port was published, and when each was last seen there.
    holders: BTreeMap<(Frontend, u32), Instant>,
    is_changed: bool,
}

/// The content of `ports.json`. It has no times, because only the time during which an agent runs counts.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    published: Vec<PortRange>,
    first_listeners: Vec<Holder>,
}

impl Stored for Record {
    const FORMAT: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct PortRange {
    address: IpAddr,
    protocol: Protocol,
    first: u16,
    last: u16,
}

#[derive(Serialize, Deserialize)]
struct Holder {
    address: IpAddr,
    protocol: Protocol,
    port: u16,
    uid: u32,
}

impl History {
    /// Every port counts as withdrawn until it is published again.
    pub fn restore(record: Record, now: Instant) -> Self {
        let mut history = Self::default();
        for PortRange { address, protocol, first, last } in record.published {
            for frontend in (first..=last).map(|port| Frontend { address, protocol, port }) {
                history.ports.insert(frontend);
                history.withdraw(frontend, now);
            }
        }
        for Holder { address, protocol, port, uid } in record.first_listeners {
            history.holders.insert((Frontend { address, protocol, port }, uid), now);
        }
        history
    }

    /// None if nothing has changed since the last call.
    pub fn take_record(&mut self) -> Option<Record> {
        if !std::mem::take(&mut self.is_changed) {
            return None;
        }
        let mut record = Record::default();
        for &Frontend { address, protocol, port } in &self.ports {
            match record.published.last_mut() {
                Some(range)
                    if (range.address, range.protocol) == (address, protocol) && range.last + 1 == port =>
                {
                    range.last = port;
                }
                _ => record.published.push(PortRange { address, protocol, first: port, last: port }),
            }
        }
        for &(Frontend { address, protocol, port }, uid) in self.holders.keys() {
            record.first_listeners.push(Holder { address, protocol, port, uid });
        }
        Some(record)
    }

    pub fn knows(&self, frontend: Frontend) -> bool {
        self.ports.contains(&frontend)
    }

    pub fn publish(&mut self, frontend: Frontend) {
        self.is_changed |= self.ports.insert(frontend);
        self.withdrawn.remove(&frontend);
    }

    /// Publishes a frontend, and ends the claims of the users who listened there first.
    pub fn take_over(&mut self, frontend: Frontend) {
        self.publish(frontend);
        self.retain_holders(|bound, _| {
            bound != frontend && bound.at_any_address() != frontend && bound != frontend.at_any_address()
        });
    }

    pub fn withdraw(&mut self, frontend: Frontend, now: Instant) {
        if self.knows(frontend) {
            let expiry = *self.withdrawn.entry(frontend).or_insert(now + PORT_MEMORY);
            self.next_expiry.get_or_insert(expiry);
        }
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.next_expiry.filter(|_| !self.withdrawn.is_empty())
    }

    pub fn expire_ports(&mut self, now: Instant) {
        if self.next_expiry.is_some_and(|expiry| expiry <= now) {
            for (frontend, _) in self.withdrawn.extract_if(|_, expiry| *expiry <= now) {
                self.is_changed |= self.ports.remove(&frontend);
            }
            self.next_expiry = self.withdrawn.values().min().copied();
        }
    }

    /// Whether a published port covers any address at which the socket listens.
    pub fn is_contested(&self, socket: &Socket) -> bool {
        self.knows(socket.bound.at_any_address()) || socket.frontends().any(|frontend| self.knows(frontend))
    }

    /// The users' sockets that are on the ports of these `new` frontends first. Call this before they are published.
    pub fn first_on<'a>(&self, new: &[Frontend], sockets: &'a [Socket]) -> Vec<&'a Socket> {
        let ports: HashSet<_> = new.iter().map(|frontend| frontend.at_any_address()).collect();
        let is_first = |socket: &&Socket| {
            socket.uid != 0 && ports.contains(&socket.bound.at_any_address()) && !self.is_contested(socket)
        };
        sockets.iter().filter(is_first).collect()
    }

    /// Records the sockets that were there `first`, and forgets the ones that have not been among the `present` sockets for too long.
    pub fn note_holders(&mut self, first: Vec<&Socket>, present: &[Socket], now: Instant) {
        for socket in first {
            self.is_changed |= self.holders.insert((socket.bound, socket.uid), now).is_none();
        }
        for socket in present {
            for bound in [socket.bound, socket.bound.at_any_address()] {
                self.holders.entry((bound, socket.uid)).and_modify(|seen| *seen = now);
            }
        }
        self.retain_holders(|_, seen| now < seen + HOLDER_MEMORY);
    }

    /// Whether services give way to the socket. A user may come back at fewer addresses than before, but not at more.
    pub fn keeps(&self, socket: &Socket) -> bool {
        let holds = |bound| self.holders.contains_key(&(bound, socket.uid));
        socket.uid == 0 || holds(socket.bound) || holds(socket.bound.at_any_address())
    }

    fn retain_holders(&mut self, keep: impl Fn(Frontend, Instant) -> bool) {
        let before = self.holders.len();
        self.holders.retain(|&(bound, _), seen| keep(bound, *seen));
        self.is_changed |= self.holders.len() < before;
    }
}

#[cfg(test)]
mod tests {
    use std::slice;

    use super::*;

    const NODE: &str = "192.0.2.1";
    const ANY: &str = "0.0.0.0";

    fn frontend(address: &str) -> Frontend {
        Frontend { address: address.parse().unwrap(), protocol: Protocol::Tcp, port: 8000 }
    }

    fn socket(address: &str, uid: u32) -> Socket {
        let covered = if address == ANY { vec![NODE.parse().unwrap()] } else { Vec::new() };
        Socket { bound: frontend(address), uid, covered }
    }

    fn publish(history: &mut History, address: &str, present: &[Socket], now: Instant) {
        let new = Vec::from_iter(Some(frontend(address)).filter(|&new| !history.knows(new)));
        history.note_holders(history.first_on(&new, present), present, now);
        history.publish(frontend(address));
    }

    #[test]
    fn a_user_keeps_only_the_addresses_at_which_it_was_first() {
        let (mut history, now) = (History::default(), Instant::now());
        publish(&mut history, ANY, &[socket("127.0.0.53", 1000)], now);
        assert!(history.keeps(&socket("127.0.0.53", 1000)) && history.keeps(&socket(ANY, 0)));
        for other in [socket(ANY, 1000), socket(NODE, 1000), socket("127.0.0.53", 1001)] {
            assert!(!history.keeps(&other), "{other:?}");
        }
    }

    #[test]
    fn a_latecomer_gains_nothing_when_the_port_moves_to_more_or_fewer_addresses() {
        for (before, after) in [(ANY, NODE), (NODE, ANY)] {
            let (mut history, now, late) = (History::default(), Instant::now(), socket(ANY, 1000));
            publish(&mut history, before, &[], now);
            history.withdraw(frontend(before), now);
            publish(&mut history, after, slice::from_ref(&late), now);
            assert!(!history.keeps(&late), "from {before} to {after}");
        }
    }

    #[test]
    fn a_withdrawn_port_is_forgotten_in_time() {
        for (gap, keeps) in [(PORT_MEMORY / 2, false), (PORT_MEMORY, true)] {
            let (mut history, start, user) = (History::default(), Instant::now(), socket(ANY, 1000));
            publish(&mut history, ANY, &[], start);
            history.withdraw(frontend(ANY), start);
            history.expire_ports(start + gap);
            publish(&mut history, ANY, slice::from_ref(&user), start + gap);
            assert_eq!((history.keeps(&user), history.next_expiry()), (keeps, None));
        }
    }

    #[test]
    fn a_first_listener_loses_its_claim_by_long_absence_or_a_takeover() {
        let (mut history, start, user) = (History::default(), Instant::now(), socket(ANY, 1000));
        publish(&mut history, ANY, slice::from_ref(&user), start);
        let mut taken = History::restore(history.take_record().unwrap(), start);
        assert!(taken.keeps(&user));
        taken.take_over(frontend(ANY));
        assert!(!taken.keeps(&user));

        history.note_holders(Vec::new(), slice::from_ref(&user), start + 5 * HOLDER_MEMORY);
        history.note_holders(Vec::new(), &[], start + 5 * HOLDER_MEMORY + HOLDER_MEMORY / 2);
        assert!(history.keeps(&user));
        history.note_holders(Vec::new(), &[], start + 6 * HOLDER_MEMORY);
        assert!(!history.keeps(&user));
    }

    #[test]
    fn ranges_of_ports_are_stored_as_ranges() {
        let mut history = History::default();
        for port in (1..=u16::MAX).filter(|&port| port != 8000) {
            history.publish(Frontend { port, ..frontend(ANY) });
        }
        let record = history.take_record().unwrap();
        assert_eq!(record.published.len(), 2);
        assert_eq!(History::restore(record, Instant::now()).ports, history.ports);
        assert!(history.take_record().is_none());
    }
}
