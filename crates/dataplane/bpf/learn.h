// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Compares a packet that comes out of the slow path with its sighting, and caches the difference.
#pragma once

#include "cache.h"
#include "conntrack.h"
#include "sighting.h"

// Every path takes packets of these lengths: Linux's `min_pmtu` less our headers, and IPv6's minimum MTU.
#define SAFE_IPV4_LENGTH 480
#define SAFE_IPV6_LENGTH 1280

// The priority that a rule gives to a packet that conntrack did not count to any flow.
#define UNTRACKED_PRIORITY 0x74707470

// Whether the slow path did nothing to the packet that `replay` cannot repeat.
static __always_inline bool is_repeatable(const struct sighting *before, const struct packet *after)
{
    return after->flow.protocol == before->flow.protocol && after->flow.is_ipv6 == before->flow.is_ipv6 &&
           after->flow.dscp == before->flow.dscp && after->ttl + 1 == before->ttl &&
           after->fingerprint == before->fingerprint &&
           !(after->flow.is_tunnelled && before->flow.is_tunnelled);
}

__noinline int describe_path(struct __sk_buff *skb, const struct sighting *before, const struct packet *after,
                             struct path *path)
{
    if (!before || !after || !path)
        return false;
    const struct tuple *old = &before->flow.tuple, *new = &after->flow.tuple;
    const int addresses = 2 * sizeof(struct address);
    __u16 safe_length = before->flow.is_ipv6 ? SAFE_IPV6_LENGTH : SAFE_IPV4_LENGTH;

    path->answer = reversed(new);
    if (!equal(old, new, addresses))
        path->address_change = fold(sum_of(new, addresses) + negated(sum_of(old, addresses)));
    if (!equal(&old->source_port, &new->source_port, 4))
        path->port_change = fold(sum_of(&new->source_port, 4) + negated(sum_of(&old->source_port, 4)));
    path->link = skb->ifindex;
    path->mark = skb->mark;
    path->priority = skb->priority;
    path->max_length = before->segment_length > safe_length ? before->segment_length : safe_length;
    path->is_tunnelled = after->flow.is_tunnelled;

    if (after->link_header && bpf_skb_load_bytes(skb, 0, path->macs, sizeof path->macs))
        return false;
    if (!path->is_tunnelled)
        return true;
    if (after->tunnel_header == sizeof(struct iphdr) + sizeof(struct vxlan))
        return !bpf_skb_load_bytes(skb, after->link_header, path->tunnel, sizeof(struct iphdr) + sizeof(struct vxlan));
    return !bpf_skb_load_bytes(skb, after->link_header, path->tunnel, sizeof(struct ipv6hdr) + sizeof(struct vxlan));
}

enum stage { CLOSED, OPENING, OPEN };

// The stage of conntrack's connection with this translation. CLOSED if there is none.
__noinline int confirm(struct __sk_buff *skb, const struct settings *settings, const struct flow *flow,
                       struct path *path, bool awaits_ack)
{
    if (!settings || !flow || !path)
        return CLOSED;
    struct nf_conn *entry = find_connection(skb, flow, &path->answer, false);
    if (!entry) {
        path->is_found_by_answer = true;
        entry = find_connection(skb, flow, &path->answer, true);
    }
    if (!entry)
        return CLOSED;
    enum stage stage = OPEN;
    if (flow->protocol == IPPROTO_TCP) {
        if (!is_established(entry))
            stage = entry->proto.tcp.state == TCP_CONNTRACK_SYN_RECV ? OPENING : CLOSED;
        set_tcp_timeout(entry, settings, awaits_ack);
    }
    bpf_ct_release(entry);
    return stage;
}

// A bridge floods a frame to all ports when it has forgotten the right one, which is the one that answers come from.
static __always_inline bool may_be_flooded(const struct path *path, const struct settings *settings)
{
    return path->kind.is_local && has_bridge(settings);
}

