//! A blocking etcd client that fails over between members. It blocks like the file store does on its disk.

use std::{
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use prost::Message;
use tokio::{
    runtime::{Builder, Handle},
    time::{sleep, timeout},
};
use tokio_stream::StreamExt;
use tonic::{Code, Request, Status, client::Grpc, codegen::http::uri::PathAndQuery, transport::Channel};
use tonic_prost::ProstCodec;

use super::{
    channels::{Channels, TlsFiles},
    location::Etcd,
    wire::{Compare, KeyValue, Operation, Outcome, Range, Transaction, Watch, WatchResponse},
};
use crate::mutex::lock;

/// How long one member may take to begin its response. The rest can take any time while it keeps arriving.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// A large request gets as much longer as it takes to send at this rate.
const SLOWEST_BYTES_PER_SECOND: f64 = 125_000.0;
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
    etcd: Etcd,
    channels: Mutex<Channels>,
    /// Counts failovers. The member in use is this number modulo the number of members.
    failovers: AtomicUsize,
    changes: (Mutex<bool>, Condvar),
    /// Since when no member has responded, and the last error.
    outage: Mutex<Option<(Instant, String)>>,
}

impl Client {
    /// Starts a client that watches the keys with the prefix `watched`, which must end in a slash.
    pub fn start(etcd: &Etcd, watched: String) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let channels = {
            let _runtime = runtime.enter();
            TlsFiles::read(etcd).and_then(|files| Channels::open(etcd, files))
        };
        let channels = match channels {
            Ok(channels) => channels,
            Err(error) => {
                // Dropping a runtime inside the server's own runtime would panic.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let members = Arc::new(Members {
            etcd: etcd.clone(),
            channels: Mutex::new(channels),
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
        let channel = lock(&self.channels).all[failovers % self.etcd.endpoints.len()].clone();
        let mut grpc = Grpc::new(channel).max_decoding_message_size(usize::MAX);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    async fn transact(&self, transaction: Transaction) -> Result<Outcome> {
        let start = Instant::now();
        loop {
            let failovers = self.failovers.load(Relaxed);
            let began = Instant::now();
            let status = match self.attempt(failovers, &transaction).await {
                Ok(outcome) => {
                    *lock(&self.outage) = None;
                    return Ok(outcome);
                }
                Err(status) => status,
            };
            let is_final = [
                Code::InvalidArgument,
                Code::PermissionDenied,
                Code::Unauthenticated,
                Code::ResourceExhausted,
            ];
            let causes = std::iter::successors(std::error::Error::source(&status), |error| error.source());
            let reason = causes.last().map_or_else(|| status.message().into(), ToString::to_string);
            let reason =
                format!("etcd at {}: {reason}", self.etcd.endpoints[failovers % self.etcd.endpoints.len()]);
            if reason.contains("database space exceeded") {
                bail!(
                    "{reason}; run `etcdctl compact REVISION`, `etcdctl defrag` and `etcdctl alarm disarm`"
                );
            }
            if is_final.contains(&status.code()) {
                bail!(reason);
            }
            lock(&self.outage).get_or_insert((began, String::new())).1 = reason.clone();
            ensure!(start.elapsed() < TOTAL_TIMEOUT, reason);
            self.reload_certificates();
            _ = self.failovers.compare_exchange(failovers, failovers + 1, Relaxed, Relaxed);
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn attempt(&self, failovers: usize, transaction: &Transaction) -> tonic::Result<Outcome> {
        let sending = Duration::from_secs_f64(transaction.encoded_len() as f64 / SLOWEST_BYTES_PER_SECOND);
        // As a stream, the call returns when the response begins.
        let call = async {
            let path = PathAndQuery::from_static("/etcdserverpb.KV/Txn");
            let mut grpc = self.member(failovers).await?;
            grpc.server_streaming(with_leader(transaction.clone()), path, ProstCodec::default()).await
        };
        let begun = timeout(ATTEMPT_TIMEOUT + sending, call).await;
        let mut response = begun.map_err(|_| Status::deadline_exceeded("it does not answer"))??.into_inner();
        let outcome = response.message().await?;
        response.trailers().await?;
        outcome.ok_or_else(|| Status::internal("its response is empty"))
    }

    /// A certificate is checked only when a connection opens, so a renewed one is not needed before a request fails.
    /// Files that are being replaced, or do not fit together yet, leave the old ones in use.
    fn reload_certificates(&self) {
        let mut channels = lock(&self.channels);
        if let Ok(files) = TlsFiles::read(&self.etcd)
            && files != channels.files
            && let Ok(renewed) = Channels::open(&self.etcd, files)
        {
            tracing::info!("the certificates for etcd have changed, and were read again");
            *channels = renewed;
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
