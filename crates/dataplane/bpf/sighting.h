// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Remembers how a packet looked when it entered the slow path, until it comes out.
//
// Sightings are kept in a ring, and the packet carries a ticket for its own in `tc_index`. That field survives queues,
// the tunnel and copies of the buffer, and nothing routes or filters by it. A packet that the slow path drops takes its
// ticket with it, so its sighting teaches nothing.
#pragma once

#include "packet.h"
#include "seqlock.h"

// A ticket is one of these, plus a number. There are more numbers than slots, to tell a slot's uses apart.
#define TICKET 0x4000
#define TICKETS 0x4000
#define SIGHTING_SLOTS 0x400
// A probe is a copy of a packet, and is dropped when it comes out. Its range is small, so that no other program's
// `tc_index` is taken for one.
#define PROBE_TICKET 0xb400
#define PROBE_TICKETS 0x100
// No ticket, but a merged packet that was decapsulated. See `struct link`.
#define MERGED 0xb500

struct sighting {
    struct flow flow;
    __u32 epoch;
    __u32 fingerprint;
    __u16 segment_length;
    __u8 ttl;
};

struct sighting_slot {
    __u32 sequence;
    // The last slot holds no sighting, and counts the tickets here.
    __u32 ticket;
    struct sighting sighting;
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, SIGHTING_SLOTS + PROBE_TICKETS + 1);
    __type(key, __u32);
    __type(value, struct sighting_slot);
} slv_sightings SEC(".maps");

static __always_inline bool is_probe_ticket(__u32 tc_index)
{
    return tc_index - PROBE_TICKET < PROBE_TICKETS;
}

static __always_inline bool is_ticket(__u32 tc_index)
{
    return tc_index - TICKET < TICKETS || is_probe_ticket(tc_index);
}

static __always_inline struct sighting_slot *slot_for_ticket(__u32 ticket)
{
    return lookup(&slv_sightings, is_probe_ticket(ticket) ? SIGHTING_SLOTS + ticket % PROBE_TICKETS : ticket % SIGHTING_SLOTS);
}

// Returns the ticket, or 0.
static __always_inline __u32 record_sighting(const struct packet *packet, const struct settings *settings, bool is_probe)
{
    struct sighting_slot *counter = lookup(&slv_sightings, SIGHTING_SLOTS + PROBE_TICKETS);
    if (!counter)
        return 0;
    __u32 number = __sync_fetch_and_add(&counter->ticket, 1);
    __u32 ticket = is_probe ? PROBE_TICKET + number % PROBE_TICKETS : TICKET + number % TICKETS;
    struct sighting_slot *slot = slot_for_ticket(ticket);
    if (!slot || !begin_write(&slot->sequence))
        return 0;
    slot->ticket = ticket;
    slot->sighting.flow = packet->flow;
    slot->sighting.epoch = settings->epoch;
    slot->sighting.fingerprint = packet->fingerprint;
    slot->sighting.segment_length = packet->segment_length;
    slot->sighting.ttl = packet->ttl;
    end_write(&slot->sequence);
    return ticket;
}

// A packet that has waited while the ring went round may find another's. The caller compares their fingerprints.
__noinline int find_sighting(__u32 ticket, struct sighting *sighting)
{
    struct sighting_slot *slot = slot_for_ticket(ticket);
    if (!slot || !sighting)
        return false;
    __u32 sequence = begin_read(&slot->sequence);
    bool is_own = slot->ticket == ticket;
    *sighting = slot->sighting;
    return end_read(&slot->sequence, sequence) && is_own;
}
