//! Calls whichever member of etcd answers, and waits for that, as the rest of the store does for its disk.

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
    wire::{Compare, KeyValue, News, Operation, Outcome, Range, Transaction, Watch},
};
use crate::mutex::lock;

/// How long one member gets, and how long all get together.
const ATTEMPT: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(7);
const PAUSE: Duration = Duration::from_millis(100);
/// A watch can hang without a word.
const POLL: Duration = Duration::from_secs(1);

pub struct Client {
    runtime: Handle,
    members: Arc<Members>,
}

struct Members {
    all: Vec<(String, Channel)>,
    /// Counts failures. The member in use follows from it.
    turn: AtomicUsize,
    news: (Mutex<bool>, Condvar),
    /// Since when no member has answered, and why the last did not.
    silence: Mutex<Option<(Instant, String)>>,
}

impl Client {
    /// It has news of the keys that begin with `watched`, which ends in a slash.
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
            // etcd hangs up on a client that pings more often than every 5 seconds.
            let endpoint = endpoint
                .with_context(|| format!("{host:?} is not a host and a port"))?
                .connect_timeout(ATTEMPT)
                .http2_keep_alive_interval(Duration::from_secs(10))
                .keep_alive_timeout(Duration::from_secs(5));
            let endpoint = tls.clone().into_iter().try_fold(endpoint, Endpoint::tls_config);
            Ok((host.clone(), endpoint.context("the certificates for etcd are not usable")?.connect_lazy()))
        };
        let all = match etcd.endpoints.iter().map(channel).collect() {
            Ok(all) => all,
            Err(error) => {
                // Dropping it within the server's own runtime would panic.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let members = Arc::new(Members {
            all,
            turn: AtomicUsize::new(0),
            news: Default::default(),
            silence: Mutex::default(),
        });
        let client = Self { runtime: runtime.handle().clone(), members: members.clone() };
        thread::Builder::new().name("etcd".into()).spawn(move || runtime.block_on(members.watch(watched)))?;
        Ok(client)
    }

    /// Returns whether the `conditions` held, and what was read. It may be carried out more than once.
    pub fn transact(
        &self,
        conditions: Vec<Compare>,
        then: Vec<Operation>,
        otherwise: Vec<Operation>,
    ) -> Result<(bool, Vec<KeyValue>)> {
        let (members, (reply, answer)) = (self.members.clone(), mpsc::channel());
        self.runtime.spawn(async move {
            reply.send(members.transact(Transaction { conditions, then, otherwise }).await)
        });
        let Outcome { succeeded, results } = answer.recv()??;
        Ok((
            succeeded,
            results.into_iter().filter_map(|result| result.range).flat_map(|found| found.pairs).collect(),
        ))
    }

    pub fn silence(&self) -> Option<(Instant, String)> {
        lock(&self.members.silence).clone()
    }

    pub fn await_news(&self) {
        let (has_news, bell) = &self.members.news;
        if let Ok((mut has_news, _)) = bell.wait_timeout_while(lock(has_news), POLL, |has_news| !*has_news) {
            *has_news = false;
        }
    }
}

impl Members {
    async fn member(&self, turn: usize) -> tonic::Result<Grpc<Channel>> {
        let mut grpc =
            Grpc::new(self.all[turn % self.all.len()].1.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    async fn transact(&self, transaction: Transaction) -> Result<Outcome> {
        let start = Instant::now();
        loop {
            let (turn, began) = (self.turn.load(Relaxed), Instant::now());
            let call = async {
                let path = PathAndQuery::from_static("/etcdserverpb.KV/Txn");
                self.member(turn)
                    .await?
                    .unary(with_leader(transaction.clone()), path, ProstCodec::default())
                    .await
            };
            let status = match timeout(ATTEMPT, call).await {
                Ok(Ok(outcome)) => {
                    *lock(&self.silence) = None;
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
            let why = causes.last().map_or_else(|| status.message().into(), ToString::to_string);
            let why = format!("etcd at {}: {why}", self.all[turn % self.all.len()].0);
            if is_final.contains(&status.code()) {
                bail!(why);
            }
            lock(&self.silence).get_or_insert((began, String::new())).1 = why.clone();
            ensure!(start.elapsed() < PATIENCE, why);
            _ = self.turn.compare_exchange(turn, turn + 1, Relaxed, Relaxed);
            sleep(PAUSE).await;
        }
    }

    /// It starts from the present each time, since whoever hears the news reads from where they were.
    async fn watch(&self, prefix: String) {
        loop {
            let turn = self.turn.load(Relaxed);
            let follow = async {
                let create = Range {
                    end: format!("{}0", prefix.trim_end_matches('/')),
                    key: prefix.clone(),
                    limit: 0,
                };
                let requests =
                    with_leader(tokio_stream::once(Watch { create }).chain(tokio_stream::pending()));
                let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
                let mut news = self
                    .member(turn)
                    .await?
                    .streaming(requests, path, ProstCodec::<_, News>::default())
                    .await?
                    .into_inner();
                while news.message().await?.is_some() {
                    *lock(&self.news.0) = true;
                    self.news.1.notify_one();
                }
                tonic::Result::Ok(())
            };
            let is_left = async {
                while self.turn.load(Relaxed) == turn {
                    sleep(POLL).await;
                }
            };
            tokio::select! {
                result = follow => tracing::debug!("the watch on etcd ended: {:?}", result.err().map(|status: Status| status.code())),
                () = is_left => {}
            }
            sleep(2 * PAUSE).await;
        }
    }
}

/// A member that has none then says so, instead of waiting for one.
fn with_leader<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", tonic::metadata::MetadataValue::from_static("true"));
    request
}
