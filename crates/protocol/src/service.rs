//! The server side of the gRPC service that [`wire`](crate::wire) describes.

use std::{convert::Infallible, sync::Arc};

use tonic::{
    Request, Response, Status, Streaming,
    body::Body,
    codegen::{BoxStream, http},
    server::Grpc,
};
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::wire::{CALL_PATH, Chunk, WATCH_PATH, WatchRequest};

pub type ChunkResponse = Response<BoxStream<Chunk>>;

/// Implemented by the server of a standalone cluster, and by the agent on a Swarm manager.
#[tonic::async_trait]
pub trait ControlService: Send + Sync + 'static {
    async fn call(&self, request: Request<Streaming<Chunk>>) -> tonic::Result<ChunkResponse>;
    async fn watch(&self, request: Request<WatchRequest>) -> tonic::Result<ChunkResponse>;
}

/// Passes an HTTP/2 request to the method that its path names. Larger gRPC messages than `max_bytes` are refused.
pub(crate) async fn route(
    service: Arc<dyn ControlService>,
    max_bytes: usize,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    Ok(match request.uri().path() {
        CALL_PATH => {
            let call = service_fn(move |request| {
                let service = service.clone();
                async move { service.call(request).await }
            });
            let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(max_bytes);
            grpc.streaming(call, request).await
        }
        WATCH_PATH => {
            let watch = service_fn(move |request| {
                let service = service.clone();
                async move { service.watch(request).await }
            });
            let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(max_bytes);
            grpc.server_streaming(watch, request).await
        }
        _ => Status::unimplemented("").into_http(),
    })
}
