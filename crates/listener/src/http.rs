//! Serves one HTTP/1 request on a connection, and closes it.

use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

const HEADER_BYTES: usize = 32 << 10;

/// Reads one request, and sends the response that `respond` returns for its path.
pub async fn serve_request<F: Future<Output = hyper::http::Result<Response<String>>>>(
    stream: TcpStream,
    respond: impl Fn(&str) -> F,
) {
    let service = service_fn(|request| respond(request.uri().path()));
    _ = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
