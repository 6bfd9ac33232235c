// The build without MPI. lib/ranks/ranks.c calls no collective while it is the only rank.
#include <stdlib.h>

#include "lib/ranks/transport.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

const char *transport_name(void) { return "no MPI"; }

Place transport_start(void) {
    fail_input("this build has no MPI and was started as one of several ranks. Install Open MPI and run `make` again.");
}

Place transport_find_node(void) { abort(); }
void transport_split(int shard_ranks) { abort(); }
void transport_finish(void) { abort(); }
void transport_broadcast(void *data, size_t bytes, int root, Group group) { abort(); }
void transport_all_gather(void *out, const void *in, size_t bytes, Group group) { abort(); }
void transport_all_to_all(void *out, const void *in, size_t bytes, Group group) { abort(); }
void transport_announce_failure(void) { abort(); }
bool transport_failure_announced(void) { abort(); }
void transport_abort(int exit_status) { abort(); }
