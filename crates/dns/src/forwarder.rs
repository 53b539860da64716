//! Resolves names outside the cluster: from the cache, by joining an identical query in flight, or from upstream.
//!
//! An upstream query holds sockets for up to [`DEADLINE`]. Clients share the sockets fairly, so a client whose
//! lookups hang delays only itself.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query},
    rr::rdata::opt::EdnsCode,
};
use selvedge_listener::{Slots, descriptors};
use tokio::{sync::watch, time::timeout};

use crate::{answer::MAX_DATAGRAM_BYTES, cache::Cache, resolv_conf::MAX_RESOLVERS, upstream, wire};

/// Less than the 5 seconds after which a client's resolver gives up on this server.
pub const DEADLINE: Duration = Duration::from_secs(4);
const CACHE_BYTES: usize = 8 << 20;

pub struct Forwarder {
    slots: Slots<IpAddr>,
    state: Mutex<State>,
}

struct State {
    cache: Cache<Key>,
    /// The queries in flight. Each channel gets one value, the outcome. If it closes without one, the query was
    /// abandoned.
    in_flight: HashMap<Key, watch::Receiver<Option<Outcome>>>,
}

/// None if no resolver answered.
type Outcome = Option<Vec<u8>>;

/// Everything that an answer depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    /// The query as it is sent upstream, but with an id of zero.
    question: Vec<u8>,
    over_tcp: bool,
    resolvers: Vec<SocketAddr>,
}

/// Removes a query from the table of queries in flight when dropped, whether or not it completed.
struct InFlight<'a> {
    forwarder: &'a Forwarder,
    key: &'a Key,
    outcome: watch::Sender<Option<Outcome>>,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.forwarder.state().in_flight.remove(self.key);
    }
}

impl Forwarder {
    pub fn new() -> Self {
        let sockets = descriptors::budget(20, 1024 * MAX_RESOLVERS);
        let state = State { cache: Cache::new(CACHE_BYTES), in_flight: HashMap::new() };
        Self { slots: Slots::new(sockets / MAX_RESOLVERS), state: state.into() }
    }

    /// `request` is the parsed `question`. Returns None if no resolver answers in time.
    pub async fn forward(
        &self,
        client: IpAddr,
        question: &[u8],
        request: &Message,
        over_tcp: bool,
        resolvers: Vec<SocketAddr>,
    ) -> Outcome {
        let Some(shared) = normalized(request) else {
            let ask = async {
                loop {
                    let slot = self.slots.acquire(client).await;
                    if let Some(outcome) = slot.run(upstream::ask(&resolvers, question, over_tcp)).await {
                        return outcome;
                    }
                }
            };
            return timeout(DEADLINE, ask).await.ok()?;
        };
        let key = Key { question: shared, over_tcp, resolvers };
        let mut answer = timeout(DEADLINE, self.resolve(client, &key)).await.ok()??;
        // The client expects its own id, and its own mix of upper and lower case.
        answer[..2].copy_from_slice(&question[..2]);
        if let Some(place) =
            wire::question(question).filter(|place| wire::question(&answer).as_ref() == Some(place))
        {
            answer[place.clone()].copy_from_slice(&question[place]);
        }
        Some(answer)
    }

    /// A query is registered as in flight only once it has a slot, so no client joins a query that waits in another
    /// client's queue.
    async fn resolve(&self, client: IpAddr, key: &Key) -> Outcome {
        let mut slot = None;
        loop {
            let joined = {
                let mut state = self.state();
                if let Some(answer) = state.cache.get(key, Instant::now()) {
                    return Some(answer);
                }
                state.in_flight.get(key).cloned()
            };
            // The server has one thread, so no identical query can start between the lookup above and
            // `query_upstream`.
            let outcome = match (joined, slot.take()) {
                (Some(mut flight), unused) => {
                    drop(unused);
                    flight.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone())
                }
                (None, None) => {
                    slot = Some(self.slots.acquire(client).await);
                    None
                }
                (None, Some(slot)) => slot.run(self.query_upstream(client, key)).await,
            };
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    async fn query_upstream(&self, client: IpAddr, key: &Key) -> Outcome {
        let flight = InFlight { forwarder: self, key, outcome: watch::Sender::new(None) };
        self.state().in_flight.insert(key.clone(), flight.outcome.subscribe());
        // The answer goes to other clients too, so the id is random and not one that this client chose.
        let mut question = key.question.clone();
        question[..2].copy_from_slice(&Message::query().metadata.id.to_be_bytes());
        let outcome = upstream::ask(&key.resolvers, &question, key.over_tcp).await;
        if let Some(answer) = &outcome {
            self.state().cache.insert(key.clone(), client, answer, Instant::now());
        }
        flight.outcome.send_replace(Some(outcome.clone()));
        outcome
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }
}

/// Reduces the request to what can change its answer: the name in lower case, the type, the flags and the size.
///
/// Returns None if the answer is specific to this client, as with a signature or a client subnet option. Such a
/// query is forwarded unchanged.
fn normalized(request: &Message) -> Option<Vec<u8>> {
    let mut options = request.edns.iter().flat_map(|edns| &edns.options().options);
    let is_hop_by_hop =
        |code: &EdnsCode| matches!(code, EdnsCode::Cookie | EdnsCode::Keepalive | EdnsCode::Padding);
    let has_records = request.signature.is_some() || request.all_sections().next().is_some();
    if has_records || !options.all(|(code, _)| is_hop_by_hop(code)) {
        return None;
    }
    let mut message = Message::new(0, MessageType::Query, OpCode::Query);
    let query = request.queries.first()?;
    message.metadata.recursion_desired = request.metadata.recursion_desired;
    message.metadata.checking_disabled = request.metadata.checking_disabled;
    message.metadata.authentic_data = request.metadata.authentic_data;
    message.add_query(Query::query(query.name().to_lowercase(), query.query_type()));
    if let Some(offered) = &request.edns {
        let mut edns = Edns::new();
        edns.set_max_payload(offered.max_payload().min(MAX_DATAGRAM_BYTES));
        edns.set_dnssec_ok(offered.flags().dnssec_ok);
        message.set_edns(edns);
    }
    message.to_vec().ok()
}
