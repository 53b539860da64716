//! Serves `GET /metrics`.

use std::{io::ErrorKind, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use hyper::{Response, StatusCode};
use selvedge_listener::{
    Handlers,
    bind::{self, Sharing},
    http,
};
use tokio::{net::TcpListener, sync::Mutex, task::spawn_blocking, time::sleep};

const CONNECTIONS: usize = 16;
const DEADLINE: Duration = Duration::from_secs(10);
const BIND_RETRY: Duration = Duration::from_secs(1);

/// Binds the port at once, and serves it in a task of the caller's runtime. `render` may block.
///
/// If root or this process's user has the port, the configuration is wrong, and this returns an error. Other users
/// must not be able to keep a daemon from starting, so if one of them has the port, this logs an error and retries.
pub fn serve(
    address: SocketAddr,
    sharing: Sharing,
    render: impl Fn() -> Result<String> + Send + Sync + 'static,
) -> Result<()> {
    let listen = move || TcpListener::from_std(bind::tcp(address, sharing)?);
    let cannot = format!("cannot serve metrics at {address}");
    let mut listener = match listen() {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            if bind::trusted_user_listens_on(address.port()) {
                bail!("{cannot}: another process listens on that port; give each its own --metrics-address");
            }
            tracing::error!("{cannot} until another user's process frees that port; `ss -tanp` names it");
            None
        }
        result => Some(result.context(cannot)?),
    };
    tokio::spawn(async move {
        loop {
            match listener {
                Some(listener) => return serve_scrapes(&listener, render).await,
                None => sleep(BIND_RETRY).await,
            }
            listener = listen().ok();
        }
    });
    Ok(())
}

async fn serve_scrapes(listener: &TcpListener, render: impl Fn() -> Result<String> + Send + Sync + 'static) {
    let render = Arc::new(Mutex::new(render));
    let respond = move |path: &str| {
        let is_found = path == "/metrics";
        let render = render.clone();
        async move {
            let (status, body) = if is_found {
                // One page is rendered at a time. The blocking task owns the lock, so a client that disconnects
                // does not let a second render start early.
                let guard = render.lock_owned().await;
                let page = spawn_blocking(move || {
                    let render = &*guard;
                    render()
                });
                match page.await {
                    Ok(Ok(page)) => (StatusCode::OK, page),
                    Ok(Err(error)) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
                    Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "the process is shutting down\n".into()),
                }
            } else {
                (StatusCode::NOT_FOUND, "there is only /metrics\n".into())
            };
            Response::builder().status(status).header("Content-Type", prometheus::TEXT_FORMAT).body(body)
        }
    };
    Handlers::new(CONNECTIONS, DEADLINE)
        .serve(listener, |stream, _| http::serve_request(stream, respond.clone()))
        .await;
}
