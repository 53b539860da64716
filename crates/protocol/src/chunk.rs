//! Splits a message into chunks of bounded size, and reassembles it.

use std::time::Duration;

use bytes::Bytes;
use tokio_stream::{Stream, StreamExt};

use crate::{service::ChunkResponse, wire::Chunk};

pub const CHUNK_BYTES: usize = 256 << 10;

/// The chunks share the message's memory.
pub fn split(mut message: Bytes) -> impl Iterator<Item = Chunk> {
    (0..message.len().div_ceil(CHUNK_BYTES).max(1)).map(move |_| {
        let data = message.split_to(message.len().min(CHUNK_BYTES));
        Chunk { data, last: message.is_empty() }
    })
}

/// Reads the next message from a stream. If the stream ends in the middle of a message, that is an error.
pub async fn receive(
    chunks: &mut (impl Stream<Item = tonic::Result<Chunk>> + Unpin),
    limit: usize,
) -> tonic::Result<Bytes> {
    let too_large =
        || tonic::Status::resource_exhausted(format!("the message is over the limit of {limit} bytes"));
    let mut message = Vec::new();
    loop {
        let Chunk { data, last } = match chunks.next().await {
            None => return Err(tonic::Status::aborted("the stream ended")),
            // The listener refuses a single chunk that is too large, before buffering it.
            Some(Err(status)) if status.code() == tonic::Code::OutOfRange => return Err(too_large()),
            Some(chunk) => chunk?,
        };
        if message.len() + data.len() > limit {
            return Err(too_large());
        }
        message.extend_from_slice(&data);
        if last {
            return Ok(message.into());
        }
    }
}

/// Reads the request of a call, within a limit on its size and on the time that it takes to arrive.
pub async fn request(
    request: tonic::Request<tonic::Streaming<Chunk>>,
    (bytes, time): (usize, Duration),
) -> tonic::Result<Bytes> {
    let received = tokio::time::timeout(time, receive(&mut request.into_inner(), bytes)).await;
    received.map_err(|_| tonic::Status::deadline_exceeded("the request took too long to arrive"))?
}

pub fn reply(message: Vec<u8>) -> ChunkResponse {
    reply_holding(message, ())
}

/// Like [`reply`], but keeps `guard` until the client has read the reply or has disconnected.
pub fn reply_holding(message: Vec<u8>, guard: impl Send + 'static) -> ChunkResponse {
    let chunks = split(message.into()).map(move |chunk| {
        let _held = &guard;
        Ok(chunk)
    });
    tonic::Response::new(Box::pin(tokio_stream::iter(chunks)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_chunk_says_so_at_every_boundary() {
        for (len, count) in [(0, 1), (CHUNK_BYTES, 1), (CHUNK_BYTES + 1, 2), (3 * CHUNK_BYTES, 3)] {
            let chunks: Vec<_> = split(vec![7; len].into()).collect();
            assert_eq!(chunks.iter().position(|chunk| chunk.last), Some(count - 1));
            assert_eq!(chunks.len(), count);
            assert_eq!(chunks.iter().map(|chunk| chunk.data.len()).sum::<usize>(), len);
        }
    }
}
