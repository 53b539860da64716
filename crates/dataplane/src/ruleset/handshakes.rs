//! Counts each backend's TCP handshakes, so that conntrack need not be read when one that has answered them all leaves.
//!
//! A TCP entry can be [stale](crate::stale) only if its SYN was not answered, or if its backend reset it. A client's own
//! reset does not count, because conntrack starts a new entry when that client connects from the same port again.
//!
//! A backend that sends a SYN-ACK twice can hide an unanswered SYN, but only until that is sent again.

use std::time::Duration;

use selvedge_model::Protocol;
use selvedge_netlink::nftables::{
    Field::ReplySource,
    Rule,
    Verdict::{Jump, Return},
};

use super::{Chain, Stack, chain};
use crate::schema::Set;

const CHAIN: &str = "count_handshakes";
/// Longer than conntrack keeps an unanswered attempt, and than a client waits between two SYNs.
const MEMORY: Duration = Duration::from_secs(150);

const FLAGS_AT: u32 = 13;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// For the input and postrouting hooks, one of which every packet passes after its destination is translated.
pub(super) fn enter() -> Rule {
    let opens_or_resets =
        Rule::default().protocol(Protocol::Tcp.number()).transport_byte_differs(FLAGS_AT, SYN | RST, 0);
    opens_or_resets.translated(true).then(Jump(CHAIN.into()))
}

pub(super) fn counting_chain(stacks: &[Stack]) -> Chain {
    let flags =
        |rule: Rule, mask| rule.protocol(Protocol::Tcp.number()).transport_byte_is(FLAGS_AT, mask, mask);
    let count =
        |stack: &Stack, rule: Rule, set| rule.count_in(&stack.set(set), &[ReplySource], MEMORY).then(Return);
    let counts = stacks.iter().flat_map(|stack| {
        [
            count(stack, flags(stack.rule(), SYN | ACK), Set::Answers),
            count(stack, flags(stack.rule(), RST), Set::Resets),
            count(stack, stack.rule().confirmed(), Set::Retries),
            count(stack, stack.rule(), Set::Attempts),
        ]
    });
    let meters = stacks.iter().flat_map(|stack| Set::FOR_HANDSHAKES.map(|set| set.declare(stack.family, 0)));
    let rules = [flags(Rule::default(), RST).reply(false).then(Return)].into_iter().chain(counts);
    Chain { meters: meters.collect(), ..chain(CHAIN, rules) }
}
