//! Fuzzes the parsers with trees of attributes that have the kernel's kinds and sizes, and are then corrupted.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

use crate::{
    attribute::{Attributes, Writer, messages},
    conntrack, listeners,
};

fn attributes() -> impl Strategy<Value = Vec<u8>> {
    let value = select(&[0, 1, 2, 4, 4, 16, 72][..]).prop_flat_map(|len| vec(any::<u8>(), len));
    value.prop_recursive(3, 200, 8, |inner| {
        vec((prop_oneof![4 => 1..5_u16, 1 => 0..20_u16], inner), 0..8).prop_map(|all| {
            let mut writer = Writer::default();
            for (kind, value) in &all {
                writer.raw(*kind, value);
            }
            writer.bytes
        })
    })
}

fn reply() -> impl Strategy<Value = Vec<u8>> {
    (vec(attributes(), 1..3), vec((any::<Index>(), any::<u8>()), 0..4), any::<Option<Index>>()).prop_map(
        |(bodies, damage, cut)| {
            let mut writer = Writer::default();
            for body in &bodies {
                writer.netfilter(1, 0, libc::AF_INET, 0, |w| w.bytes.extend(body));
            }
            for (at, byte) in &damage {
                *at.get_mut(&mut writer.bytes) = *byte;
            }
            writer.bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(writer.bytes.len())));
            writer.bytes
        },
    )
}

/// Visits every attribute, and returns the number of bytes that they cover.
fn walk(attributes: Attributes<'_>) -> usize {
    let each = |(kind, value): (u16, &[u8])| {
        _ = (
            attributes.string(kind),
            attributes.u8(kind),
            attributes.be16(kind),
            attributes.be32(kind),
            attributes.be64(kind),
        );
        assert!(walk(Attributes(value)) <= value.len());
        4 + value.len()
    };
    attributes.map(each).sum()
}

proptest! {
    #[test]
    fn no_reply_is_read_twice_or_past_its_end(reply in reply()) {
        prop_assert!(messages(&reply).map(|message| message.whole.len()).sum::<usize>() <= reply.len());
        for message in messages(&reply) {
            prop_assert!(walk(message.netfilter()) <= message.body.len());
            conntrack::parse(message.netfilter());
            listeners::parse(&message, &mut Vec::new());
        }
    }
}
