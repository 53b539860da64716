// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Reads a TCP or UDP packet, which may be inside our VXLAN. Anything unusual is left to the slow path.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>

#include "checksum.h"

#define IP_FRAGMENT_BITS bpf_htons(0x3fff)
#define VXLAN_HAS_VNI bpf_htonl(0x08000000)
#define ECN_BITS 3

enum ecn { NOT_ECT, ECT_1, ECT_0, CE };
enum tcp_flag { FIN = 0x01, SYN = 0x02, RST = 0x04, ACK = 0x10, URG = 0x20 };

// What follows a tunnel packet's outer IP header.
struct vxlan {
    struct udphdr udp;
    __be32 flags;
    __be32 vni;
    __u16 destination_mac[3];
    __u16 source_mac[3];
    __be16 protocol;
} __attribute__((packed, aligned(2)));

// Laid out like the IPv6 half of `struct bpf_sock_tuple`.
struct tuple {
    struct address source;
    struct address destination;
    __be16 source_port;
    __be16 destination_port;
};

// One direction of a connection, as it arrives. Packets share a path only if they agree in all of this. So a packet
// with a forged source finds none, because it comes by another link, neighbour or peer.
struct flow {
    struct tuple tuple;
    __u32 link;
    __u16 neighbour_mac[3];
    // The sender of a tunnel packet.
    __u16 peer_mac[3];
    struct address peer;
    __u8 protocol;
    __u8 dscp;
    bool is_ipv6;
    bool is_tunnelled;
} __attribute__((aligned(8)));

struct packet {
    struct flow flow;
    // The IP packet's length, and that of one segment if the packet stands for several.
    __u16 length;
    __u16 segment_length;
    // Something that tells the packet from others, and that forwarding leaves alone.
    __u32 fingerprint;
    __u8 link_header;
    // From the outer IP header to the inner one.
    __u8 tunnel_header;
    __u8 ttl;
    __u8 ecn;
    __u8 outer_ecn;
    __u8 tcp_flags;
    bool has_payload;
    bool has_checksum;
    // Whether a tunnel packet is addressed to this node's VXLAN device.
    bool is_for_node;
};

static __always_inline void *start_of(struct __sk_buff *skb)
{
    return (void *)(long)skb->data;
}

static __always_inline void *end_of(struct __sk_buff *skb)
{
    return (void *)(long)skb->data_end;
}

