// Moves units between the ranks while the model computes. Every wait between streams is in shard.c.
//
// A unit's weights are gathered into one of two slots, one unit ahead; its gradient is written into the same slot
// and reduced one unit behind. With one rank the model reads and writes the state itself, and nothing moves.
#pragma once

#include "lib/state.h"

BEGIN_C_LINKAGE

typedef struct {
    floatX *weights, *gradient;
    int unit;  // whose current weights it holds or is being sent, or -1
    bool in_use;
    Event *gathered, *released, *written, *reduced;
} Slot;

typedef struct {
    Event *updated;  // by the optimizer
    int reductions;  // so far in this step
} UnitProgress;

typedef struct {
    State state;
    Slot slots[2];
    UnitProgress *progress;  // (units)
    float *vector_pieces;    // receives the other ranks' gradients of the vectors
    double *sum_squares;     // (units + 1) of this rank's shares, then of the vectors
    Event *step_finished;
    uint32_t step_key;  // of stochastic rounding
    int packs;          // that each rank runs in this step
} Shards;

// `accumulates`: a rank may run several packs in a step. Lay out as often as needed, then start once.
void shard_lay_out(Shards *shards, Arena *arena, const ParameterTable *table, Topology topology, bool accumulates);
void shard_start(Shards *shards);

void shard_prefetch(Shards *shards, int unit);  // does nothing while the unit's slot is in use
floatX *shard_acquire(Shards *shards, int unit);
void shard_release(Shards *shards, int unit);

// A step's gradients: for each pack and unit, overwrite the buffer that shard_gradient() gives, release, and reduce.
void shard_begin_step(Shards *shards, uint32_t seed, int step, int packs);
floatX *shard_gradient(Shards *shards, int unit);
void shard_reduce(Shards *shards, int unit);
double shard_finish_step(Shards *shards);  // waits for it all, and returns the norm of the whole gradient

void shard_weights_updated(Shards *shards, int unit);

// Sums host values over the ranks of the topology, unless they are emulated.
void shard_sum(const Shards *shards, double *values, int count);

END_C_LINKAGE
