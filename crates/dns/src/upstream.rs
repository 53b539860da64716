//! Sends one query to the host's resolvers. It is sent from the host's network namespace, so a resolver on loopback
//! works.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use selvedge_model::{Family, unspecified};
use tokio::{
    net::{TcpStream, UdpSocket},
    task::JoinSet,
    time::{Instant, timeout, timeout_at},
};

use crate::wire::{self, read_frame, write_frame};

/// After this long without a response, the next resolver is queried too.
const NEXT_RESOLVER_DELAY: Duration = Duration::from_millis(400);
/// A client's own retry only joins the query in flight, so this server has to retransmit lost datagrams itself.
const RETRANSMIT_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the first final answer, or else the last error that a resolver sent. The caller sets the deadline.
pub async fn ask(resolvers: &[SocketAddr], question: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
    let question = Arc::<[u8]>::from(question);
    let mut resolvers = resolvers.iter();
    let mut asked = JoinSet::new();
    let mut failure = None;
    loop {
        if let Some(&resolver) = resolvers.next() {
            asked.spawn(ask_one(resolver, question.clone(), over_tcp));
        }
        match timeout(NEXT_RESOLVER_DELAY, asked.join_next()).await {
            Ok(None) => return failure,
            Ok(Some(Ok(Ok(answer)))) if is_final(&answer) => return Some(answer),
            Ok(Some(Ok(Ok(answer)))) => failure = Some(answer),
            Ok(Some(_)) | Err(_) => {}
        }
    }
}

/// Whether the response code is NOERROR or NXDOMAIN, as opposed to a failure of this resolver.
fn is_final(answer: &[u8]) -> bool {
    answer.get(3).is_some_and(|flags| [0, 3].contains(&(flags & 0xf)))
}

/// Whether `answer` is a response with the query's id, name, type and class. An error or a truncated response may
/// omit the last three, and is never cached.
fn is_response_to(question: &[u8], answer: &[u8]) -> bool {
    let is_response =
        answer.len() >= wire::HEADER_BYTES && answer[..2] == question[..2] && answer[2] & 0x80 != 0;
    is_response
        && match wire::question(question).zip(wire::question(answer)) {
            Some((asked, echoed)) => {
                let [asked, echoed] =
                    [&question[asked], &answer[echoed]].map(|part| part.split_at(part.len() - 4));
                asked.0.eq_ignore_ascii_case(echoed.0) && asked.1 == echoed.1
            }
            None => !is_final(answer) || answer[2] & 0x02 != 0,
        }
}

/// Each query uses its own source port, which a spoofer would have to guess.
async fn ask_one(resolver: SocketAddr, question: Arc<[u8]>, over_tcp: bool) -> io::Result<Vec<u8>> {
    if over_tcp {
        return ask_over_tcp(TcpStream::connect(resolver).await?, &question).await;
    }
    let socket = UdpSocket::bind((unspecified(Family::of(resolver.ip())), 0)).await?;
    socket.connect(resolver).await?;
    ask_over_udp(socket, &question).await
}

pub async fn ask_over_tcp(mut stream: TcpStream, question: &[u8]) -> io::Result<Vec<u8>> {
    write_frame(&mut stream, question).await?;
    let answer = read_frame(&mut stream).await?;
    if is_response_to(question, &answer) { Ok(answer) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// `socket` is connected to the resolver.
pub async fn ask_over_udp(socket: UdpSocket, question: &[u8]) -> io::Result<Vec<u8>> {
    let mut answer = Vec::with_capacity(u16::MAX.into());
    loop {
        socket.send(question).await?;
        let again = Instant::now() + RETRANSMIT_INTERVAL;
        while let Ok(received) = timeout_at(again, socket.recv_buf(&mut answer)).await {
            received?;
            if is_response_to(question, &answer) {
                return Ok(answer);
            }
            answer.clear();
        }
    }
}
