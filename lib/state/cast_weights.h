// The FP8 form of a rank's share of the weights. Each product's weight has one scale, from its maximum over all ranks.
#pragma once

#include "lib/state/state.h"

BEGIN_C_LINKAGE

// A share is a few runs of weights, each with one maximum or none. Gives the maximum of the run that starts at `first`,
// and its length.
size_t share_next_run(float **maximum, const State *state, int unit, size_t first);

// Before the optimizer, which raises the maximum of each run as it writes it.
void cast_clear_maxima(State *state);

// Sets the scales of trained weights. Their maxima are known once the optimizer has run. Every rank calls it.
void cast_set_scales(State *state, bool maxima_are_known);

void cast_share(uint8_t *out, const State *state, int unit);

// Moves a frozen FP8 unit from where it was loaded to where it stays. Does nothing to other units.
void cast_unit_loaded(State *state, int unit);

END_C_LINKAGE
