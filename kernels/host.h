// What a back end needs from the program around it. lib/ provides these.
#pragma once

#include <stddef.h>
#include <time.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// Both print one message that names the rank, then end every rank.
NO_RETURN void fail_input(const char *format, ...) PRINTF_LIKE(1);  // bad flags or files: exit status 2
NO_RETURN void fail_run(const char *format, ...) PRINTF_LIKE(1);    // a failure while running: exit status 1

void *allocate(size_t count, size_t size);  // zeroed host memory, to be freed; never NULL

static inline double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// State is split within a shard group; the ranks that hold the same share form a replica group.
typedef enum { GROUP_WORLD, GROUP_SHARD, GROUP_REPLICA, N_GROUPS } Group;

int group_size(Group group);
int group_rank(Group group);

// Blocking collectives on host memory. `bytes` is one rank's piece; `in` may be this rank's piece of `out`.
void ranks_broadcast(void *data, size_t bytes, int root, Group group);
void ranks_all_gather(void *out, const void *in, size_t bytes, Group group);
void ranks_all_to_all(void *out, const void *in, size_t bytes, Group group);  // `out` and `in` do not overlap

// Ends the run with `advice` unless it is called again within `seconds`. A NULL `name` ends the watch. Both texts are
// literals.
void watch_link(const char *name, double seconds, const char *advice);

END_C_LINKAGE
