// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Writes the two halves of libbpf's light skeleton to files: the loader, and the object that it loads.

#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include <bpf/skel_internal.h>

static int save(const char *name, const void *bytes, size_t size)
{
    FILE *file = fopen(name, "wb");
    if (file && fwrite(bytes, 1, size, file) == size && !fclose(file))
        return 0;
    perror(name);
    return -1;
}

// The skeleton passes them to this function, to be loaded.
#define bpf_load_and_run(options)                                                                                      \
    (save("loader.bin", (options)->insns, (options)->insns_sz) | save("object.bin", (options)->data, (options)->data_sz))

#include "skeleton.h"

// The loader returns the maps and programs by position, and `fast_path/programs.rs` takes them in this order.
#define IS_AT(group, name, position)                                                                                   \
    _Static_assert(offsetof(struct fast_path, group.name) - offsetof(struct fast_path, group) ==                       \
                       position * sizeof(((struct fast_path *)0)->group.name),                                         \
                   #name " has moved")
IS_AT(maps, slv_settings, 0);
IS_AT(maps, slv_counters, 1);
IS_AT(maps, slv_links, 2);
IS_AT(maps, slv_flows, 3);
IS_AT(maps, slv_sightings, 4);
IS_AT(progs, selvedge_in, 0);
IS_AT(progs, selvedge_out, 1);

int main(void)
{
    return fast_path__load(fast_path__open()) != 0;
}
