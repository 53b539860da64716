// SPDX-License-Identifier: MIT OR GPL-2.0-only
// A sequence lock that never waits: whoever loses a race leaves the packet to the slow path.
//
// The number is odd during a write. It is read by adding 0, because only atomic operations are barriers in BPF.
#pragma once

#include "maps.h"

static __always_inline __u32 begin_read(__u32 *sequence)
{
    return __sync_fetch_and_add(sequence, 0);
}

// Whether what was read since `begin_read` is consistent.
static __always_inline bool end_read(__u32 *sequence, __u32 begun)
{
    return !(begun & 1) && __sync_fetch_and_add(sequence, 0) == begun;
}

static __always_inline bool begin_write(__u32 *sequence)
{
    __u32 even = *(volatile __u32 *)sequence & ~1;
    return __sync_val_compare_and_swap(sequence, even, even + 1) == even;
}

static __always_inline void end_write(__u32 *sequence)
{
    __sync_lock_test_and_set(sequence, *sequence + 1);
}
