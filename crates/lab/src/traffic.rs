//! The client for a [`Responder`](crate::Responder).

use std::{
    fmt,
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use selvedge_model::Protocol;
use socket2::{Domain, Socket, Type};

/// The name of the workload that responded, and the source and destination addresses that it saw.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    pub name: String,
    pub client: IpAddr,
    pub reached: SocketAddr,
}

impl fmt::Display for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {} answers {}", self.name, self.reached, self.client)
    }
}

impl FromStr for Response {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let parse = || match text.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "at", reached, "answers", client] => {
                Some(Self { name: name.into(), client: client.parse().ok()?, reached: reached.parse().ok()? })
            }
            _ => None,
        };
        parse()
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, format!("invalid response {text:?}")))
    }
}

pub(crate) fn socket(protocol: Protocol, address: SocketAddr) -> io::Result<Socket> {
    let kind = if protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
    Socket::new(Domain::for_address(address), kind, Some(i32::from(protocol.number()).into()))
}

/// Whether this kernel supports SCTP sockets. NAT of SCTP works without them.
pub fn has_sctp() -> bool {
    socket(Protocol::Sctp, ([0, 0, 0, 0], 0).into()).is_ok()
}

/// A connection, or a UDP socket with one peer, in the calling thread's network namespace.
#[derive(Debug)]
pub struct Connection {
    protocol: Protocol,
    reader: BufReader<Socket>,
}

/// Connects, makes one request and closes the connection.
pub fn call(protocol: Protocol, to: SocketAddr, timeout: Duration) -> io::Result<Response> {
    Connection::open(protocol, None, to, timeout)?.round_trip()
}

impl Connection {
    pub fn open(
        protocol: Protocol,
        from: Option<SocketAddr>,
        to: SocketAddr,
        timeout: Duration,
    ) -> io::Result<Self> {
        let socket = socket(protocol, to)?;
        if let Some(from) = from {
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
        }
        socket.connect_timeout(&to.into(), timeout)?;
        socket.set_read_timeout(Some(timeout))?;
        Ok(Self { protocol, reader: BufReader::with_capacity(1 << 16, socket) })
    }

    pub fn socket(&self) -> &Socket {
        self.reader.get_ref()
    }

    pub fn round_trip(&mut self) -> io::Result<Response> {
        self.exchange(0)
    }

    /// Sends `padding` bytes with the request, and gets as many back with the response.
    pub fn exchange(&mut self, padding: usize) -> io::Result<Response> {
        self.request("/", padding)?;
        self.response(padding)
    }

    /// Sends a request without reading the response. The path `/after/N` delays the response by N seconds, and `/reset`
    /// makes the responder reset the connection.
    pub fn request(&mut self, path: &str, padding: usize) -> io::Result<()> {
        let head = format!("POST {path} HTTP/1.1\r\nContent-Length: {padding}\r\n\r\n");
        let head = if self.protocol == Protocol::Udp { "?" } else { &head };
        self.socket().write_all(&[head.as_bytes(), &vec![b' '; padding]].concat())
    }

    /// Reads the response to a [`request`](Self::request).
    pub fn response(&mut self, padding: usize) -> io::Result<Response> {
        let mut line = String::new();
        let mut next_line = |line: &mut String| {
            line.clear();
            if self.reader.read_line(line)? == 0 {
                Err(io::Error::from(io::ErrorKind::UnexpectedEof))
            } else {
                Ok(())
            }
        };
        while self.protocol != Protocol::Udp && line != "\r\n" {
            next_line(&mut line)?;
        }
        next_line(&mut line)?;
        self.reader.read_exact(&mut vec![0; padding])?;
        line.parse()
    }
}
