// Which ranks split the state between them, and how they are joined: for real, or as one rank that stands for all.
#pragma once

#include "lib/run/options.h"
#include "lib/state/state.h"

BEGIN_C_LINKAGE

// The ranks of a node, if all nodes have as many and number them consecutively; else all ranks. Every rank calls these.
int topology_node_ranks(const Options *options);
Topology topology_of(int ranks, int shard_ranks, const Options *options);

void topology_warn_of_idle_network(const Topology *topology);

// Starts and tests the collectives, or sets their stand-ins up. Returns the memory that they may read and write, or
// NULL if any will do. `frozen`: the model's own weights have no gradient.
void *topology_join(Topology *topology, size_t collective_bytes, bool frozen, const Options *options);

END_C_LINKAGE
