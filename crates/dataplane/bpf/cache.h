// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The flow cache: what the slow path did with a packet of each flow, less than a second ago.
//
// It is an array in which a flow may have either slot of one pair. Nothing is allocated and nothing needs collecting,
// because an expired slot is a free one. A live slot is never taken away, so a flood of flows cannot evict others.
#pragma once

#include "packet.h"
#include "seqlock.h"

#define MILLISECOND 1000000ULL
#define LIFETIME (1000 * MILLISECOND)

struct path {
    // The outer IP header that the slow path added, if any, and a `struct vxlan`.
    __u32 tunnel[18];
    // The link layer's destination and source.
    __u32 macs[3];
    // The translated tuple, reversed.
    struct tuple answer;
    __u32 link;
    __u32 mark;
    __u32 priority;
    // What the translation adds to the sum of the addresses, and to that of the ports.
    __u16 address_change;
    __u16 port_change;
    // The slow path has let a packet of this length through, so no shorter one is too big.
    __u16 max_length;
    struct link kind;
    bool is_tunnelled;
    bool is_found_by_answer;
} __attribute__((aligned(8)));

struct slot {
    // It guards `epoch`, `learnt_at`, `flow` and `path`. The other fields are hints, which anyone may change.
    __u32 sequence;
    __u32 hash;
    __u32 epoch;
    // Whether a packet has been seen in the other direction too.
    bool is_two_way;
    bool is_probed;
    // That of the packet that this was learnt from, because a rule may test it.
    __u8 ttl;
    // By the coarse clock, which ticks every 1 to 10 ms.
    __u64 learnt_at;
    // When conntrack was last asked about the connection.
    __u64 checked_at;
    // Until then, by the precise clock, packets queue behind the slow one that this was learnt from. 0 afterwards.
    __u64 queue_until;
    struct flow flow;
    struct path path;
};
_Static_assert(sizeof(struct slot) == 256, "the manual gives the cache's size");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    // The agent sets the real number.
    __uint(max_entries, 2);
    __type(key, __u32);
    __type(value, struct slot);
} slv_flows SEC(".maps");

// Multiply-shift hashing. It leaves out the link and the peer, so that a flow can find the slot of its answers.
static __always_inline __u32 hash_of(const struct tuple *tuple, __u8 protocol, const struct settings *settings)
{
    const __u32 *words = (const __u32 *)tuple;
    __u64 sum = (((__u64)protocol << 32) | words[8]) * settings->multipliers[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum += (((__u64)words[4 + i] << 32) | words[i]) * settings->multipliers[i];
    return sum >> 32;
}

static __always_inline struct slot *slot_at(__u32 hash, __u32 way, const struct settings *settings)
{
    return lookup(&slv_flows, ((__u64)hash * settings->slots >> 32) ^ way);
}

// The slot that probably belongs to the flow with this hash, however old it is.
static __always_inline struct slot *find_slot(__u32 hash, const struct settings *settings)
{
    struct slot *slot = slot_at(hash, 0, settings);
    if (slot && slot->hash != hash)
        slot = slot_at(hash, 1, settings);
    return slot && slot->hash == hash ? slot : NULL;
}

static __always_inline bool is_live(const struct slot *slot, const struct settings *settings, __u64 now)
{
    return slot->epoch == settings->epoch && now < slot->learnt_at + LIFETIME;
}

static __always_inline struct slot *find_room(__u32 hash, const struct settings *settings, __u64 now)
{
    struct slot *slot = find_slot(hash, settings);
    if (slot)
        return slot;
    slot = slot_at(hash, 0, settings);
    if (slot && is_live(slot, settings, now))
        slot = slot_at(hash, 1, settings);
    return slot && !is_live(slot, settings, now) ? slot : NULL;
}

static __always_inline bool is_same_flow(const struct flow *first, const struct flow *second)
{
    __u64 difference = 0;
#pragma unroll
    for (int i = 0; i < (int)(sizeof *first / 8); i++)
        difference |= ((const __u64 *)first)[i] ^ ((const __u64 *)second)[i];
    return !difference;
}

// The slot of exactly this flow, for the callers that a race cannot harm.
static __always_inline struct slot *slot_of(const struct flow *flow, const struct settings *settings)
{
    struct slot *slot = find_slot(hash_of(&flow->tuple, flow->protocol, settings), settings);
    return slot && is_same_flow(&slot->flow, flow) ? slot : NULL;
}

// Frees a slot, if there is one. Epochs start at 1.
static __always_inline void release(struct slot *slot)
{
    if (slot)
        slot->epoch = 0;
}
