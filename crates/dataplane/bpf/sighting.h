// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Remembers how a packet looked when it entered the slow path, until it comes out.
//
// A sighting is filed under the address of the packet's buffer, and the packet is tagged. A tagged packet has written
// its own sighting, and no other buffer can have its address while it lives. So a packet finds its own sighting or
// none, and never that of a packet that the slow path dropped.
#pragma once

#include "packet.h"
#include "seqlock.h"

#define SIGHTING_BITS 10

struct sighting {
    struct flow flow;
    __u32 epoch;
    __u16 segment_length;
    __u8 ttl;
};

struct sighting_slot {
    __u32 sequence;
    __u64 buffer;
    struct sighting sighting;
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1 << SIGHTING_BITS);
    __type(key, __u32);
    __type(value, struct sighting_slot);
} slv_sightings SEC(".maps");

// The verifier allows no arithmetic on a pointer, unless it has been through a map.
static __always_inline __u64 address_of(struct __sk_buff *skb, struct counters *counters)
{
    volatile __u64 *scratch = &counters->scratch;
    *scratch = (__u64)skb;
    return *scratch;
}

static __always_inline struct sighting_slot *sighting_slot_of(__u64 buffer, const struct settings *settings)
{
    return lookup(&slv_sightings, buffer * settings->multipliers[0] >> (64 - SIGHTING_BITS));
}

static __always_inline bool record_sighting(__u64 buffer, const struct packet *packet, const struct settings *settings)
{
    struct sighting_slot *slot = sighting_slot_of(buffer, settings);
    if (!slot || !begin_write(&slot->sequence))
        return false;
    slot->buffer = buffer;
    slot->sighting.flow = packet->flow;
    slot->sighting.epoch = settings->epoch;
    slot->sighting.segment_length = packet->segment_length;
    slot->sighting.ttl = packet->ttl;
    end_write(&slot->sequence);
    return true;
}

__noinline int find_sighting(__u64 buffer, struct sighting *sighting, const struct settings *settings)
{
    struct sighting_slot *slot = settings ? sighting_slot_of(buffer, settings) : NULL;
    if (!slot || !sighting)
        return false;
    __u32 sequence = begin_read(&slot->sequence);
    bool is_own = slot->buffer == buffer;
    *sighting = slot->sighting;
    return end_read(&slot->sequence, sequence) && is_own;
}
