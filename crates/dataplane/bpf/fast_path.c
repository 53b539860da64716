// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The fast path's two tc programs. They decide nothing: they watch what the slow path does with one packet of a flow,
// and for a second do the same with the others. docs/architecture/fast-path.md has the design.
//
// After a change, run scripts/build-bpf and commit its output.

#include "learn.h"
#include "replay.h"

static __always_inline __u8 link_header_of(struct __sk_buff *skb, const struct settings *settings)
{
    const struct link *link = settings->all_links_are_ethernet ? NULL : lookup(&slv_links, skb->ifindex);
    return link && !link->is_ethernet ? 0 : ETH_HLEN;
}

// A bridge's port takes a frame for the bridge itself for another host's.
static __always_inline bool is_addressed_to_node(struct __sk_buff *skb, const struct settings *settings)
{
    if (skb->pkt_type == PACKET_HOST)
        return true;
    const __u16 *mac = start_of(skb), *own = settings->bridge_mac;
    return has_bridge(settings) && (void *)(mac + 3) <= end_of(skb) && mac[0] == own[0] && mac[1] == own[1] &&
           mac[2] == own[2];
}

static __always_inline bool is_decrypted(struct __sk_buff *skb)
{
    struct bpf_xfrm_state state;
    return !bpf_skb_get_xfrm_state(skb, 0, &state, sizeof state, 0);
}

// TCP sends its data again, and merged packets for this link take the slow path from now on.
static __always_inline int refuse_merged(struct __sk_buff *skb)
{
    struct link *link = lookup(&slv_links, skb->ifindex);
    skb->tc_index = 0;
    if (!link || !link->is_local || !skb->gso_size)
        return TC_ACT_UNSPEC;
    link->forwards = true;
    return TC_ACT_SHOT;
}

SEC("tc")
int selvedge_in(struct __sk_buff *skb)
{
    const struct settings *settings = lookup(&slv_settings, 0);
    struct counters *counters = lookup(&slv_counters, 0);
    if (!settings || !counters)
        return TC_ACT_UNSPEC;
    if (skb->tc_index == MERGED)
        return refuse_merged(skb);
    bool is_probe = is_probe_ticket(skb->tc_index);
    // A probe is a duplicate, so it goes nowhere unless it will be recognised again.
    int unrecognised = is_probe ? TC_ACT_SHOT : TC_ACT_UNSPEC;
    if (is_ticket(skb->tc_index))
        skb->tc_index = 0;
    if (!is_addressed_to_node(skb, settings) || skb->vlan_present || skb->mark)
        return unrecognised;

    struct packet packet = {.flow.link = skb->ifindex, .link_header = link_header_of(skb, settings)};
    if (!parse(skb, settings, &packet) || (packet.flow.is_tunnelled && !packet.is_for_node))
        return unrecognised;
    if ((packet.tcp_flags & (SYN | ACK)) == SYN) {
        // Conntrack must see the end of the handshake, even if an earlier connection had these ports.
        release(slot_of(&packet.flow, settings));
        expire_if_reset(skb, &packet.flow);
        return unrecognised;
    }
    if (is_probe) {
        // It must not follow a reset that came after the packet that it copies.
        struct slot *slot = slot_of(&packet.flow, settings);
        if (!slot || slot->epoch != settings->epoch)
            return TC_ACT_SHOT;
    } else {
        int verdict = replay(skb, settings, counters, &packet);
        if (verdict != TC_ACT_UNSPEC)
            return verdict;
    }

    // It teaches nothing and so needs no sighting, but it must be noticed when it comes out.
    if (packet.tcp_flags & (FIN | RST)) {
        skb->tc_index = TICKET;
        return TC_ACT_UNSPEC;
    }
    // A path that was learnt from IPsec's packets would admit cleartext ones too.
    __u32 ticket = is_decrypted(skb) ? 0 : record_sighting(&packet, settings, is_probe);
    if (!ticket)
        return unrecognised;
    skb->tc_index = ticket;
    return TC_ACT_UNSPEC;
}

SEC("tc")
int selvedge_out(struct __sk_buff *skb)
{
    __u32 ticket = skb->tc_index;
    const struct settings *settings = is_ticket(ticket) ? lookup(&slv_settings, 0) : NULL;
    if (!settings)
        return TC_ACT_UNSPEC;
    skb->tc_index = 0;
    learn(skb, settings, ticket);
    return is_probe_ticket(ticket) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

// The kernel lends conntrack's functions only to programs under a licence that is compatible with its own.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