static __always_inline __u32 ip_header_size(bool is_ipv6)
{
    return is_ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

static __always_inline struct tuple reversed(const struct tuple *tuple)
{
    return (struct tuple){tuple->destination, tuple->source, tuple->destination_port, tuple->source_port};
}

// `size` must be a constant and a multiple of 4.
static __always_inline bool equal(const void *first, const void *second, int size)
{
    __u32 difference = 0;
#pragma unroll
    for (int i = 0; i < size / 4; i++)
        difference |= ((const __u32 *)first)[i] ^ ((const __u32 *)second)[i];
    return !difference;
}

// The `size` bytes at `offset`, or NULL. Some drivers leave them in the pages that the device wrote to.
static __always_inline void *header_at(struct __sk_buff *skb, __u8 offset, const int size)
{
    void *header = start_of(skb) + offset;
    if (header + size <= end_of(skb))
        return header;
    bpf_skb_pull_data(skb, offset + size);
    header = start_of(skb) + offset;
    return header + size <= end_of(skb) ? header : NULL;
}

// A function that is not inlined is verified once, whatever its callers do, but must check its pointers for NULL.
__noinline int parse_ip(struct __sk_buff *skb, __u32 offset, __u32 ethertype, struct packet *packet)
{
    if (!packet)
        return false;
    struct flow *flow = &packet->flow;
    __u8 traffic_class;
    if (ethertype == bpf_htons(ETH_P_IP)) {
        struct iphdr *ip = header_at(skb, offset, sizeof *ip);
        if (!ip || ip->version != 4 || ip->ihl != 5 || ip->frag_off & IP_FRAGMENT_BITS)
            return false;
        if (negated(sum_of(ip, sizeof *ip)))
            return false;
        flow->tuple.source = (struct address){{ip->saddr}};
        flow->tuple.destination = (struct address){{ip->daddr}};
        flow->protocol = ip->protocol;
        flow->is_ipv6 = false;
        packet->length = bpf_ntohs(ip->tot_len);
        packet->ttl = ip->ttl;
        packet->fingerprint = *(__u32 *)&ip->tot_len;
        traffic_class = ip->tos;
    } else if (ethertype == bpf_htons(ETH_P_IPV6)) {
        struct ipv6hdr *ip = header_at(skb, offset, sizeof *ip);
        if (!ip || ip->version != 6)
            return false;
        flow->tuple.source = *(struct address *)&ip->saddr;
        flow->tuple.destination = *(struct address *)&ip->daddr;
        flow->protocol = ip->nexthdr;
        flow->is_ipv6 = true;
        packet->length = bpf_ntohs(ip->payload_len) + sizeof *ip;
        packet->ttl = ip->hop_limit;
        packet->fingerprint = *(__u32 *)&ip->flow_lbl[1];
        traffic_class = bpf_ntohs(*(__be16 *)ip) >> 4;
    } else {
        return false;
    }
    flow->dscp = traffic_class >> 2;
    packet->ecn = traffic_class & ECN_BITS;
    return offset + packet->length <= skb->len;
}

__noinline int parse_transport(struct __sk_buff *skb, __u32 offset, struct packet *packet)
{
    if (!packet)
        return false;
    struct flow *flow = &packet->flow;
    __u32 headers = ip_header_size(flow->is_ipv6);
    if (flow->protocol == IPPROTO_UDP) {
        struct udphdr *udp = header_at(skb, offset + headers, sizeof *udp);
        if (!udp || bpf_ntohs(udp->len) + headers != packet->length)
            return false;
        flow->tuple.source_port = udp->source;
        flow->tuple.destination_port = udp->dest;
        packet->has_checksum = udp->check;
        headers += sizeof *udp;
    } else if (flow->protocol == IPPROTO_TCP) {
        struct tcphdr *tcp = header_at(skb, offset + headers, sizeof *tcp);
        if (!tcp || tcp->doff < 5)
            return false;
        flow->tuple.source_port = tcp->source;
        flow->tuple.destination_port = tcp->dest;
        packet->fingerprint = tcp->seq;
        packet->tcp_flags = ((__u8 *)tcp)[13];
        packet->has_checksum = true;
        headers += tcp->doff * 4;
    } else {
        return false;
    }
    __u32 gso_size = skb->gso_size;
    packet->has_payload = packet->length > headers;
    packet->segment_length = gso_size ? headers + gso_size : packet->length;
    return packet->length >= headers;
}

// `packet` has the outer IP header. This replaces it with the inner one.
__noinline int parse_tunnel(struct __sk_buff *skb, const struct settings *settings, struct packet *packet)
{
    if (!settings || !packet)
        return false;
    struct flow *flow = &packet->flow;
    __u32 outer_header = ip_header_size(flow->is_ipv6), outer_length = packet->length;
    struct vxlan *vxlan = header_at(skb, packet->link_header + outer_header, sizeof *vxlan);
    if (!vxlan || vxlan->flags != VXLAN_HAS_VNI || vxlan->vni != settings->vni || !settings->tunnel)
        return false;
    if (bpf_ntohs(vxlan->udp.len) + outer_header != outer_length)
        return false;
    if (flow->is_ipv6 != settings->node_is_ipv6 || (flow->is_ipv6 && !vxlan->udp.check))
        return false;

    const __u16 *own_mac = (const __u16 *)settings->tunnel_mac;
    __u16 other_mac = 0;
#pragma unroll
    for (int i = 0; i < 3; i++) {
        other_mac |= vxlan->destination_mac[i] ^ own_mac[i];
        flow->peer_mac[i] = vxlan->source_mac[i];
    }
    packet->is_for_node = !other_mac && equal(&flow->tuple.destination, &settings->node, sizeof settings->node);
    flow->peer = flow->tuple.source;
    flow->is_tunnelled = true;
    packet->outer_ecn = packet->ecn;
    packet->tunnel_header = outer_header + sizeof *vxlan;
    return parse_ip(skb, packet->link_header + packet->tunnel_header, vxlan->protocol, packet) &&
           packet->length + packet->tunnel_header == outer_length;
}

// `packet` must be zeroed, but for `link_header`. It fails for the packets of other overlays on the tunnel's port.
static __always_inline bool parse(struct __sk_buff *skb, const struct settings *settings, struct packet *packet)
{
    if (!parse_ip(skb, packet->link_header, skb->protocol, packet))
        return false;
    struct ethhdr *ethernet = start_of(skb);
    if (packet->link_header && (void *)(ethernet + 1) <= end_of(skb)) {
#pragma unroll
        for (int i = 0; i < 3; i++)
            packet->flow.neighbour_mac[i] = ((__u16 *)ethernet->h_source)[i];
    }
    if (packet->flow.protocol == IPPROTO_UDP) {
        struct udphdr *udp = header_at(skb, packet->link_header + ip_header_size(packet->flow.is_ipv6), sizeof *udp);
        if (!udp || (udp->dest == settings->port && !parse_tunnel(skb, settings, packet)))
            return false;
    }
    return parse_transport(skb, packet->link_header + packet->tunnel_header, packet);
}
