// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Decides whether a packet may take its flow's cached path, and sends it there.
#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "conntrack.h"
#include "rewrite.h"
#include "sighting.h"

// From this age a packet of the path's full length is copied as a probe, and from the next any packet is.
#define PROBE_FULL_LENGTH (LIFETIME - 250 * MILLISECOND)
#define PROBE_ANY_LENGTH (LIFETIME - 125 * MILLISECOND)

static __always_inline bool is_ordinary_tcp(const struct packet *packet)
{
    return (packet->tcp_flags & (FIN | SYN | RST | ACK | URG)) == ACK;
}

// Copies congestion that the tunnel met to the inner packet (RFC 6040). The rarer combinations are left to the kernel.
static __always_inline bool merge_ecn(struct packet *packet)
{
    if (packet->outer_ecn == CE && packet->ecn != NOT_ECT)
        packet->ecn = CE;
    else if (packet->outer_ecn != outer_ecn_for(packet->ecn))
        return false;
    return true;
}

static __always_inline bool ends_on_this_node(const struct path *path)
{
    const struct link *link = path->kind.is_local ? lookup(&slv_links, path->link) : NULL;
    return link && !link->forwards;
}

static __always_inline bool fits(struct __sk_buff *skb, struct packet *packet, const struct path *path)
{
    bool is_gso = skb->gso_size;
    if (packet->segment_length > path->max_length)
        return false;
    // Merged datagrams may be a list of whole packets, each with headers of its own.
    if (packet->flow.protocol == IPPROTO_TCP ? !is_ordinary_tcp(packet) : is_gso)
        return false;
    if (packet->flow.is_tunnelled)
        return (!is_gso || ends_on_this_node(path)) && merge_ecn(packet);
    bool is_padded = packet->link_header + packet->length != skb->len;
    return !path->is_tunnelled || (!is_padded && packet->length <= 0xffff - sizeof path->tunnel);
}

__noinline int is_tracked(struct __sk_buff *skb, const struct settings *settings, const struct packet *packet,
                          const struct path *path)
{
    if (!settings || !packet || !path)
        return false;
    struct nf_conn *entry = find_connection(skb, &packet->flow, &path->answer, path->is_found_by_answer);
    if (!entry)
        return false;
    bool is_open = true;
    if (packet->flow.protocol == IPPROTO_TCP) {
        is_open = is_established(entry);
        if (is_open)
            set_tcp_timeout(entry, settings, false);
    }
    bpf_ct_release(entry);
    return is_open;
}

// A path is renewed by sending a packet the slow way. Where later packets would overtake that one, a copy goes instead,
// and is dropped when it comes out.
static __always_inline void probe_if_due(struct __sk_buff *skb, const struct packet *packet, const struct path *path,
                                         struct slot *slot, __u64 age)
{
    if (age < (packet->segment_length == path->max_length ? PROBE_FULL_LENGTH : PROBE_ANY_LENGTH) || slot->is_probed)
        return;
    if (!packet->flow.is_tunnelled && !path->kind.may_skip_queue)
        return;
    slot->is_probed = true;
    __u32 tc_index = skb->tc_index;
    skb->tc_index = PROBE_TICKET;
    bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS);
    skb->tc_index = tc_index;
}

// IPv6 needs an outer checksum. Only the VXLAN device can have one made for each segment, or from the whole payload.
static __always_inline void leave_encapsulation_to_device(struct path *path, const struct settings *settings)
{
    const struct vxlan *vxlan = (void *)path->tunnel + sizeof(struct ipv6hdr);
    __builtin_memcpy(path->macs, vxlan->destination_mac, sizeof path->macs);
    path->link = settings->tunnel;
    path->is_tunnelled = false;
}

// Returns TC_ACT_UNSPEC if the packet must take the slow path.
static __always_inline int replay(struct __sk_buff *skb, const struct settings *settings, struct counters *counters,
                                  struct packet *packet)
{
    struct slot *slot = find_slot(hash_of(&packet->flow.tuple, packet->flow.protocol, settings), settings);
    if (!slot)
        return TC_ACT_UNSPEC;
    __u64 now = bpf_ktime_get_coarse_ns();
    __u32 sequence = begin_read(&slot->sequence);
    bool is_usable = is_live(slot, settings, now) && slot->is_two_way && is_same_flow(&slot->flow, &packet->flow);
    __u64 age = now - slot->learnt_at;
    struct path path = slot->path;
    if (!end_read(&slot->sequence, sequence) || !is_usable)
        return TC_ACT_UNSPEC;
    if (packet->ttl != slot->ttl || !fits(skb, packet, &path) ||
        (slot->checked_at != now && !is_tracked(skb, settings, packet, &path))) {
        // The flow's next packets follow this one, until one of them comes out.
        release(slot);
        return TC_ACT_UNSPEC;
    }
    slot->checked_at = now;

    probe_if_due(skb, packet, &path, slot, age);
    if (path.is_tunnelled && settings->node_is_ipv6 && (skb->gso_size || !packet->has_checksum))
        leave_encapsulation_to_device(&path, settings);
    int outcome = rewrite(skb, settings, packet, &path);
    if (outcome != REWRITTEN)
        return outcome == UNCHANGED ? TC_ACT_UNSPEC : TC_ACT_SHOT;

    if (packet->flow.is_tunnelled && skb->gso_size)
        skb->tc_index = MERGED;
    counters->packets++;
    counters->bytes += packet->length;
    if (slot->queue_until && bpf_ktime_get_ns() > slot->queue_until)
        slot->queue_until = 0;
    if (path.kind.may_skip_queue && !slot->queue_until) {
        if (skb->pkt_type != PACKET_HOST)
            bpf_skb_change_type(skb, PACKET_HOST);
        return bpf_redirect_peer(path.link, 0);
    }
    skb->mark = path.mark;
    skb->priority = path.priority;
    return bpf_redirect(path.link, 0);
}
