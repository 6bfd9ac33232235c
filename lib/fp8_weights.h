// The FP8 form of a rank's share of the weights. Each product's weight has one scale, from its maximum over all ranks.
#pragma once

#include "lib/state.h"

BEGIN_C_LINKAGE

// Sets the scales of units [first_unit, end_unit) from their present weights. Every rank calls it.
void fp8_measure_scales(State *state, int first_unit, int end_unit);

void fp8_cast_share(uint8_t *out, const State *state, int unit);

// Moves a frozen FP8 unit from where it was loaded to where it stays. Does nothing to other units.
void fp8_unit_loaded(State *state, int unit);

END_C_LINKAGE
