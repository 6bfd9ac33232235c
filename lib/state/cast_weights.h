// The 8-bit form of a rank's share of the weights, which is what travels. A scale comes from a maximum over all ranks:
// in FP8 that of a whole group, and in INT8 that of a row, which may lie in two shares.
#pragma once

#include "lib/state/state.h"

BEGIN_C_LINKAGE

// The optimizer finds FP8's maxima as it writes the weights. To it a share is a few runs, each with one maximum or
// none. This gives the maximum of the run that starts at `first`, and its length.
size_t share_next_run(float **maximum, const State *state, int unit, size_t first);
void cast_clear_maxima(State *state);  // before the optimizer

// Before trained weights are cast, at the start and after each update. Every rank calls it. INT8's scales are then
// this rank's own, and zero for the rows that it has no part of: the caller takes the largest over the ranks.
void cast_measure(State *state, bool after_update);

void cast_share(uint8_t *out, const State *state, int unit);

// Moves a frozen 8-bit unit from where it was loaded to where it stays. Does nothing to other units.
void cast_unit_loaded(State *state, int unit);

// The backward pass casts INT8 weights by columns too, and a column's scale needs all of its rows. So each rank
// measures a part of them while the unit is whole in `bytes`. The caller takes the largest over the ranks.
void cast_measure_columns(const State *state, int unit, uint8_t *bytes);

// The cast matrices of a group, from `bytes`, which is their unit's whole.
Operand cast_group_operand(const State *state, int group, uint8_t *bytes);

END_C_LINKAGE
