// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The maps that the programs share with the agent. `fast_path/programs.rs` has the same structures.
#pragma once

#include <stdbool.h>

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

// An IPv4 address is in the first word and the others are zero, as in conntrack.
struct address {
    __be32 words[4];
};

struct settings {
    // Random and odd, so that nobody can choose flows that share a slot.
    __u64 multipliers[5];
    __u32 slots;
    // The agent raises this to discard everything that has been learnt.
    __u32 epoch;
    // Conntrack's timeouts for TCP, in milliseconds.
    __u32 established_timeout;
    __u32 close_wait_timeout;
    __u32 close_timeout;
    __u32 unacknowledged_timeout;
    // The VXLAN device, or 0 if its packets must take the slow path.
    __u32 tunnel;
    struct address node;
    __be32 vni;
    __be16 port;
    __u8 tunnel_mac[6];
    bool node_is_ipv6;
    // Saves a lookup in `links` for each packet.
    bool all_links_are_ethernet;
    // That of the bridge whose ports have the programs, or all zero.
    __u16 bridge_mac[3];
};
_Static_assert(sizeof(struct settings) == 104, "the agent writes this");

struct link {
    bool is_ethernet;
    // It leads to a workload on this node.
    bool is_local;
    // It is a veth pair with no qdisc and no other program, so a packet may be handed straight to its peer.
    bool may_skip_queue;
    // Set by the programs when a merged packet comes back from a workload that routes. The kernel still has such a
    // packet marked as a tunnel's, and hardware would segment it wrongly.
    bool forwards;
};

struct counters {
    __u64 packets;
    __u64 bytes;
    // Paths that were learnt or renewed, and those for which the cache had no room.
    __u64 learnt;
    __u64 no_room;
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct settings);
} slv_settings SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 8192);
    __type(key, __u32);
    __type(value, struct link);
} slv_links SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct counters);
} slv_counters SEC(".maps");

static __always_inline bool has_bridge(const struct settings *settings)
{
    return settings->bridge_mac[0] | settings->bridge_mac[1] | settings->bridge_mac[2];
}

static __always_inline void *lookup(void *map, __u32 key)
{
    return bpf_map_lookup_elem(map, &key);
}
