// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Does to a packet what the slow path would: decapsulation, translation, the TTL, and encapsulation.
#pragma once

#include <stddef.h>

#include "cache.h"

#define ENCAPSULATE                                                                                                    \
    (BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH |                            \
     BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN))

static __always_inline __be16 ethertype_of(bool is_ipv6)
{
    return is_ipv6 ? bpf_htons(ETH_P_IPV6) : bpf_htons(ETH_P_IP);
}

static __always_inline __u32 tunnel_header_size(const struct settings *settings)
{
    return ip_header_size(settings->node_is_ipv6) + sizeof(struct vxlan);
}

// The outer header's ECN field, as the kernel's VXLAN device sets it (RFC 3168, section 9.1.1).
static __always_inline __u8 outer_ecn_for(__u8 inner)
{
    return inner == CE ? ECT_0 : inner;
}

static __always_inline bool decapsulate(struct __sk_buff *skb, const struct settings *settings, bool inner_is_ipv6)
{
    // Before Linux 6.3, only this helper can tell the kernel that the family changes. It resizes the outer IP header.
    if (inner_is_ipv6 != settings->node_is_ipv6 && bpf_skb_change_proto(skb, ethertype_of(inner_is_ipv6), 0))
        return false;
    __s32 size = ip_header_size(inner_is_ipv6) + sizeof(struct vxlan);
    if (bpf_skb_adjust_room(skb, -size, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET))
        return false;
    // If the device has verified only the outer checksum, the workload must still verify the inner one.
    bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
    return true;
}

// It fails, and changes nothing, for a packet that is already some tunnel's.
static __always_inline bool make_room_for_tunnel(struct __sk_buff *skb, const struct settings *settings)
{
    __u64 family = settings->node_is_ipv6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4;
    return !bpf_skb_adjust_room(skb, tunnel_header_size(settings), BPF_ADJ_ROOM_MAC, ENCAPSULATE | family);
}

static __always_inline bool update_transport_checksum(struct __sk_buff *skb, __u32 transport, __u8 protocol,
                                                      const struct path *path)
{
    bool is_udp = protocol == IPPROTO_UDP;
    __u32 at = transport + (is_udp ? offsetof(struct udphdr, check) : offsetof(struct tcphdr, check));
    __u64 flags = is_udp ? BPF_F_MARK_MANGLED_0 : 0;
    // A checksum that is left to the device covers the addresses but not yet the ports, so they are two steps.
    if (path->address_change && bpf_l4_csum_replace(skb, at, 0, path->address_change, flags | BPF_F_PSEUDO_HDR))
        return false;
    return !path->port_change || !bpf_l4_csum_replace(skb, at, 0, path->port_change, flags);
}

// Translates the IP packet at `offset` and lowers its TTL. Returns what the tunnel's outer header takes from it, which
// is the ID for IPv4 and the sum of the first eight bytes for IPv6, or -1.
static __always_inline int forward_ip(struct __sk_buff *skb, __u32 offset, const struct packet *packet,
                                      const struct path *path)
{
    const struct tuple *answer = &path->answer;
    bool is_ipv6 = packet->flow.is_ipv6;
    if (!update_transport_checksum(skb, offset + ip_header_size(is_ipv6), packet->flow.protocol, path))
        return -1;

    __u32 ports = answer->destination_port | (__u32)answer->source_port << 16;
    if (is_ipv6) {
        struct ipv6hdr *ip = start_of(skb) + offset;
        if ((void *)(ip + 1) + sizeof ports > end_of(skb))
            return -1;
        __u16 old_sum = fold(sum_of(ip, 8));
        ip->hop_limit--;
        ip->flow_lbl[0] |= packet->ecn << 4;
        *(struct address *)&ip->saddr = answer->destination;
        *(struct address *)&ip->daddr = answer->source;
        *(__u32 *)(ip + 1) = ports;
        // IPv6 has no header checksum to cancel these changes in a device's sum of the whole packet.
        __u16 new_sum = fold(sum_of(ip, 8));
        bpf_csum_update(skb, (__u32)new_sum + (__u16)~old_sum + path->address_change);
        return new_sum;
    }
    struct iphdr *ip = start_of(skb) + offset;
    if ((void *)(ip + 1) + sizeof ports > end_of(skb))
        return -1;
    ip->ttl--;
    ip->tos |= packet->ecn;
    ip->saddr = answer->destination.words[0];
    ip->daddr = answer->source.words[0];
    ip->check = 0;
    ip->check = negated(sum_of(ip, sizeof *ip));
    *(__u32 *)(ip + 1) = ports;
    return ip->id;
}

