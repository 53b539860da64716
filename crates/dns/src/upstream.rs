//! Sends one question to the host's resolvers. They are asked from the host's own namespace, so one on loopback will do.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use selvedge_model::{Family, unspecified};
use tokio::{
    net::{TcpStream, UdpSocket},
    task::JoinSet,
    time::{Instant, timeout, timeout_at},
};

use crate::wire::{self, read_frame, write_frame};

/// After this long the next resolver is asked too.
const HEAD_START: Duration = Duration::from_millis(400);
/// A client's own retry joins the question that is in flight, so a lost datagram has to be sent again from here.
const RETRANSMISSION: Duration = Duration::from_secs(1);

/// Returns the first final answer, or else the last error that a resolver sent. The caller sets the deadline.
pub async fn ask(resolvers: &[SocketAddr], question: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
    let (question, mut resolvers) = (Arc::<[u8]>::from(question), resolvers.iter());
    let (mut asked, mut failure) = (JoinSet::new(), None);
    loop {
        if let Some(&resolver) = resolvers.next() {
            asked.spawn(ask_one(resolver, question.clone(), over_tcp));
        }
        match timeout(HEAD_START, asked.join_next()).await {
            Ok(None) => return failure,
            Ok(Some(Ok(Ok(answer)))) if is_final(&answer) => return Some(answer),
            Ok(Some(Ok(Ok(answer)))) => failure = Some(answer),
            Ok(Some(_)) | Err(_) => {}
        }
    }
}

/// Whether it says that the name exists or does not, and not that this resolver cannot tell.
fn is_final(answer: &[u8]) -> bool {
    answer.get(3).is_some_and(|flags| [0, 3].contains(&(flags & 0xf)))
}

/// Whether it is a response with the question's id, name, type and class. An error or a truncated answer may omit the
/// last three, and is never cached.
fn is_answer_to(question: &[u8], answer: &[u8]) -> bool {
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

/// Each question has a port of its own, which a forger would have to guess.
async fn ask_one(resolver: SocketAddr, question: Arc<[u8]>, over_tcp: bool) -> io::Result<Vec<u8>> {
    if over_tcp {
        let mut stream = TcpStream::connect(resolver).await?;
        write_frame(&mut stream, &question).await?;
        let answer = read_frame(&mut stream).await?;
        return if is_answer_to(&question, &answer) {
            Ok(answer)
        } else {
            Err(io::ErrorKind::InvalidData.into())
        };
    }
    let socket = UdpSocket::bind((unspecified(Family::of(resolver.ip())), 0)).await?;
    socket.connect(resolver).await?;
    let mut answer = Vec::with_capacity(u16::MAX.into());
    loop {
        socket.send(&question).await?;
        let again = Instant::now() + RETRANSMISSION;
        while let Ok(received) = timeout_at(again, socket.recv_buf(&mut answer)).await {
            received?;
            if is_answer_to(&question, &answer) {
                return Ok(answer);
            }
            answer.clear();
        }
    }
}