// Returns whether the path may be used, and tells the path of the answers the same. TCP goes fast only if both
// directions pass these programs, because only then can they keep its timeout right.
static __always_inline bool meet_answers(const struct flow *flow, const struct path *path,
                                         const struct settings *settings, __u64 now, __u64 checked_at)
{
    bool needs_answers = flow->protocol == IPPROTO_TCP || may_be_flooded(path, settings);
    if (!needs_answers && !has_bridge(settings))
        return true;
    struct slot *answers = find_slot(hash_of(&path->answer, flow->protocol, settings), settings);
    if (!answers || now > answers->learnt_at + 2 * LIFETIME)
        return !needs_answers;
    answers->is_two_way = !may_be_flooded(&answers->path, settings) || answers->path.link == flow->link;
    answers->checked_at = equal(&answers->path.answer, &flow->tuple, sizeof flow->tuple) ? checked_at : 0;
    return !may_be_flooded(path, settings) || answers->flow.link == path->link;
}

// Fails if both of the flow's slots are taken. Unless the connection `is_settled`, its next packets ask conntrack again.
__noinline int store(const struct settings *settings, const struct sighting *sighting, const struct path *path,
                     bool is_probe, bool is_settled)
{
    if (!settings || !sighting || !path)
        return false;
    const struct flow *flow = &sighting->flow;
    __u64 now = bpf_ktime_get_coarse_ns(), checked_at = is_settled ? now : 0;
    __u32 hash = hash_of(&flow->tuple, flow->protocol, settings);
    bool is_two_way = meet_answers(flow, path, settings, now, checked_at);
    __u64 queue_until = path->kind.may_skip_queue && !is_probe ? bpf_ktime_get_ns() + MILLISECOND : 0;
    struct slot *slot = find_room(hash, settings, now);
    if (!slot || !begin_write(&slot->sequence))
        return false;
    slot->hash = hash;
    slot->epoch = sighting->epoch;
    slot->is_two_way = is_two_way;
    slot->is_probed = false;
    slot->ttl = sighting->ttl;
    slot->queue_until = queue_until;
    slot->learnt_at = now;
    slot->checked_at = checked_at;
    slot->flow = *flow;
    slot->path = *path;
    end_write(&slot->sequence);
    return true;
}

// Conntrack must see the rest of a connection that is closing, in both directions.
__noinline int release_answers(const struct settings *settings, const struct flow *translated)
{
    if (!settings || !translated)
        return false;
    struct tuple answer = reversed(&translated->tuple);
    release(find_slot(hash_of(&answer, translated->protocol, settings), settings));
    return true;
}

// For a packet that teaches no path. Earlier ones of its connection may have gone fast.
__noinline int correct_timeout(struct __sk_buff *skb, const struct settings *settings, const struct flow *translated,
                               bool awaits_ack)
{
    if (!settings || !translated || translated->protocol != IPPROTO_TCP)
        return false;
    bool is_reply;
    struct tuple answer = reversed(&translated->tuple);
    struct nf_conn *entry = find_entry(skb, translated, &answer, &is_reply);
    if (!entry)
        entry = find_entry(skb, translated, &translated->tuple, &is_reply);
    if (!entry)
        return false;
    set_tcp_timeout(entry, settings, awaits_ack);
    bpf_ct_release(entry);
    return true;
}

static __always_inline void learn(struct __sk_buff *skb, const struct settings *settings, __u32 ticket)
{
    bool is_probe = is_probe_ticket(ticket);
    struct counters *counters = lookup(&slv_counters, 0);
    const struct link *link = lookup(&slv_links, skb->ifindex);
    if (!counters || !link || skb->vlan_present || skb->priority == UNTRACKED_PRIORITY)
        return;
    struct packet after = {.link_header = link->is_ethernet ? ETH_HLEN : 0};
    if (!parse(skb, settings, &after))
        return;
    bool is_closing = after.tcp_flags & (FIN | RST);
    if (is_closing)
        release_answers(settings, &after.flow);

    // A probe may come after the acknowledgement of the packet that it copies.
    bool awaits_ack = after.has_payload && !is_probe;
    struct sighting before = {};
    struct path path = {.kind = *link};
    if (is_closing || !find_sighting(ticket, &before) || !is_repeatable(&before, &after) ||
        !describe_path(skb, &before, &after, &path)) {
        correct_timeout(skb, settings, &after.flow, awaits_ack);
        return;
    }
    enum stage stage = confirm(skb, settings, &before.flow, &path, awaits_ack);
    if (stage == CLOSED)
        return;
    // The acknowledgement of this packet must restore the timeout.
    if (store(settings, &before, &path, is_probe, stage == OPEN && !awaits_ack))
        counters->learnt++;
    else
        counters->no_room++;
}
