// SPDX-License-Identifier: MIT OR GPL-2.0-only
// One's complement sums (RFC 1071). They are the same in either byte order.
#pragma once

#include "maps.h"

static __always_inline __u16 fold(__u64 sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

// `size` must be a constant and a multiple of 4.
static __always_inline __u64 sum_of(const void *bytes, int size)
{
    __u64 sum = 0;
#pragma unroll
    for (int i = 0; i < size / 4; i++)
        sum += ((const __u32 *)bytes)[i];
    return sum;
}

static __always_inline __u16 negated(__u64 sum)
{
    return ~fold(sum);
}
