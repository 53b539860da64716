//! Connections of which a test holds both ends.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
};

use anyhow::{Context, Result, ensure};
use selvedge_model::{Family, unspecified};
use socket2::{Domain, Socket, Type};

use crate::bed::{Caller, IO_TIMEOUT, NO_REPLY_TIMEOUT};

pub const PORT: u16 = 7000;

pub struct Datagrams {
    pub client: UdpSocket,
    pub server: UdpSocket,
}

impl Datagrams {
    pub fn open(from: &impl Caller, to: IpAddr, server: &impl Caller) -> Result<Self> {
        Self::from_port(from, 0, to, server)
    }

    /// Any number of flows may share a server, which tells them apart by the client's address.
    pub fn from_port(from: &impl Caller, port: u16, to: IpAddr, server: &impl Caller) -> Result<Self> {
        let any = unspecified(Family::of(to));
        let bind = |port| {
            let address = SocketAddr::new(any, port);
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
            socket.set_reuse_address(port != 0)?;
            socket.set_read_timeout(Some(IO_TIMEOUT))?;
            socket.bind(&address.into())?;
            io::Result::Ok(UdpSocket::from(socket))
        };
        let (client, server) = (from.netns().enter(|| bind(port))?, server.netns().enter(|| bind(PORT))?);
        client.connect((to, PORT))?;
        client.send(b"hello")?;
        server.connect(server.recv_from(&mut [0; 8]).with_context(|| format!("nothing came for {to}"))?.1)?;
        Ok(Self { client, server })
    }

    /// Fails if anything else arrives first.
    pub fn round_trip(&self) -> Result<()> {
        self.exchange(b"ping")
    }

    pub fn exchange(&self, payload: &[u8]) -> Result<()> {
        for (from, to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            from.send(payload)?;
            let received = receive(to)?;
            ensure!(received == payload, "got {:?}", String::from_utf8_lossy(&received));
        }
        Ok(())
    }

    /// Whether a datagram from the client reaches the server.
    pub fn passes(&self) -> Result<bool> {
        self.server.set_read_timeout(Some(NO_REPLY_TIMEOUT))?;
        // An ICMP error about an earlier datagram fails one send.
        self.client.send(b"ping").or_else(|_| self.client.send(b"ping"))?;
        let passes = receive(&self.server).is_ok();
        self.server.set_read_timeout(Some(IO_TIMEOUT))?;
        Ok(passes)
    }
}

pub fn receive(socket: &UdpSocket) -> Result<Vec<u8>> {
    let mut buffer = vec![0; 1 << 16];
    let len = socket.recv(&mut buffer).context("no datagram came")?;
    buffer.truncate(len);
    Ok(buffer)
}

pub struct Stream {
    pub client: TcpStream,
    pub server: TcpStream,
}

impl Stream {
    pub fn open(from: &impl Caller, to: IpAddr, server: &impl Caller) -> Result<Self> {
        let listener = server.netns().enter(|| TcpListener::bind((unspecified(Family::of(to)), PORT)))?;
        let client = from.netns().enter(|| TcpStream::connect_timeout(&(to, PORT).into(), IO_TIMEOUT))?;
        let server = listener.accept()?.0;
        for end in [&client, &server] {
            end.set_nodelay(true)?;
            end.set_read_timeout(Some(IO_TIMEOUT))?;
            end.set_write_timeout(Some(IO_TIMEOUT))?;
        }
        Ok(Self { client, server })
    }

    pub fn round_trip(&self) -> Result<()> {
        for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            from.write_all(b".")?;
            to.read_exact(&mut [0])?;
        }
        Ok(())
    }

    /// Sends `bytes` in each direction, and compares what arrives.
    pub fn exchange(&self, bytes: &[u8]) -> Result<()> {
        for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            let mut received = vec![0; bytes.len()];
            thread::scope(|scope| {
                let sent = scope.spawn(move || from.write_all(bytes));
                to.read_exact(&mut received).and(sent.join().unwrap())
            })?;
            ensure!(received == bytes, "the stream was changed on its way");
        }
        Ok(())
    }
}
