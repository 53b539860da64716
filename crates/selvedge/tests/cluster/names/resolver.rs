//! An upstream resolver on a node's loopback, whose answer depends on the first label of the name.
//!
//! | label | answer |
//! |---|---|
//! | `dead` | none |
//! | `absent` | NXDOMAIN, with an SOA record |
//! | `brief` | [`OUTSIDE`], with a TTL of 1 |
//! | `lossy` | none to the first datagram, and then [`OUTSIDE`] with a TTL of 0 |
//! | any other | [`OUTSIDE`], with a TTL of 300 |

use std::{
    collections::{HashMap, HashSet},
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::Result;
use selvedge_lab::Host;

pub const OUTSIDE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 99);

/// For each name, the sender and the id of each query. A retransmission repeats both.
type Seen = HashMap<String, HashSet<(SocketAddr, [u8; 2])>>;

pub struct Resolver(Arc<Mutex<Seen>>);

impl Resolver {
    /// Listens where an agent forwards queries when its host has no `resolv.conf`, until the value is dropped.
    pub fn start(node: &Host) -> Result<Self> {
        let socket = node.namespace.enter(|| UdpSocket::bind("127.0.0.1:53"))?;
        socket.set_read_timeout(Some(Duration::from_millis(100)))?;
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = Arc::downgrade(&seen);
        let mut buffer = [0; 1500];
        thread::spawn(move || {
            while let Some(seen) = shared.upgrade() {
                let Ok((len, from)) = socket.recv_from(&mut buffer) else { continue };
                if let Some(answer) = answer(&buffer[..len], from, &mut seen.lock().unwrap()) {
                    _ = socket.send_to(&answer, from);
                }
            }
        });
        Ok(Self(seen))
    }

    /// Retransmissions do not count.
    pub fn questions_about(&self, name: &str) -> usize {
        self.0.lock().unwrap().get(name).map_or(0, HashSet::len)
    }
}

/// Builds a query for the A records of `name`.
pub fn question(id: u16, name: &str) -> Vec<u8> {
    let labels = name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    [&id.to_be_bytes()[..], b"\x01\0\0\x01\0\0\0\0\0\0", &Vec::from_iter(labels), b"\0\0\x01\0\x01"].concat()
}

fn answer(question: &[u8], from: SocketAddr, seen: &mut Seen) -> Option<Vec<u8>> {
    let mut labels = Vec::new();
    let mut end = 12;
    while question[end] != 0 {
        let next = end + 1 + usize::from(question[end]);
        labels.push(String::from_utf8_lossy(&question[end + 1..next]).to_lowercase());
        end = next;
    }
    let is_new = seen.entry(labels.join(".")).or_default().insert((from, [question[0], question[1]]));
    let record = |kind: u8, ttl: u32, data: &[u8]| {
        [&[0xc0, 12, 0, kind, 0, 1][..], &ttl.to_be_bytes(), &[0, data.len() as u8], data].concat()
    };
    let address = |ttl| (b"\x81\x80\0\x01\0\x01\0\0\0\0", record(1, ttl, &OUTSIDE.octets()));
    let (header, record) = match labels.first()?.as_str() {
        "dead" => return None,
        "lossy" if is_new => return None,
        "lossy" => address(0),
        "brief" => address(1),
        "absent" => {
            let soa = [&[0; 18][..], &300u32.to_be_bytes()].concat();
            (b"\x81\x83\0\x01\0\0\0\x01\0\0", record(6, 300, &soa))
        }
        _ => address(300),
    };
    Some([&question[..2], header, &question[12..end + 5], &record].concat())
}
