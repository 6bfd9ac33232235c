// What lib/ranks/ranks.c needs from MPI, besides the collectives of kernels/host.h. transport_none.c is one rank
// without it.
#pragma once

#include <stdbool.h>

#include "kernels/host.h"

typedef struct {
    int rank, size;
    int local_rank, local_size;  // on this node
} Place;

const char *transport_name(void);
Place transport_start(void);            // as if this rank were alone on its node
Place transport_find_node(void);        // the first call that talks to other ranks
void transport_split(int shard_ranks);  // makes GROUP_SHARD and GROUP_REPLICA
void transport_finish(void);

void transport_broadcast(void *data, size_t bytes, int root, Group group);
void transport_all_gather(void *out, const void *in, size_t bytes, Group group);
void transport_all_to_all(void *out, const void *in, size_t bytes, Group group);

// A rank that has printed a failure tells the others, so that a fault common to all is printed once.
void transport_announce_failure(void);
bool transport_failure_announced(void);
NO_RETURN void transport_abort(int exit_status);
