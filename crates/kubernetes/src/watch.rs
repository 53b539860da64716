//! Lists one kind of object, and then watches it for changes.
//!
//! A watch whose connection was merely closed, as by a load balancer's idle timeout, is resumed immediately. Any other
//! failure is followed by a full list, because the API server may have been restored from a backup in the meantime. A
//! resumed watch would then miss every change up to the last resource version seen. A server that is only too busy is
//! asked for the same page or watch again when it says so, since a new list would add to its load.

use std::{
    convert::Infallible,
    error::Error,
    io,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::{AsyncBufReadExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use kube::{
    Client,
    core::{
        Request, Status,
        params::{ListParams, WatchParams},
    },
};
use selvedge_agent::Backoff;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::watch::Sender,
    task::yield_now,
    time::{sleep, timeout},
};

use crate::{
    cache::Cache,
    client::{call, error_message, retry_after, send, status_code},
    mirror::{Mirror, Mirrored, WatchError},
    objects::{self, Item, Name, Parsed},
};

const PAGE_SIZE: u32 = 500;
const PAGE_TIMEOUT: Duration = Duration::from_secs(90);
/// How long the server is asked to keep one watch open.
const WATCH_SECONDS: u32 = 290;
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// How many watches in a row may end within [`SHORTEST_WATCH`] before a full list. Whatever closed one connection may
/// also be closing the pooled connections that the next watches use.
const MAX_SHORT_WATCHES: u32 = 2;
const MIN_DELAY: Duration = Duration::from_millis(200);
const MAX_DELAY: Duration = Duration::from_secs(5);
/// The limit after a successful list. It is higher because lists are what is expensive for an overloaded server.
const MAX_DELAY_AFTER_LIST: Duration = Duration::from_secs(30);
/// The limit for an optional kind that the server does not have, or denies access to.
const MAX_DELAY_IF_DENIED: Duration = Duration::from_secs(300);

/// How often a page in the middle of a list is asked for, while the server is too busy.
const MAX_PAGE_ATTEMPTS: u32 = 10;
const TOO_MANY_REQUESTS: u16 = 429;
const UNAVAILABLE: u16 = 503;

/// How long requests must have failed for the error to count as lasting.
const LASTING: Duration = Duration::from_secs(30);
/// How long pods are still followed after the last policy is gone.
const LINGER: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Page<'a> {
    metadata: ListMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    resource_version: String,
    #[serde(default, rename = "continue")]
    continue_token: String,
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// Where objects come from, and where they go.
#[derive(Clone, Copy)]
pub struct Followed<'a> {
    pub client: &'a Client,
    pub mirror: &'a Sender<Mirror>,
    pub cache: &'a Cache,
}

pub async fn follow<K: Mirrored>(followed: Followed<'_>) -> Infallible {
    let Followed { client, mirror, cache } = followed;
    let (mut backoff, mut was_served) = (Backoff::new(MIN_DELAY, MAX_DELAY), false);
    let mut failing_since = None;
    loop {
        let started = Instant::now();
        let definition = mirror.borrow().policies.definition.clone();
        let mut saved = cache.begin_list();
        let (error, max_delay) = match list::<K>(client, "", |name, object| saved.add(name, object)).await {
            Ok((items, version)) => {
                cache.replace::<K>(saved);
                mirror.send_modify(|mirror| mirror.replace::<K>(items));
                (was_served, failing_since) = (true, None);
                let Err(error) = watch::<K>(followed, version).await;
                (error, MAX_DELAY_AFTER_LIST)
            }
            Err(error) => {
                drop(saved);
                (error, MAX_DELAY)
            }
        };
        let (code, reason) = (status_code(&error).unwrap_or(0), failure::<K>(&error));
        let can_do_without = K::IS_OPTIONAL && matches!(code, 403 | 404);
        // The server checks the permission first, so it also denies access to a kind that it does not have.
        let is_undefined = K::IS_CUSTOM && (code == 404 || code == 403 && lacks_api::<K>(client).await);
        backoff.max = if can_do_without || is_undefined { MAX_DELAY_IF_DENIED } else { max_delay };
        if started.elapsed() > MAX_DELAY_AFTER_LIST {
            backoff.reset();
        }
        let delay = backoff.next_delay_with_jitter();
        if can_do_without || is_undefined {
            cache.ensure_listed::<K>();
        }
        if is_undefined {
            if await_definition::<K>(followed, definition, delay).await {
                backoff.reset();
            }
            continue;
        }
        if can_do_without {
            // An API server denies every request for a moment while it starts, so a brief denial causes no warning.
            let is_lasting = code == 403 && (!was_served || delay > MAX_DELAY_AFTER_LIST);
            mirror.send_modify(|mirror| mirror.skip_optional::<K>(is_lasting.then_some(reason)));
        } else {
            let is_lasting =
                code == 403 || failing_since.get_or_insert_with(Instant::now).elapsed() > LASTING;
            // An agent that is refused must not serve: it may have been removed from the cluster.
            let is_away = !mirror.borrow().has_listed::<K>() && !matches!(code, 401 | 403);
            let cached = is_away.then(|| cache.load::<K>()).flatten();
            mirror.send_if_modified(|mirror| {
                cached.map(|items| mirror.replace::<K>(items)).is_some()
                    | mirror.set_watch_error::<K>(WatchError { reason, is_lasting })
            });
        }
        // A new address or route may be what was missing.
        let interfaces = mirror.borrow().interfaces.clone();
        let mut changes = mirror.subscribe();
        let has_moved = changes.wait_for(|mirror| code == 0 && mirror.interfaces != interfaces);
        _ = timeout(delay.max(retry_after(&error)), has_moved).await;
    }
}

