//! A blocking etcd client that fails over between members. It blocks like the file store does on its disk.

use std::{
    path::Path,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::{
    runtime::{Builder, Handle},
    time::{sleep, timeout},
};
use tokio_stream::StreamExt;
use tonic::{
    Code, Request, Status,
    client::Grpc,
    codegen::http::uri::PathAndQuery,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;

use super::{
    location::Etcd,
    wire::{Compare, KeyValue, Operation, Outcome, Range, Transaction, Watch, WatchResponse},
};
use crate::mutex::lock;

/// The timeout for one request to one member.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout for a request, over all members and retries.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(7);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The log is also polled at this interval, because a watch can hang silently.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Client {
    runtime: Handle,
    members: Arc<Members>,
}

struct Members {
    all: Vec<(String, Channel)>,
    /// Counts failovers. The member in use is this number modulo the number of members.
    failovers: AtomicUsize,
    changes: (Mutex<bool>, Condvar),
    /// Since when no member has responded, and the last error.
    outage: Mutex<Option<(Instant, String)>>,
}

impl Client {
    /// Starts a client that watches the keys with the prefix `watched`, which must end in a slash.
    pub fn start(etcd: &Etcd, watched: String) -> Result<Self> {
        let read = |path: &Path| {
            selvedge_files::read_at_most(path, 16 << 20)?
                .with_context(|| format!("there is no file {}", path.display()))
        };
        let mut tls = None;
        if let Some(authority) = &etcd.authority {
            let config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(authority)?));
            tls = Some(match &etcd.identity {
                Some((certificate, key)) => {
                    config.identity(Identity::from_pem(read(certificate)?, read(key)?))
                }
                None => config,
            });
        }
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let channel = |host: &String| -> Result<_> {
            let _runtime = runtime.enter();
            let endpoint =
                Endpoint::from_shared(format!("{}://{host}", if tls.is_some() { "https" } else { "http" }));
            // etcd disconnects a client that pings more often than every 5 seconds.
            let endpoint = endpoint
                .with_context(|| format!("{host:?} is not a host and a port"))?
                .connect_timeout(ATTEMPT_TIMEOUT)
                .http2_keep_alive_interval(Duration::from_secs(10))
                .keep_alive_timeout(Duration::from_secs(5));
            let endpoint = tls.clone().into_iter().try_fold(endpoint, Endpoint::tls_config);
            Ok((host.clone(), endpoint.context("the certificates for etcd are not usable")?.connect_lazy()))
        };
        let all = match etcd.endpoints.iter().map(channel).collect() {
            Ok(all) => all,
            Err(error) => {
                // Dropping a runtime inside the server's own runtime would panic.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let members = Arc::new(Members {
            all,
            failovers: AtomicUsize::new(0),
            changes: Default::default(),
            outage: Mutex::default(),
        });
        let client = Self { runtime: runtime.handle().clone(), members: members.clone() };
        thread::Builder::new().name("etcd".into()).spawn(move || runtime.block_on(members.watch(watched)))?;
        Ok(client)
    }

    /// Runs a transaction. Returns whether the `conditions` held, and the keys that it read. A retry may execute it
    /// more than once.
    pub fn transact(
        &self,
        conditions: Vec<Compare>,
        then: Vec<Operation>,
        otherwise: Vec<Operation>,
    ) -> Result<(bool, Vec<KeyValue>)> {
        let members = self.members.clone();
        let (reply, response) = mpsc::channel();
        self.runtime.spawn(async move {
            reply.send(members.transact(Transaction { conditions, then, otherwise }).await)
        });
        let Outcome { succeeded, results } = response.recv()??;
        Ok((
            succeeded,
            results.into_iter().filter_map(|result| result.range).flat_map(|found| found.pairs).collect(),
        ))
    }

    pub fn outage(&self) -> Option<(Instant, String)> {
        lock(&self.members.outage).clone()
    }

    pub fn wait_for_change(&self) {
        let (has_changed, condvar) = &self.members.changes;
        if let Ok((mut has_changed, _)) =
            condvar.wait_timeout_while(lock(has_changed), POLL_INTERVAL, |has_changed| !*has_changed)
        {
            *has_changed = false;
        }
    }
}

impl Members {
    async fn member(&self, failovers: usize) -> tonic::Result<Grpc<Channel>> {
        let mut grpc =
            Grpc::new(self.all[failovers % self.all.len()].1.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    async fn transact(&self, transaction: Transaction) -> Result<Outcome> {
        let start = Instant::now();
        loop {
            let failovers = self.failovers.load(Relaxed);
            let began = Instant::now();
            let call = async {
                let path = PathAndQuery::from_static("/etcdserverpb.KV/Txn");
                self.member(failovers)
                    .await?
                    .unary(with_leader(transaction.clone()), path, ProstCodec::default())
                    .await
            };
            let status = match timeout(ATTEMPT_TIMEOUT, call).await {
                Ok(Ok(outcome)) => {
                    *lock(&self.outage) = None;
                    return Ok(outcome.into_inner());
                }
                Ok(Err(status)) => status,
                Err(_) => Status::deadline_exceeded("it does not answer"),
            };
            let is_final = [
                Code::InvalidArgument,
                Code::PermissionDenied,
                Code::Unauthenticated,
                Code::ResourceExhausted,
            ];
            let causes = std::iter::successors(std::error::Error::source(&status), |error| error.source());
            let reason = causes.last().map_or_else(|| status.message().into(), ToString::to_string);
            let reason = format!("etcd at {}: {reason}", self.all[failovers % self.all.len()].0);
            if is_final.contains(&status.code()) {
                bail!(reason);
            }
            lock(&self.outage).get_or_insert((began, String::new())).1 = reason.clone();
            ensure!(start.elapsed() < TOTAL_TIMEOUT, reason);
            _ = self.failovers.compare_exchange(failovers, failovers + 1, Relaxed, Relaxed);
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Signals every change under `prefix`. Each watch starts at the current revision, because the reader continues
    /// from its own position in the log anyway.
    async fn watch(&self, prefix: String) {
        loop {
            let failovers = self.failovers.load(Relaxed);
            let follow = async {
                let create = Range {
                    end: format!("{}0", prefix.trim_end_matches('/')),
                    key: prefix.clone(),
                    limit: 0,
                };
                let requests =
                    with_leader(tokio_stream::once(Watch { create }).chain(tokio_stream::pending()));
                let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
                let mut changes = self
                    .member(failovers)
                    .await?
                    .streaming(requests, path, ProstCodec::<_, WatchResponse>::default())
                    .await?
                    .into_inner();
                while changes.message().await?.is_some() {
                    *lock(&self.changes.0) = true;
                    self.changes.1.notify_one();
                }
                tonic::Result::Ok(())
            };
            let failed_over = async {
                while self.failovers.load(Relaxed) == failovers {
                    sleep(POLL_INTERVAL).await;
                }
            };
            tokio::select! {
                result = follow => tracing::debug!("the watch on etcd ended: {:?}", result.err().map(|status: Status| status.code())),
                () = failed_over => {}
            }
            sleep(2 * RETRY_INTERVAL).await;
        }
    }
}

/// Requires a leader, so that a member without one fails the request at once instead of waiting for an election.
fn with_leader<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", tonic::metadata::MetadataValue::from_static("true"));
    request
}