// The sum of a whole IP packet follows from its headers, because its own checksum cancels the rest.
static __always_inline __u64 sum_of_packet(const struct packet *packet, const struct path *path, __u16 from_header)
{
    __u16 transport_length = packet->length - ip_header_size(packet->flow.is_ipv6);
    __u64 pseudo_header = bpf_htons(transport_length) + bpf_htons(packet->flow.protocol);
    if (packet->flow.is_ipv6)
        return from_header + negated(pseudo_header);
    return negated(pseudo_header + path->answer.source.words[0] + path->answer.destination.words[0]);
}

// Writes what `make_room_for_tunnel` has zeroed. `size` must be a constant, and 2 more than a multiple of 4.
static __always_inline bool fill_room(struct __sk_buff *skb, __u32 *headers, const int size)
{
    __u32 *room = start_of(skb) + ETH_HLEN;
    if ((void *)room + size > end_of(skb))
        return false;
    __u16 last = headers[size / 4];
#pragma unroll
    for (int i = 0; i < size / 4; i++)
        room[i] = headers[i];
    *(__u16 *)&room[size / 4] = last;
    // This fails at once unless a device has summed the whole packet.
    if (bpf_csum_update(skb, 0) >= 0)
        bpf_csum_update(skb, fold(sum_of(headers, size - 2) + last));
    return true;
}

static __always_inline bool write_tunnel_headers(struct __sk_buff *skb, const struct settings *settings,
                                                 const struct packet *packet, struct path *path, __u16 from_header)
{
    __be16 udp_length = bpf_htons(packet->length + sizeof(struct vxlan));
    __u8 ecn = outer_ecn_for(packet->ecn);
    if (settings->node_is_ipv6) {
        struct ipv6hdr *ip = (void *)path->tunnel;
        struct vxlan *vxlan = (void *)(ip + 1);
        ip->flow_lbl[0] = (ip->flow_lbl[0] & ~(ECN_BITS << 4)) | ecn << 4;
        ip->payload_len = vxlan->udp.len = udp_length;
        vxlan->udp.check = 0;
        __u64 sum = sum_of(&ip->saddr, 2 * sizeof ip->saddr) + udp_length + bpf_htons(IPPROTO_UDP) +
                    sum_of(vxlan, offsetof(struct vxlan, protocol)) + vxlan->protocol +
                    sum_of_packet(packet, path, from_header);
        vxlan->udp.check = negated(sum) ?: 0xffff;
        return fill_room(skb, path->tunnel, sizeof *ip + sizeof *vxlan);
    }
    struct iphdr *ip = (void *)path->tunnel;
    struct vxlan *vxlan = (void *)(ip + 1);
    ip->tos = (ip->tos & ~ECN_BITS) | ecn;
    ip->tot_len = bpf_htons(packet->length + sizeof *ip + sizeof *vxlan);
    // The receiver merges TCP segments only if their IDs are consecutive, as the inner ones are. UDP's may all be 0.
    ip->id = packet->flow.is_ipv6 || packet->flow.protocol == IPPROTO_UDP ? bpf_get_prandom_u32() : from_header;
    ip->check = 0;
    ip->check = negated(sum_of(ip, sizeof *ip));
    vxlan->udp.len = udp_length;
    // As RFC 7348 recommends.
    vxlan->udp.check = 0;
    return fill_room(skb, path->tunnel, sizeof *ip + sizeof *vxlan);
}

static __always_inline bool write_ethernet(struct __sk_buff *skb, const __u32 macs[3], __be16 ethertype)
{
    struct ethhdr *ethernet = start_of(skb);
    if ((void *)(ethernet + 1) > end_of(skb))
        return false;
#pragma unroll
    for (int i = 0; i < 3; i++)
        ((__u32 *)ethernet)[i] = macs[i];
    ethernet->h_proto = ethertype;
    return true;
}

enum rewritten { UNCHANGED, REWRITTEN, DAMAGED };

// Always leaves an Ethernet header, which a redirect removes for a link that has none.
__noinline int rewrite(struct __sk_buff *skb, const struct settings *settings, const struct packet *packet,
                       struct path *path)
{
    if (!settings || !packet || !path)
        return UNCHANGED;
    if (!packet->link_header && bpf_skb_change_head(skb, ETH_HLEN, 0))
        return UNCHANGED;
    if (packet->flow.is_tunnelled && !decapsulate(skb, settings, packet->flow.is_ipv6))
        return DAMAGED;
    if (path->is_tunnelled && !make_room_for_tunnel(skb, settings))
        return UNCHANGED;

    int from_header = forward_ip(skb, ETH_HLEN + (path->is_tunnelled ? tunnel_header_size(settings) : 0), packet, path);
    if (from_header < 0 || (path->is_tunnelled && !write_tunnel_headers(skb, settings, packet, path, from_header)))
        return DAMAGED;
    bool is_ipv6 = path->is_tunnelled ? settings->node_is_ipv6 : packet->flow.is_ipv6;
    return write_ethernet(skb, path->macs, ethertype_of(is_ipv6)) ? REWRITTEN : DAMAGED;
}