fn failure<K: Mirrored>(error: &anyhow::Error) -> String {
    format!("cannot follow the {}: {}", K::PLURAL, error_message(error))
}

/// Follows a kind while the cluster has network policies, and for a while after, since they are often deleted only to be
/// created again.
pub async fn follow_for_policies<K: Mirrored>(followed: Followed<'_>) -> Infallible {
    let mut changes = followed.mirror.subscribe();
    _ = changes.wait_for(|mirror| mirror.is_synced() || mirror.has_policies()).await;
    loop {
        // The file would not be kept up to date.
        if !changes.borrow().has_policies() {
            followed.cache.forget::<K>();
        }
        _ = changes.wait_for(Mirror::has_policies).await;
        let unneeded = async {
            loop {
                _ = changes.wait_for(|mirror| !mirror.has_policies()).await;
                if timeout(LINGER, changes.wait_for(Mirror::has_policies)).await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            never = follow::<K>(followed) => match never {},
            () = unneeded => followed.mirror.send_modify(Mirror::forget::<K>),
        }
    }
}

/// Whether discovery, which every client may use, says that the kind's API version does not exist.
async fn lacks_api<K: Mirrored>(client: &Client) -> bool {
    let api_version = K::PATH.trim_start_matches("/apis/").rsplit_once('/').unwrap_or_default().0;
    let result = timeout(PAGE_TIMEOUT, client.list_api_group_resources(api_version)).await;
    matches!(result, Ok(Err(kube::Error::Api(status))) if status.code == 404)
}

/// Counts a custom kind that the server does not serve as synced. Returns true as soon as its definition differs from
/// `known`, or else false after `delay`.
async fn await_definition<K: Mirrored>(
    Followed { mirror, cache, .. }: Followed<'_>,
    known: Option<String>,
    delay: Duration,
) -> bool {
    mirror.send_modify(|mirror| match mirror.policies.definition {
        None => {
            cache.replace::<K>(cache.begin_list());
            mirror.replace::<K>(Vec::new());
        }
        // A new definition takes a few seconds to be served.
        Some(_) => mirror.skip_optional::<K>((delay > MAX_DELAY).then(|| {
            format!("the {} are not followed, because the API server does not serve {}", K::PLURAL, K::PATH)
        })),
    });
    timeout(delay, mirror.subscribe().wait_for(|mirror| mirror.policies.definition != known)).await.is_ok()
}

/// `fields` is appended to the kind's field selector, and so starts with a comma.
pub async fn list_once<K: Mirrored>(client: &Client, fields: &str) -> Result<Vec<Item<K>>> {
    Ok(list::<K>(client, fields, |_, _| {}).await?.0)
}

async fn list<K: Mirrored>(
    client: &Client,
    fields: &str,
    mut save: impl FnMut(&Name, &RawValue),
) -> Result<(Vec<Item<K>>, String)> {
    let mut items = Vec::new();
    let mut text = fetch_page::<K>(client, fields, None).await?;
    loop {
        let Page { metadata, items: objects } = serde_json::from_slice(&text)?;
        let read = async {
            for object in objects.into_iter().flatten() {
                let Parsed { item, for_cache, .. } = objects::read::<K>(object)?;
                save(&item.0, &for_cache);
                items.push(item);
                // Yield, so that the request for the next page makes progress meanwhile.
                yield_now().await;
            }
            anyhow::Ok(())
        };
        if metadata.continue_token.is_empty() {
            read.await?;
            return Ok((items, metadata.resource_version));
        }
        (text, ()) = tokio::try_join!(fetch_later_page::<K>(client, fields, metadata.continue_token), read)?;
    }
}

async fn fetch_later_page<K: Mirrored>(
    client: &Client,
    fields: &str,
    continue_token: String,
) -> Result<Bytes> {
    let mut backoff = Backoff::new(MIN_DELAY, MAX_DELAY);
    for _ in 1..MAX_PAGE_ATTEMPTS {
        match fetch_page::<K>(client, fields, Some(continue_token.clone())).await {
            Err(error) if matches!(status_code(&error), Some(TOO_MANY_REQUESTS | UNAVAILABLE)) => {
                sleep(backoff.next_delay_with_jitter().max(retry_after(&error))).await;
            }
            result => return result,
        }
    }
    fetch_page::<K>(client, fields, Some(continue_token)).await
}

/// No resource version is given, which forces a consistent read. Otherwise an API server that lags behind the others
/// could roll the kernel back to an older state.
async fn fetch_page<K: Mirrored>(
    client: &Client,
    fields: &str,
    continue_token: Option<String>,
) -> Result<Bytes> {
    let [label_selector, field_selector] = selectors::<K>();
    let parameters = ListParams {
        label_selector,
        field_selector: field_selector.map(|usual| usual + fields),
        limit: Some(PAGE_SIZE),
        continue_token,
        ..Default::default()
    };
    let request = if K::METADATA_ONLY { Request::list_metadata } else { Request::list };
    call(client, request(&Request::new(K::PATH), &parameters)?, PAGE_TIMEOUT).await
}

async fn watch<K: Mirrored>(followed: Followed<'_>, mut version: String) -> Result<Infallible> {
    let Followed { client, mirror, .. } = followed;
    let mut backoff = Backoff::new(MIN_DELAY, MAX_DELAY_AFTER_LIST);
    let [label_selector, field_selector] = selectors::<K>();
    let parameters = WatchParams { label_selector, field_selector, ..Default::default() };
    let parameters = parameters.timeout(WATCH_SECONDS);
    let mut short_watches = 0;
    loop {
        let started = Instant::now();
        let one_watch = async {
            let request = if K::METADATA_ONLY { Request::watch_metadata } else { Request::watch };
            let request = request(&Request::new(K::PATH), &parameters, &version)?;
            let body = send(client, request).await?;
            mirror.send_if_modified(Mirror::clear_watch_error::<K>);
            let mut lines = pin!(body.into_data_stream().map_err(io::Error::other).into_async_read());
            let mut line = String::new();
            loop {
                line.clear();
                match lines.read_line(&mut line).await {
                    Ok(_) if line.ends_with('\n') => version = handle_event::<K>(followed, &line)?,
                    // After a timeout, the server may have been down for long enough to be restored from a backup.
                    Err(error) if is_timeout(&error) => return Err(error.into()),
                    _ => return anyhow::Ok(()),
                }
            }
        };
        let limit = Duration::from_secs(WATCH_SECONDS.into()) + PAGE_TIMEOUT;
        let ended = timeout(limit, one_watch).await.ok().context("the watch on the API server timed out")?;
        if let Some(error) =
            ended.as_ref().err().filter(|error| status_code(error) == Some(TOO_MANY_REQUESTS))
        {
            let stale = WatchError { reason: failure::<K>(error), is_lasting: false };
            mirror.send_if_modified(|mirror| mirror.set_watch_error::<K>(stale));
            sleep(backoff.next_delay_with_jitter().max(retry_after(error))).await;
            continue;
        }
        backoff.reset();
        short_watches = if started.elapsed() > SHORTEST_WATCH { 0 } else { short_watches + 1 };
        match ended {
            Err(error)
                if status_code(&error).is_some() || !(1..=MAX_SHORT_WATCHES).contains(&short_watches) =>
            {
                return Err(error);
            }
            _ => ensure!(short_watches <= MAX_SHORT_WATCHES, "the API server ends every watch at once"),
        }
    }
}

fn selectors<K: Mirrored>() -> [Option<String>; 2] {
    [K::SELECTOR, K::FIELD_SELECTOR].map(|selector| selector.map(Into::into))
}

fn is_timeout(error: &io::Error) -> bool {
    let first: &(dyn Error + 'static) = error.get_ref().map_or(error, |inner| inner);
    let mut causes = std::iter::successors(Some(first), |&cause| cause.source());
    causes.any(|cause| {
        cause.downcast_ref().is_some_and(|cause: &io::Error| cause.kind() == io::ErrorKind::TimedOut)
    })
}

/// Applies one watch event to the mirror, and returns the event's resource version.
fn handle_event<K: Mirrored>(Followed { mirror, cache, .. }: Followed<'_>, line: &str) -> Result<String> {
    let Event { kind, object } = serde_json::from_str(line)?;
    if kind == "ERROR" {
        return Err(kube::Error::Api(serde_json::from_str::<Status>(object.get())?.boxed()).into());
    }
    let Parsed { version, item: (name, info), for_cache } = objects::read::<K>(object)?;
    if kind != "BOOKMARK" {
        let exists = kind != "DELETED";
        // The agent cannot take the change before the mirror is unlocked.
        mirror.send_if_modified(|mirror| {
            let has_changed = mirror.change::<K>(name.clone(), exists.then_some(info));
            if has_changed {
                cache.record::<K>(&name, exists.then_some(&for_cache));
            }
            has_changed
        });
    }
    Ok(version)
}
