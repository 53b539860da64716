use std::future::pending;

use tokio::task::{JoinHandle, yield_now};

use super::*;

/// The task ends when the slot is revoked.
fn hold(slot: Slot<&'static str>) -> JoinHandle<Option<()>> {
    tokio::spawn(async move { slot.run(pending()).await })
}

async fn revoked(holders: &[JoinHandle<Option<()>>]) -> Vec<usize> {
    yield_now().await;
    (0..holders.len()).filter(|&index| holders[index].is_finished()).collect()
}

async fn has_to_wait<T>(slot: impl Future<Output = T>) -> bool {
    timeout(2 * RETRY, slot).await.is_err()
}

#[tokio::test]
async fn an_arrival_displaces_the_oldest_slot_of_the_heaviest_client() {
    let slots = Slots::new(4);
    let mut holders = Vec::new();
    for client in ["light", "heavy", "heavy", "heavy", "new"] {
        holders.push(hold(slots.admit(client).await));
    }
    assert_eq!(revoked(&holders).await, [1]);
    for _ in 0..20 {
        holders.push(hold(slots.admit("heavy").await));
    }
    let revoked = revoked(&holders).await;
    assert!(revoked.len() == holders.len() - 4 && !revoked.contains(&0) && !revoked.contains(&4));
}

#[tokio::test]
async fn a_clients_only_slot_lasts_for_the_grace_period() {
    let slots = Slots::new(1);
    let start = Instant::now();
    let first = hold(slots.admit("first").await);
    slots.admit("second").await;
    assert!(start.elapsed() >= GRACE && first.await.unwrap().is_none());
}

#[tokio::test]
async fn a_busy_slot_is_not_revoked() {
    let slots = Slots::new(1);
    let slot = slots.admit("client").await;
    let busy = slot.busy().unwrap();
    let _holder = hold(slot);
    assert!(has_to_wait(slots.admit("client")).await);
    drop(busy);
    slots.admit("client").await;
}

#[tokio::test]
async fn work_waits_behind_its_own_client_and_no_other() {
    let slots = Slots::new(4);
    let mut holders = Vec::new();
    for _ in 0..4 {
        holders.push(hold(slots.acquire("heavy").await));
    }
    assert!(has_to_wait(slots.acquire("heavy")).await);
    let light = [slots.acquire("light").await, slots.acquire("light").await];
    assert_eq!(revoked(&holders).await, [2, 3]);
    assert!(has_to_wait(slots.acquire("light")).await);

    drop(light);
    for holder in holders {
        holder.abort();
        _ = holder.await;
    }
    let state = slots.state();
    assert_eq!((state.used, state.revoked, state.waiting, state.clients.len()), (0, 0, 0, 0));
}

#[tokio::test]
async fn a_freed_slot_goes_to_the_client_that_holds_the_fewest() {
    let slots = Slots::new(2);
    let _kept = slots.acquire("early").await;
    let freed = slots.acquire("other").await;
    let early = slots.enqueue("early");
    let late = slots.enqueue("late");
    drop(freed);
    assert!(late.is_granted() && !early.is_granted());
}

const CAPACITY: usize = 8;
const LONG_LIVED: Limits =
    Limits { description: "", lifetime: Lifetime::Long, total: CAPACITY, per_client: 3 };

fn admit_short_lived(pool: &Slots<u32>, client: u32) -> Option<Slot<u32>> {
    pool.try_admit(client, Limits { lifetime: Lifetime::Short, per_client: CAPACITY, ..LONG_LIVED })
}

fn let_grace_pass(pool: &Slots<u32>) {
    for (since, _) in pool.state().clients.values_mut().flat_map(|client| client.idle.values_mut()) {
        *since -= SHORT_LIVED_GRACE;
    }
}

fn is_revoked(slot: &Slot<u32>) -> bool {
    slot.0.signal.has_changed().is_err()
}

#[test]
fn one_client_can_fill_a_pool_until_another_needs_its_half() {
    let pool = Slots::new(usize::MAX);
    let first = Vec::from_iter((0..100).filter_map(|_| admit_short_lived(&pool, 1)));
    assert_eq!(first.len(), CAPACITY);
    assert!(!first.iter().any(is_revoked), "a client does not interrupt itself");

    let second = Vec::from_iter((0..100).filter_map(|_| admit_short_lived(&pool, 2)));
    assert_eq!(second.len(), CAPACITY / 2);
    assert_eq!(Vec::from_iter(first.iter().map(is_revoked)), [[true; 4], [false; 4]].concat());

    let_grace_pass(&pool);
    assert!(admit_short_lived(&pool, 2).is_some() && is_revoked(&first[4]));
    assert!(!second.iter().any(is_revoked));
    drop((first, second));
    assert!(pool.held() == 0 && pool.state().clients.is_empty());
}

#[test]
fn a_flood_from_many_addresses_spares_a_preferred_one() {
    let pool = Slots::new(usize::MAX);
    pool.prefer(0);
    let slots = Vec::from_iter((0..1000).map(|client| admit_short_lived(&pool, client).unwrap()));
    assert_eq!(pool.held(), CAPACITY);
    assert!(!is_revoked(&slots[0]) && is_revoked(&slots[1]));
}

#[test]
fn a_member_keeps_its_only_connection_and_gets_no_more_than_its_share() {
    let pool = Slots::new(usize::MAX);
    let greedy = Vec::from_iter((0..100).filter_map(|_| pool.try_admit(0, LONG_LIVED)));
    assert_eq!(greedy.len(), 3);
    let_grace_pass(&pool);
    let others = Vec::from_iter((1..100).filter_map(|client| pool.try_admit(client, LONG_LIVED)));
    assert_eq!(others.len(), CAPACITY - 1);
    assert!(!others.iter().any(is_revoked) && !is_revoked(&greedy[2]));
}
