//! Tests whether datagrams pass through the tunnel to a peer and back. The socket is bound to the tunnel's device, so
//! it needs no route.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use selvedge_model::AGENT_PORT;
use socket2::{Domain, SockRef, Socket, Type};

use crate::event::{Event, Notify};

const REQUEST: &[u8] = b"selvedge?";
const RESPONSE: &[u8] = b"selvedge!";

/// For each address that was probed, whether it has replied.
type Replies = Mutex<HashMap<IpAddr, bool>>;

pub struct Echo {
    /// None until the port is free.
    socket: Option<Arc<UdpSocket>>,
    replies: Arc<Replies>,
    notify: Notify,
}

impl Echo {
    pub fn new(notify: Notify) -> Self {
        Self { socket: None, replies: Arc::default(), notify }
    }

    /// Binds the socket to the device, which may have been recreated. From then on, other nodes' requests are answered.
    /// If another process has the port, such as an agent that is still shutting down, the port is not shared and the
    /// next call tries again.
    pub fn follow_device(&mut self, device: &str) -> io::Result<()> {
        if let Some(socket) = &self.socket {
            return SockRef::from(&**socket).bind_device(Some(device.as_bytes()));
        }
        let socket = match open(device) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(()),
            result => Arc::new(result?),
        };
        let reader = socket.clone();
        let replies = self.replies.clone();
        let notify = self.notify.clone();
        thread::Builder::new().name("echo".into()).spawn(move || listen(&reader, &replies, &notify))?;
        self.socket = Some(socket);
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.socket.is_some()
    }

    /// Sends a request to `peer`. The reply is reported as a [`Notice`].
    pub fn probe(&self, peer: IpAddr) {
        lock(&self.replies).entry(peer).or_insert(false);
        // A failed send is treated like a request that got no reply.
        if let Some(socket) = &self.socket {
            _ = socket.send_to(REQUEST, (peer, AGENT_PORT));
        }
    }

    pub fn has_replied(&self, peer: IpAddr) -> bool {
        lock(&self.replies).get(&peer) == Some(&true)
    }

    pub fn forget(&self, peer: IpAddr) {
        lock(&self.replies).remove(&peer);
    }
}

/// Opens a dual-stack socket, or an IPv4 socket if the kernel has no IPv6.
fn open(device: &str) -> io::Result<UdpSocket> {
    let (socket, any) = match Socket::new(Domain::IPV6, Type::DGRAM, None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED)))?,
        Err(_) => (Socket::new(Domain::IPV4, Type::DGRAM, None)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.bind_device(Some(device.as_bytes()))?;
    socket.bind(&SocketAddr::new(any, AGENT_PORT).into())?;
    Ok(socket.into())
}

fn lock(replies: &Replies) -> MutexGuard<'_, HashMap<IpAddr, bool>> {
    replies.lock().expect("a panic ends the process")
}

fn listen(socket: &UdpSocket, replies: &Replies, notify: &Notify) {
    let mut buffer = [0; 16];
    loop {
        let Ok((len, from)) = socket.recv_from(&mut buffer) else { continue };
        match &buffer[..len] {
            REQUEST => _ = socket.send_to(RESPONSE, from),
            RESPONSE => {
                let mut replies = lock(replies);
                if replies.get_mut(&from.ip().to_canonical()).is_some_and(|had| !std::mem::replace(had, true))
                {
                    notify(Event::PeerReached);
                }
            }
            _ => {}
        }
    }
}
