// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The fast path's two tc programs. They decide nothing: they watch what the slow path does with one packet of a flow,
// and for a second do the same with the others. docs/architecture/fast-path.md has the design.
//
// After a change, run scripts/build-bpf and commit its output.

#include <linux/if_packet.h>

#include "learn.h"
#include "replay.h"

static __always_inline __u8 link_header_of(struct __sk_buff *skb, const struct settings *settings)
{
    const struct link *link = settings->all_links_are_ethernet ? NULL : lookup(&slv_links, skb->ifindex);
    return link && !link->is_ethernet ? 0 : ETH_HLEN;
}

static __always_inline bool is_decrypted(struct __sk_buff *skb)
{
    struct bpf_xfrm_state state;
    return !bpf_skb_get_xfrm_state(skb, 0, &state, sizeof state, 0);
}

SEC("tc")
int selvedge_in(struct __sk_buff *skb)
{
    const struct settings *settings = lookup(&slv_settings, 0);
    struct counters *counters = lookup(&slv_counters, 0);
    if (!settings || !counters)
        return TC_ACT_UNSPEC;
    bool is_probe = skb->tc_index == settings->probe_tag;
    // A probe is a duplicate, so it goes nowhere unless it will be recognised again.
    int unrecognised = is_probe ? TC_ACT_SHOT : TC_ACT_UNSPEC;
    if (skb->tc_index == settings->sighted_tag)
        skb->tc_index = 0;
    if (skb->pkt_type != PACKET_HOST || skb->vlan_present || skb->mark)
        return unrecognised;

    struct packet packet = {.flow.link = skb->ifindex, .link_header = link_header_of(skb, settings)};
    if (!parse(skb, settings, &packet) || (packet.flow.is_tunnelled && !packet.is_for_node))
        return unrecognised;
    if ((packet.tcp_flags & (SYN | ACK)) == SYN) {
        // Conntrack must see the end of the handshake, even if an earlier connection had these ports.
        struct slot *slot = find_slot(hash_of(&packet.flow.tuple, IPPROTO_TCP, settings), settings);
        if (slot && is_same_flow(&slot->flow, &packet.flow))
            release(slot);
        expire_if_reset(skb, &packet.flow);
        return unrecognised;
    }
    int verdict = is_probe ? TC_ACT_UNSPEC : replay(skb, settings, counters, &packet);
    if (verdict != TC_ACT_UNSPEC)
        return verdict;

    // A path that was learnt from IPsec's packets would admit cleartext ones too.
    if (is_decrypted(skb) || !record_sighting(address_of(skb, counters), &packet, settings))
        return unrecognised;
    skb->tc_index = is_probe ? settings->probe_tag : settings->sighted_tag;
    return TC_ACT_UNSPEC;
}

SEC("tc")
int selvedge_out(struct __sk_buff *skb)
{
    __u32 tag = skb->tc_index;
    const struct settings *settings = tag ? lookup(&slv_settings, 0) : NULL;
    if (!settings || (tag != settings->sighted_tag && tag != settings->probe_tag))
        return TC_ACT_UNSPEC;
    bool is_probe = tag == settings->probe_tag;
    skb->tc_index = 0;
    learn(skb, settings, is_probe);
    return is_probe ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

// The kernel lends conntrack's functions only to programs under a licence that is compatible with its own.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
