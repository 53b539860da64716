//! Times traffic between two namespaces. One thread drives both ends, so a time is the work of all the kernels on the
//! way, and includes no scheduler's latency.

use std::{
    cell::Cell,
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_lab::{DEADLINE, Namespace, eventually};
use selvedge_model::{Family, unspecified};
use socket2::SockRef;

use crate::{farm::time_connection, report::milliseconds};

/// The mean time of `step`, in microseconds.
fn time(count: u32, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(|_| step())?;
    Ok(milliseconds(start) * 1e3 / f64::from(count))
}

fn exchange([client, server]: [&TcpStream; 2]) -> Result<()> {
    for (mut from, mut to) in [(client, server), (server, client)] {
        from.write_all(&[0])?;
        to.read_exact(&mut [0])?;
    }
    Ok(())
}

/// A client, and a server that it reaches at one address.
pub struct Ends {
    client: Namespace,
    to: SocketAddr,
    listener: TcpListener,
    streams: [TcpStream; 2],
    datagrams: [UdpSocket; 2],
}

pub type Work = (&'static str, fn(&Ends) -> Result<f64>);

pub const WORKS: [Work; 5] = [
    ("TCP round trip", Ends::tcp_round_trip),
    ("UDP round trip", Ends::udp_round_trip),
    ("connection with one request", Ends::request),
    ("empty connection", Ends::connection),
    ("64 KiB", Ends::bulk),
];

impl Ends {
    /// Waits until `to` leads to the server's `port`.
    pub fn connect(client: &Namespace, to: SocketAddr, server: &Namespace, port: u16) -> Result<Self> {
        let any = SocketAddr::new(unspecified(Family::of(to.ip())), port);
        let (listener, receiver) =
            server.enter(|| anyhow::Ok((TcpListener::bind(any)?, UdpSocket::bind(any)?)))?;
        let stream =
            eventually(|| Ok(client.enter(|| TcpStream::connect_timeout(&to, Duration::from_millis(100)))?))?;
        let streams = [stream, listener.accept()?.0];
        streams.iter().try_for_each(|end| end.set_nodelay(true))?;

        receiver.set_read_timeout(Some(Duration::from_secs(1)))?;
        let sender = eventually(|| {
            let sender = client.enter(|| UdpSocket::bind((any.ip(), 0)))?;
            sender.connect(to)?;
            sender.send(&[0])?;
            receiver.connect(receiver.recv_from(&mut [0])?.1)?;
            Ok(sender)
        })?;
        sender.set_read_timeout(Some(DEADLINE))?;
        Ok(Self { client: client.clone(), to, listener, streams, datagrams: [sender, receiver] })
    }

    fn tcp_round_trip(&self) -> Result<f64> {
        time(500, || exchange(self.streams.each_ref()))
    }

    fn udp_round_trip(&self) -> Result<f64> {
        let [client, server] = &self.datagrams;
        time(500, || {
            for (from, to) in [(client, server), (server, client)] {
                from.send(&[0])?;
                to.recv(&mut [0])?;
            }
            Ok(())
        })
    }

    fn request(&self) -> Result<f64> {
        let request = || {
            let client = TcpStream::connect(self.to)?;
            SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
            let server = self.listener.accept()?.0;
            exchange([&client, &server]).map(|()| drop(client))
        };
        self.client.enter(|| time(200, request))
    }

    fn connection(&self) -> Result<f64> {
        self.client.enter(|| time_connection(&self.listener, self.to))
    }

    fn bulk(&self) -> Result<f64> {
        let [mut client, mut server] = self.streams.each_ref();
        let mut chunk = vec![0; 64 << 10];
        time(500, || {
            client.write_all(&chunk)?;
            Ok(server.read_exact(&mut chunk)?)
        })
    }
}

/// 100,000 UDP flows, from each of 400 sockets to each of 250.
pub struct Flows {
    clients: Vec<UdpSocket>,
    servers: Vec<UdpSocket>,
    next: Cell<usize>,
}

impl Flows {
    pub const COUNT: u32 = 100_000;

    pub fn open(client: &Namespace, server: &Namespace, address: IpAddr) -> Result<Self> {
        let sockets = |count, address: IpAddr| {
            let bind = |_| {
                let socket = UdpSocket::bind((address, 0))?;
                socket.set_read_timeout(Some(DEADLINE))?;
                Ok(socket)
            };
            (0..count).map(bind).collect::<Result<Vec<_>>>()
        };
        let clients = client.enter(|| sockets(400, [0, 0, 0, 0].into()))?;
        let flows = Self { clients, servers: server.enter(|| sockets(250, address))?, next: Cell::new(0) };
        flows.round_trip(Self::COUNT, 1)?;
        Ok(flows)
    }

    /// The mean time of a round trip, when each of the next `flows` flows makes `burst` of them.
    pub fn round_trip(&self, flows: u32, burst: u32) -> Result<f64> {
        let visit = || {
            let number = self.next.replace(self.next.get() + 1);
            let client = &self.clients[number % self.clients.len()];
            let server = &self.servers[number / self.clients.len() % self.servers.len()];
            let to = server.local_addr()?;
            for _ in 0..burst {
                client.send_to(&[0], to)?;
                server.send_to(&[0], server.recv_from(&mut [0])?.1)?;
                client.recv(&mut [0])?;
            }
            Ok(())
        };
        Ok(time(flows, visit)? / f64::from(burst))
    }
}
