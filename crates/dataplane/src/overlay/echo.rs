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

use super::DEVICE;
use crate::{Notice, Notify};

const QUESTION: &[u8] = b"selvedge?";
const ANSWER: &[u8] = b"selvedge!";

/// Whether each address that was asked has answered.
type Asked = Mutex<HashMap<IpAddr, bool>>;

pub struct Echo {
    socket: Arc<UdpSocket>,
    asked: Arc<Asked>,
}

impl Echo {
    /// It answers other nodes from now on.
    pub fn open(notify: Notify) -> io::Result<Self> {
        let open = |address: SocketAddr| -> io::Result<UdpSocket> {
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            // The agent before this one may not have closed its own yet.
            socket.set_reuse_address(true)?;
            socket.bind_device(Some(DEVICE.as_bytes()))?;
            socket.bind(&address.into())?;
            Ok(socket.into())
        };
        let socket = open((Ipv6Addr::UNSPECIFIED, AGENT_PORT).into())
            .or_else(|_| open((Ipv4Addr::UNSPECIFIED, AGENT_PORT).into()))?;
        let echo = Self { socket: Arc::new(socket), asked: Arc::default() };
        let (socket, asked) = (echo.socket.clone(), echo.asked.clone());
        thread::Builder::new().name("echo".into()).spawn(move || listen(&socket, &asked, &notify))?;
        Ok(echo)
    }

    /// Call this when the device may be a new one.
    pub fn follow_device(&self) -> io::Result<()> {
        SockRef::from(&*self.socket).bind_device(Some(DEVICE.as_bytes()))
    }

    /// The answer comes as a [`Notice::Reached`].
    pub fn ask(&self, peer: IpAddr) {
        lock(&self.asked).entry(peer).or_insert(false);
        // A datagram that cannot be sent is one that is not answered.
        _ = self.socket.send_to(QUESTION, (peer, AGENT_PORT));
    }

    pub fn has_answered(&self, peer: IpAddr) -> bool {
        lock(&self.asked).get(&peer) == Some(&true)
    }

    pub fn forget(&self, peer: IpAddr) {
        lock(&self.asked).remove(&peer);
    }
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
