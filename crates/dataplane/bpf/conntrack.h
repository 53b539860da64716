// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Checks flows against conntrack, and makes up for the packets that conntrack does not see.
#pragma once

#include <linux/netfilter/nf_conntrack_common.h>
#include <linux/netfilter/nf_conntrack_tcp.h>

#include "packet.h"

// The fields that are read from the kernel's own structures. The kernel fills in their offsets when it loads this.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
union nf_inet_addr {
    __u32 all[4];
};
union nf_conntrack_man_proto {
    __be16 all;
};
struct nf_conntrack_man {
    union nf_inet_addr u3;
    union nf_conntrack_man_proto u;
};
struct nf_conntrack_tuple {
    struct nf_conntrack_man src;
    struct {
        union nf_inet_addr u3;
        union {
            __be16 all;
        } u;
    } dst;
};
struct nf_conntrack_tuple_hash {
    struct nf_conntrack_tuple tuple;
};
struct ip_ct_tcp {
    __u8 state;
    __u8 last_index;
};
union nf_conntrack_proto {
    struct ip_ct_tcp tcp;
};
struct nf_conn {
    struct nf_conntrack_tuple_hash tuplehash[2];
    unsigned long status;
    union nf_conntrack_proto proto;
};
#pragma clang attribute pop

// `last_index` after a reset, from `enum tcp_bit_set`.
#define TCP_RST_SET 4

struct bpf_ct_opts {
    __s32 netns_id;
    __s32 error;
    __u8 l4proto;
    __u8 dir;
    __u8 reserved[2];
};

extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, __u32, struct bpf_ct_opts *,
                                         __u32) __ksym;
extern int bpf_ct_change_timeout(struct nf_conn *, __u32) __ksym;
extern void bpf_ct_release(struct nf_conn *) __ksym;

// The entry must be released.
static __always_inline struct nf_conn *find_entry(struct __sk_buff *skb, const struct flow *flow,
                                                  const struct tuple *tuple, bool *is_reply)
{
    struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = flow->protocol};
    struct bpf_sock_tuple key;
    struct nf_conn *entry;
    if (flow->is_ipv6) {
        *(struct tuple *)&key.ipv6 = *tuple;
        entry = bpf_skb_ct_lookup(skb, &key, sizeof key.ipv6, &options, sizeof options);
    } else {
        key = (struct bpf_sock_tuple){
            .ipv4 = {tuple->source.words[0], tuple->destination.words[0], tuple->source_port, tuple->destination_port}};
        entry = bpf_skb_ct_lookup(skb, &key, sizeof key.ipv4, &options, sizeof options);
    }
    *is_reply = options.dir;
    return entry;
}

static __always_inline bool is_same_tuple(const struct nf_conntrack_tuple *kernels, const struct tuple *tuple)
{
    __u32 difference = (kernels->src.u.all ^ tuple->source_port) | (kernels->dst.u.all ^ tuple->destination_port);
#pragma unroll
    for (int i = 0; i < 4; i++)
        difference |= (kernels->src.u3.all[i] ^ tuple->source.words[i]) |
                      (kernels->dst.u3.all[i] ^ tuple->destination.words[i]);
    return !difference;
}

// Finds the entry that joins a flow to `answer`, the tuple of the packets that come back. Only the default zone can be
// searched, so a flow that is in another zone in one direction is found `by_answer`.
static __always_inline struct nf_conn *find_connection(struct __sk_buff *skb, const struct flow *flow,
                                                       const struct tuple *answer, bool by_answer)
{
    bool is_reply;
    struct nf_conn *entry = find_entry(skb, flow, by_answer ? answer : &flow->tuple, &is_reply);
    if (!entry)
        return NULL;
    const struct tuple *other = by_answer ? &flow->tuple : answer;
    bool is_same;
    if (is_reply) {
        is_same = is_same_tuple(&entry->tuplehash[0].tuple, other);
        // The verifier needs one offset for each load, so the two branches must not be merged.
        barrier();
    } else {
        is_same = is_same_tuple(&entry->tuplehash[1].tuple, other);
    }
    // A helper reads every packet, and adjusted sequence numbers change every packet.
    if (is_same && (entry->status & (IPS_SEEN_REPLY | IPS_DYING | IPS_HELPER | IPS_SEQ_ADJUST)) == IPS_SEEN_REPLY)
        return entry;
    bpf_ct_release(entry);
    return NULL;
}

static __always_inline bool is_established(const struct nf_conn *entry)
{
    return entry->proto.tcp.state == TCP_CONNTRACK_ESTABLISHED && entry->proto.tcp.last_index != TCP_RST_SET;
}

// Conntrack closes an entry only on a reset with the sequence number that it expects, which it no longer knows after
// packets have gone fast. It would keep such an entry for minutes.
static __always_inline bool is_reset_but_open(const struct nf_conn *entry)
{
    return entry->proto.tcp.state == TCP_CONNTRACK_ESTABLISHED && entry->proto.tcp.last_index == TCP_RST_SET;
}

// Conntrack shortens the timeout while it believes that data is unacknowledged, and it misses the acknowledgements that
// go fast. A connection that falls idle ends with a bare acknowledgement, and one whose peer has vanished ends with
// data. So the last packet tells the two apart.
static __always_inline void set_tcp_timeout(struct nf_conn *entry, const struct settings *settings, bool awaits_ack)
{
    __u32 timeout;
    if (is_established(entry))
        timeout = settings->established_timeout;
    else if (is_reset_but_open(entry))
        timeout = settings->close_timeout;
    else if (entry->proto.tcp.state == TCP_CONNTRACK_CLOSE_WAIT)
        timeout = settings->close_wait_timeout;
    else
        return;
    if (awaits_ack && timeout > settings->unacknowledged_timeout)
        timeout = settings->unacknowledged_timeout;
    bpf_ct_change_timeout(entry, timeout);
}

// Conntrack would take a new connection from the same port for the old one, and neither judge nor balance it.
static __always_inline void expire_if_reset(struct __sk_buff *skb, const struct flow *flow)
{
    bool is_reply;
    struct nf_conn *entry = find_entry(skb, flow, &flow->tuple, &is_reply);
    if (!entry)
        return;
    if (is_reset_but_open(entry))
        bpf_ct_change_timeout(entry, 0);
    bpf_ct_release(entry);
}
