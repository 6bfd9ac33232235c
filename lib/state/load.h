// Fills a rank's state: from files, or with random weights.
#pragma once

#include "lib/state/state.h"

BEGIN_C_LINKAGE

// Fills all that this rank holds of one array, asking `source` for nothing else.
void state_load(State *state, Array array, Source source);

void state_fill_random(State *state, uint32_t seed);  // the same weights for any topology

END_C_LINKAGE
