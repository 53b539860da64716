//! Finds out whether datagrams pass through the VXLAN device to a peer and back. The socket is bound to the device,
//! so it needs no route.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use selvedge_model::AGENT_PORT;
use socket2::{Domain, SockRef, Socket, Type};

use crate::{Notice, Notify};

const QUESTION: &[u8] = b"selvedge?";
const ANSWER: &[u8] = b"selvedge!";

/// Whether each address that was asked has answered.
type Asked = Mutex<HashMap<IpAddr, bool>>;

pub struct Echo {
    /// None until the port is free.
    socket: Option<Arc<UdpSocket>>,
    asked: Arc<Asked>,
    notify: Notify,
}

impl Echo {
    pub fn new(notify: Notify) -> Self {
        Self { socket: None, asked: Arc::default(), notify }
    }

    /// Call this when the device may be a new one. From then on it answers other nodes, unless another process has
    /// the port, such as an agent that is still ending. The port is never shared, so the next call tries again.
    pub fn follow_device(&mut self, device: &str) -> io::Result<()> {
        if let Some(socket) = &self.socket {
            return SockRef::from(&**socket).bind_device(Some(device.as_bytes()));
        }
        let socket = match open(device) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(()),
            result => Arc::new(result?),
        };
        let (reader, asked, notify) = (socket.clone(), self.asked.clone(), self.notify.clone());
        thread::Builder::new().name("echo".into()).spawn(move || listen(&reader, &asked, &notify))?;
        self.socket = Some(socket);
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.socket.is_some()
    }

    /// The answer comes as a [`Notice::Reached`].
    pub fn ask(&self, peer: IpAddr) {
        lock(&self.asked).entry(peer).or_insert(false);
        // A datagram that cannot be sent is one that is not answered.
        if let Some(socket) = &self.socket {
            _ = socket.send_to(QUESTION, (peer, AGENT_PORT));
        }
    }

    pub fn has_answered(&self, peer: IpAddr) -> bool {
        lock(&self.asked).get(&peer) == Some(&true)
    }

    pub fn forget(&self, peer: IpAddr) {
        lock(&self.asked).remove(&peer);
    }
}

/// In both families, or in IPv4 if the kernel has no other.
fn open(device: &str) -> io::Result<UdpSocket> {
    let (socket, any) = match Socket::new(Domain::IPV6, Type::DGRAM, None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED)))?,
        Err(_) => (Socket::new(Domain::IPV4, Type::DGRAM, None)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.bind_device(Some(device.as_bytes()))?;
    socket.bind(&SocketAddr::new(any, AGENT_PORT).into())?;
    Ok(socket.into())
}

fn lock(asked: &Asked) -> MutexGuard<'_, HashMap<IpAddr, bool>> {
    asked.lock().expect("a panic ends the process")
}

fn listen(socket: &UdpSocket, asked: &Asked, notify: &Notify) {
    let mut buffer = [0; 16];
    loop {
        let Ok((len, from)) = socket.recv_from(&mut buffer) else { continue };
        match &buffer[..len] {
            QUESTION => _ = socket.send_to(ANSWER, from),
            ANSWER => {
                let mut asked = lock(asked);
                if asked.get_mut(&from.ip().to_canonical()).is_some_and(|had| !std::mem::replace(had, true)) {
                    notify(Notice::Reached);
                }
            }
            _ => {}
        }
    }
}
